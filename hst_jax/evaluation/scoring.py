"""Score a set of images, on every host, and write its evaluation folder."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from etils import epath
from jaxtyping import Float

from hst_jax import hosts
from hst_jax.console import say, track
from hst_jax.data.groups import public_names
from hst_jax.evaluation import folders, summary
from hst_jax.evaluation.cases import Case, Row, score_case, with_max_e_measure
from hst_jax.evaluation.folders import Metrics
from hst_jax.evaluation.protocols import Scoring
from hst_jax.evaluation.report import page, wording
from hst_jax.io.output_folder import OutputFolder
from hst_jax.io.privacy import without_folders

Spacing = tuple[float, float]


class LabelledImage(Protocol):
    """What scoring asks of a data set's sample, or of a pair of files."""

    @property
    def id(self) -> str: ...
    @property
    def group(self) -> str | None: ...
    @property
    def subset(self) -> str: ...
    def image(self) -> Float[np.ndarray, "H W 3"]: ...
    def spacing(self) -> Spacing | None: ...


@dataclasses.dataclass(frozen=True)
class PredictedSet:
    """The images to score, the source of their predictions, and what to say about both."""

    samples: Sequence[LabelledImage]
    cases: Callable[[Sequence[Any]], Iterator[Case]]  # of some of the samples, in their order
    class_names: Sequence[str]
    about: dict[str, Any]
    notes: Sequence[str] = ()
    history: Sequence[dict[str, Any]] = ()


class _TestSet(NamedTuple):
    samples: list[LabelledImage]
    rows: list[Row]


def score_and_report(predicted: PredictedSet, scoring: Scoring, out: epath.Path) -> Metrics:
    """Every host returns the metrics. The leader also writes and prints them."""
    samples = sorted(predicted.samples, key=lambda sample: (sample.subset, sample.id))
    names = _set_names(samples)
    with hosts.together():
        if hosts.is_leader():  # before the work, so that a refusal comes at once
            folder = folders.open_output(out, sorted(set(names)) if len(set(names)) > 1 else [])
    spacings, spacing_notes = _spacings(samples, scoring)
    rows = _score_on_all_hosts(predicted, samples, spacings, scoring)
    sets = _test_sets(names, samples, rows, scoring)

    options = dataclasses.asdict(scoring) | {"spacing": scoring.spacing and list(scoring.spacing)}
    heading = {"protocol": options.pop("protocol")}
    about = without_folders(predicted.about)
    context = {
        "unit": "mm" if spacings[0] else "px",
        "scoring": options,
        "class_names": list(predicted.class_names),
        "about": about,
        "notes": without_folders([*predicted.notes, *spacing_notes]),
    }
    by_set = {
        name: {
            **heading,
            **summary.summarise(own.rows, scoring, predicted.class_names),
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
                _write(predicted, sets, metrics, folder)
            say(wording.printout(metrics))
            say(f"Report: {out / folders.REPORT_FILE}")
    return metrics


def _set_names(samples: Sequence[LabelledImage]) -> list[str]:
    unnamed = "other" if any(sample.subset for sample in samples) else ""
    return [sample.subset or unnamed for sample in samples]


def _test_sets(
    names: Sequence[str], samples: Sequence[LabelledImage], rows: Sequence[Row], scoring: Scoring
) -> dict[str, _TestSet]:
    sets: dict[str, _TestSet] = collections.defaultdict(lambda: _TestSet([], []))
    for name, sample, row in zip(names, samples, rows, strict=True):
        sets[name].samples.append(sample)
        sets[name].rows.append(row)
    if scoring.protocol == "pranet":
        return {name: own._replace(rows=with_max_e_measure(own.rows)) for name, own in sets.items()}
    return sets


def _write(
    predicted: PredictedSet, sets: dict[str, _TestSet], metrics: Metrics, out: OutputFolder
) -> None:
    several = len(sets) > 1
    for name, own in sets.items():
        own_metrics = metrics["subsets"][name] if several else metrics
        html = page.render(own_metrics, own.rows, predicted.history, _examples(predicted, own))
        folders.write_evaluation(out, name if several else "", own_metrics, html, own.rows)
    if several:
        folders.write_evaluation(out, "", metrics, page.render(metrics, (), predicted.history, {}))


def _spacings(
    samples: Sequence[LabelledImage], scoring: Scoring
) -> tuple[list[Spacing | None], list[str]]:
    """Millimetres for all images or for none: a mean must not mix units."""
    spacings = [scoring.spacing or sample.spacing() for sample in samples]
    unknown = spacings.count(None)
    if 0 < unknown < len(samples):
        note = f"Distances are in pixels: {unknown} of {len(samples)} images give no spacing."
        return [None] * len(samples), [note]
    return spacings, []


def _score_on_all_hosts(
    predicted: PredictedSet,
    samples: Sequence[LabelledImage],
    spacings: Sequence[Spacing | None],
    scoring: Scoring,
) -> list[Row]:
    share = range(jax.process_index(), len(samples), jax.process_count())
    cases = predicted.cases([samples[index] for index in share])
    if hosts.is_leader():
        cases = track(cases, "Scoring images", len(share))
    groups = public_names({sample.id: sample.group for sample in samples})
    scored = []
    with hosts.together():
        for index, case in zip(share, cases, strict=True):
            row = {"id": samples[index].id, "group": groups[samples[index].id]}
            scored.append(
                (index, row | score_case(case, predicted.class_names, scoring, spacings[index]))
            )
    by_index = dict(itertools.chain.from_iterable(hosts.gather(scored)))
    return [by_index[index] for index in range(len(samples))]


def _examples(predicted: PredictedSet, test_set: _TestSet) -> dict[str, list[page.Example]]:
    """Predict the few pictured cases again, so that scoring need keep no masks."""
    samples, rows = test_set
    examples = {}
    for title, indices in page.choose_examples([row["dice"] for row in rows]).items():
        cases = predicted.cases([samples[index] for index in indices])
        examples[title] = [
            page.draw_example(samples[index].image(), case, rows[index])
            for index, case in zip(indices, cases, strict=True)
        ]
    return examples
