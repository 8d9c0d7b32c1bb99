"""Score a set of cases, on every host, and write its evaluation folder."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from etils import epath

from hst_jax import hosts
from hst_jax.console import say
from hst_jax.errors import UserError
from hst_jax.evaluation import folders, summary
from hst_jax.evaluation.cases import Row, with_max_e_measure
from hst_jax.evaluation.folders import Metrics
from hst_jax.evaluation.protocols import Scoring
from hst_jax.evaluation.report import page, wording
from hst_jax.evaluation.scorer import LabelledCase, PredictedSet, Scorer
from hst_jax.io.output_folder import OutputFolder
from hst_jax.io.privacy import without_folders


class _TestSet(NamedTuple):
    samples: list[LabelledCase]
    rows: list[Row]


def score_and_report(predicted: PredictedSet, scoring: Scoring, out: epath.Path) -> Metrics:
    """Every host returns the metrics. The leader also writes and prints them."""
    samples = sorted(predicted.samples, key=lambda sample: (sample.subset, sample.id))
    names, kind = _set_names(samples), _kind(samples)
    scoring = scoring.for_axes(len(samples[0].shape))
    with hosts.together():
        if hosts.is_leader():  # before the work, so that a refusal comes at once
            folder = folders.open_output(out, sorted(set(names)) if len(set(names)) > 1 else [])
    scorer = Scorer(predicted, scoring)
    rows = scorer.rows(samples, kind)
    sets = _test_sets(names, samples, rows, scoring)

    options = dataclasses.asdict(scoring) | {"spacing": scoring.spacing and list(scoring.spacing)}
    heading = {"protocol": options.pop("protocol"), "cases": kind}
    about = without_folders(predicted.about)
    notes = list(predicted.notes)
    if 0 < scorer.unspaced < len(samples):
        notes.append(
            f"Distances are in pixels: {scorer.unspaced} of {len(samples)} {kind} give no spacing."
        )
    context = {
        "unit": "px" if scorer.unspaced else "mm",
        "scoring": options,
        "class_names": list(predicted.class_names),
        "about": about,
        "notes": without_folders(notes),
    }
    by_set = {
        name: {
            **heading,
            **summary.summarise(own.rows, scoring, predicted.class_names, kind),
            **context,
            "about": about | ({"test set": name} if name else {}),
        }
        for name, own in sets.items()
    }
    if len(sets) == 1:
        (metrics,) = by_set.values()
    else:
        tables = [own.rows for own in sets.values()]
        average = summary.average_of_sets(tables, scoring, predicted.class_names)
        metrics = {**heading, **average, **context, "subsets": by_set}

    with hosts.together():
        if hosts.is_leader():
            with folder:
                _write(scorer, predicted.history, sets, metrics, folder)
            say(wording.printout(metrics))
            say(f"Report: {out / folders.REPORT_FILE}")
    return metrics


def _kind(samples: Sequence[LabelledCase]) -> str:
    by_axes = {len(sample.shape): sample.id for sample in samples}
    if len(by_axes) > 1:
        raise UserError(
            f"{by_axes[2]} is a picture and {by_axes[3]} a volume, and no mean can hold both.\n"
            "Score pictures and volumes from separate folders."
        )
    return "volumes" if 3 in by_axes else "images"


def _set_names(samples: Sequence[LabelledCase]) -> list[str]:
    unnamed = "other" if any(sample.subset for sample in samples) else ""
    return [sample.subset or unnamed for sample in samples]


def _test_sets(
    names: Sequence[str], samples: Sequence[LabelledCase], rows: Sequence[Row], scoring: Scoring
) -> dict[str, _TestSet]:
    sets: dict[str, _TestSet] = collections.defaultdict(lambda: _TestSet([], []))
    for name, sample, row in zip(names, samples, rows, strict=True):
        sets[name].samples.append(sample)
        sets[name].rows.append(row)
    if scoring.protocol == "pranet":
        return {name: own._replace(rows=with_max_e_measure(own.rows)) for name, own in sets.items()}
    return sets


def _write(
    scorer: Scorer,
    history: Sequence[dict[str, Any]],
    sets: dict[str, _TestSet],
    metrics: Metrics,
    out: OutputFolder,
) -> None:
    several = len(sets) > 1
    for name, own in sets.items():
        own_metrics = metrics["subsets"][name] if several else metrics
        html = page.render(own_metrics, own.rows, history, scorer.examples(*own))
        folders.write_evaluation(out, name if several else "", own_metrics, html, own.rows)
    if several:
        folders.write_evaluation(out, "", metrics, page.render(metrics, (), history, {}))
