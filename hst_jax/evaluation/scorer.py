"""From predictions to each case's row, and to the report's pictures, in bounded memory."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import jax

from hst_jax import hosts
from hst_jax.console import track
from hst_jax.data.groups import public_names
from hst_jax.evaluation.cases import Case, Row, score_case
from hst_jax.evaluation.protocols import Scoring
from hst_jax.evaluation.report.examples import (
    Example,
    Slice,
    choose_examples,
    draw_example,
    telling_slices,
)
from hst_jax.io.scans import Scan
from hst_jax.parallel import in_parallel

Spacing = tuple[float, ...]
Item = TypeVar("Item")
Result = TypeVar("Result")

_LARGE = 2**23  # pixels times classes: threads would hold too many such cases at once
_SLOW = 2**24  # pixels: such a case is not predicted again for the report


class LabelledCase(Protocol):
    """What scoring asks of a data set's sample, or of a pair of files."""

    @property
    def id(self) -> str: ...
    @property
    def group(self) -> str | None: ...
    @property
    def subset(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    def scan(self) -> Scan | None: ...
    def spacing(self) -> Spacing | None: ...


@dataclasses.dataclass(frozen=True)
class PredictedSet:
    """The cases to score, the source of their predictions, and what to say about both."""

    samples: Sequence[LabelledCase]
    # For each of some samples, in their order, a function that gives its masks on any thread.
    cases: Callable[[Sequence[Any], Scoring], Iterator[Callable[[], Case]]]
    class_names: Sequence[str]
    about: dict[str, Any]
    notes: Sequence[str] = ()
    history: Sequence[dict[str, Any]] = ()


def map_cases(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    shapes: Iterable[tuple[int, ...]],
    classes: int,
) -> Iterator[Result]:
    """Like `map`: on threads for cases of these shapes, unless one of them is large."""
    is_large = any(math.prod(shape) * classes > _LARGE for shape in shapes)
    return map(work, items) if is_large else in_parallel(work, items)


class Scorer:
    """Distances are in millimetres for all cases or for none: a mean must not mix units."""

    def __init__(self, predicted: PredictedSet, scoring: Scoring) -> None:
        self._predicted, self._scoring = predicted, scoring
        self._classes = len(predicted.class_names)
        self._spacings = {
            _key(each): scoring.spacing or each.spacing() for each in predicted.samples
        }
        self._slices: dict[tuple[str, str], list[Slice]] = {}
        self.unspaced = list(self._spacings.values()).count(None)

    def rows(self, samples: Sequence[LabelledCase], kind: str) -> list[Row]:
        """Each host scores its share, and all get every row."""
        share = range(jax.process_index(), len(samples), jax.process_count())
        rows = self._over([samples[index] for index in share], self._score)
        if hosts.is_leader():
            rows = track(rows, f"Scoring {kind}", len(share))
        with hosts.together():
            scored = list(zip(share, rows, strict=True))
        by_index = dict(itertools.chain.from_iterable(hosts.gather(scored)))
        groups = public_names({sample.id: sample.group for sample in samples})
        return [
            {"id": sample.id, "group": groups[sample.id], **by_index[index]}
            for index, sample in enumerate(samples)
        ]

    def examples(
        self, samples: Sequence[LabelledCase], rows: Sequence[Row]
    ) -> dict[str, list[Example]]:
        """The few pictured cases are predicted again, so that scoring need keep no masks."""
        chosen = choose_examples([row["dice"] for row in rows])
        pictured = [samples[index] for index in itertools.chain(*chosen.values())]
        list(
            self._over(
                [each for each in pictured if _key(each) not in self._slices], self._keep_slices
            )
        )
        return {
            title: [
                draw_example(
                    samples[i].scan(), self._slices[_key(samples[i])], rows[i], self._classes
                )
                for i in indices
            ]
            for title, indices in chosen.items()
        }

    def _over(
        self, samples: Sequence[LabelledCase], use: Callable[[LabelledCase, Case], Result]
    ) -> Iterator[Result]:
        cases = self._predicted.cases(samples, self._scoring)
        pairs = ((sample, next(cases)) for sample in samples)  # zip would hold on to the last
        shapes = (
            shape for each in samples for shape in (each.shape, self._scoring.shape(each.shape))
        )
        return map_cases(lambda pair: use(pair[0], pair[1]()), pairs, shapes, self._classes)

    def _score(self, sample: LabelledCase, case: Case) -> Row:
        if case.truth.size > _SLOW:
            self._keep_slices(sample, case)
        spacing = None if self.unspaced else self._spacings[_key(sample)]
        return score_case(case, self._predicted.class_names, self._scoring, spacing)

    def _keep_slices(self, sample: LabelledCase, case: Case) -> None:
        self._slices[_key(sample)] = telling_slices(case, self._spacings[_key(sample)])


def _key(sample: LabelledCase) -> tuple[str, str]:
    return sample.subset, sample.id
