"""Score a set of images, on every host, and write its evaluation folder."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from etils import epath
from jaxtyping import Float

from hst_jax import hosts
from hst_jax.console import say, track
from hst_jax.errors import UserError
from hst_jax.evaluation import folders, report, summary, wording
from hst_jax.evaluation.cases import Case, Row, score_case, with_max_e_measure
from hst_jax.evaluation.folders import Metrics
from hst_jax.evaluation.protocols import Scoring

Spacing = tuple[float, float]


class Scored(Protocol):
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
class Subject:
    """The images to score, the source of their predictions, and what to say about both."""

    samples: Sequence[Scored]
    cases: Callable[[Sequence[Any]], Iterator[Case]]  # of some of the samples, in their order
    class_names: Sequence[str]
    about: dict[str, Any]
    notes: Sequence[str] = ()
    history: Sequence[dict[str, Any]] = ()


def score_subject(subject: Subject, scoring: Scoring, out: epath.Path) -> Metrics:
    """Every host returns the metrics. The leader also writes and prints them."""
    samples = sorted(subject.samples, key=lambda sample: (sample.subset, sample.id))
    spacings, spacing_notes = _spacings(samples, scoring)
    rows = _score_on_all_hosts(subject, samples, spacings, scoring)
    options = dataclasses.asdict(scoring) | {"spacing": scoring.spacing and list(scoring.spacing)}
    heading = {"protocol": options.pop("protocol")}
    context = {
        "unit": "mm" if spacings[0] else "px",
        "scoring": options,
        "class_names": list(subject.class_names),
        "about": subject.about,
        "notes": [*subject.notes, *spacing_notes],
    }

    sets: dict[str, list[tuple[Scored, Row]]] = {}
    for sample, row in zip(samples, rows, strict=True):
        sets.setdefault(sample.subset or "test", []).append((sample, row))
    by_set, rows_by_set = {}, []
    for name, members in sets.items():
        own_rows = [row for _, row in members]
        if scoring.protocol == "pranet":
            own_rows = with_max_e_measure(own_rows)
        metrics = heading | summary.summarise(own_rows, scoring, subject.class_names) | context
        folder = out
        if len(sets) > 1:
            metrics["about"] = {**subject.about, "test set": name}
            folder = folders.subset_folder(out, name)
        if hosts.is_leader():
            examples = _examples(subject, members)
            page = report.render(metrics, own_rows, subject.history, examples)
            folders.write_evaluation(folder, metrics, page, own_rows)
        by_set[name] = metrics
        rows_by_set.append(own_rows)

    if len(sets) > 1:
        average = summary.average_of_sets(rows_by_set, scoring, subject.class_names)
        intervals = "95% bootstrap intervals, resampling each test set on its own"
        metrics = heading | {"n": len(rows), **average, "intervals": intervals, **context}
        metrics["subsets"] = by_set
        if hosts.is_leader():
            folders.write_evaluation(out, metrics, report.render(metrics, (), subject.history, {}))
    if hosts.is_leader():
        say(wording.printout(metrics))
        say(f"Report: {out / folders.REPORT_FILE}")
    return metrics


def _spacings(
    samples: Sequence[Scored], scoring: Scoring
) -> tuple[list[Spacing | None], list[str]]:
    """Millimetres for all images or for none: a mean must not mix units."""
    spacings = [scoring.spacing or sample.spacing() for sample in samples]
    unknown = spacings.count(None)
    if 0 < unknown < len(samples):
        note = f"Distances are in pixels: {unknown} of {len(samples)} images give no spacing."
        return [None] * len(samples), [note]
    return spacings, []


def _score_on_all_hosts(
    subject: Subject,
    samples: Sequence[Scored],
    spacings: Sequence[Spacing | None],
    scoring: Scoring,
) -> list[Row]:
    share = range(jax.process_index(), len(samples), jax.process_count())
    cases = subject.cases([samples[index] for index in share])
    if hosts.is_leader():
        cases = track(cases, "Scoring images", len(share))
    scored, problem = [], None
    try:
        for index, case in zip(share, cases, strict=True):
            names = {"id": samples[index].id, "group": samples[index].group or ""}
            row = names | score_case(case, subject.class_names, scoring, spacings[index])
            scored.append((index, row))
    except (UserError, OSError) as error:
        # The other hosts wait in `gather`: they must hear of this, and not wait for ever.
        problem = str(error)
    answers = hosts.gather({"scored": scored, "problem": problem})
    if problems := [answer["problem"] for answer in answers if answer["problem"]]:
        raise UserError(problems[0])
    by_index = {index: row for answer in answers for index, row in answer["scored"]}
    return [by_index[index] for index in range(len(samples))]


def _examples(
    subject: Subject, members: Sequence[tuple[Scored, Row]]
) -> dict[str, list[report.Example]]:
    """Predict the few pictured cases again, so that scoring need keep no masks."""
    examples = {}
    for title, indices in report.choose_examples([row["dice"] for _, row in members]).items():
        chosen = [members[index] for index in indices]
        cases = subject.cases([sample for sample, _ in chosen])
        examples[title] = [
            report.draw_example(sample.image(), case, row)
            for (sample, row), case in zip(chosen, cases, strict=True)
        ]
    return examples
