"""From cases to predictions, in bounded memory: for validation, evaluation and prediction."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hst_jax.config.plan import Plan
from hst_jax.data.working import Shape
from hst_jax.errors import UserError
from hst_jax.inference.prediction import Prediction
from hst_jax.inference.upsampling import View
from hst_jax.inference.windows import Band, Network, Slices, logit_bands
from hst_jax.runs.cleanup import Cleanup

_HELD_LOGITS = 2**26  # those of a larger case are computed whenever they are read


class Member(NamedTuple):
    """Of an ensemble: one model under one flip."""

    network: Network
    plan: Plan
    batch_size: int
    cleanup: Cleanup = Cleanup()


class Case(NamedTuple):
    slices: Mapping[Plan, Slices]  # for each member's plan
    shape: Shape  # of the mask to give
    axis: int = 0
    spacing: tuple[float, ...] | None = None


def predict_cases(
    members: Sequence[Member], classes: int, cases: Iterable[Case], batch_size: int | None = None
) -> Iterator[Prediction]:
    """In order. Up to `batch_size` cases share the devices' batches."""
    if batch_size is None:
        batch_size = max(8, *(member.batch_size for member in members))
    if batch_size < 1:
        raise UserError(f"The batch size must be at least 1, not {batch_size}.")
    outputs = 1 if classes == 2 else classes
    waiting: list[Case] = []
    held = 0
    for case in cases:
        stacks = [case.slices[member.plan] for member in members]
        size = outputs * sum(len(s.indices) * math.prod(s.levels.shape[1:3]) for s in stacks)
        if held + size > _HELD_LOGITS:
            yield from _held(members, outputs, waiting)
            waiting, held = [], 0
        if size > _HELD_LOGITS:
            bands = [functools.partial(_bands, member, case) for member in members]
            yield _prediction(members, outputs, case, bands)
            continue
        waiting.append(case)
        held += size
        if len(waiting) == batch_size:
            yield from _held(members, outputs, waiting)
            waiting, held = [], 0
    yield from _held(members, outputs, waiting)


def _bands(member: Member, case: Case) -> Iterator[Band]:
    return (
        band for _, band in logit_bands(member.network, member.plan, [case.slices[member.plan]])
    )


def _held(members: Sequence[Member], outputs: int, cases: list[Case]) -> Iterator[Prediction]:
    bands: list[list[list[Band]]] = [[[] for _ in members] for _ in cases]
    for slot, (network, plan, *_) in enumerate(members):
        for number, band in logit_bands(network, plan, (case.slices[plan] for case in cases)):
            bands[number][slot].append(band)
    for case, own in zip(cases, bands, strict=True):
        yield _prediction(members, outputs, case, [each.copy for each in own])


def _prediction(
    members: Sequence[Member],
    outputs: int,
    case: Case,
    bands: Sequence[Callable[[], Iterable[Band]]],
) -> Prediction:
    shapes = ((*case.slices[member.plan].levels.shape[1:3], outputs) for member in members)
    views = map(View, bands, shapes, (member.cleanup for member in members))
    return Prediction(list(views), case.shape, case.axis, case.spacing)
