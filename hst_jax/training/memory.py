"""Fitting a batch into the devices: by micro-batches, which recompute nothing, then by remat."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import psutil

from hst_jax import hosts
from hst_jax.allocator import GPU_SHARE
from hst_jax.config.settings import Compute, Settings
from hst_jax.console import say
from hst_jax.errors import UserError
from hst_jax.models.base import SegmentationModel
from hst_jax.training.step import Trainer

GIB = 2**30
_STEP_SHARE = 0.9  # of a device's memory; the rest is for waiting batches and validation


class CompiledStep(NamedTuple):
    trainer: Trainer
    run: Any  # as `trainer.step`
    kept_bytes: float  # on one device: the state and the batch
    working_bytes: float


def check_batch_divides(settings: Settings, devices: int, resuming: bool) -> None:
    batch_size, micro_batches = settings.train.batch_size, settings.compute.micro_batches
    unit = devices * max(micro_batches, 1)
    if batch_size % unit:
        below = batch_size // unit * unit
        sizes = [size for size in (below, below + unit, below + 2 * unit) if size]
        parts = f" x {micro_batches} micro-batches" if micro_batches > 1 else ""
        remedy = f"Sizes that do: {', '.join(map(str, sizes))}."
        if resuming:
            remedy += " A run that resumes keeps its batch, and needs a count that divides it."
        raise UserError(
            f"train.batch_size={batch_size} does not divide among {devices} devices{parts}. "
            + remedy
        )


def compile_to_fit(trainer: Trainer, batch: dict[str, Any], compute: Compute) -> CompiledStep:
    """The cheapest step that fits by XLA's own analysis, or else the smallest.

    A step that is too large says which to try next, so this seldom compiles more than twice.
    """
    per_device = len(batch["image"]) // trainer.mesh.size
    counts = [n for n in range(1, per_device + 1) if per_device % n == 0]
    if compute.micro_batches or trainer.abstract_state.batch_stats:
        counts = [max(compute.micro_batches, 1)]
    remats = {"auto": (False, True), "off": (False,), "on": (True,)}[compute.remat]
    if not isinstance(trainer.model, SegmentationModel):
        remats = (False,)
    available = min(hosts.gather(_available_bytes(compute.memory_gib)))
    gradients = sum(
        x.size * x.dtype.itemsize for x in jax.tree.leaves(trainer.abstract_state.params)
    )

    # Under "auto", remat starts where micro-batches have ended.
    plans = [
        (n, remat) for remat in remats for n in (counts if remat == remats[0] else counts[-1:])
    ]
    while True:
        count, remat = plans.pop(0)
        step = _compile(trainer, batch, count, remat, last=not plans)
        needed = step.kept_bytes + step.working_bytes
        if needed <= available or not plans:
            return step
        if math.isfinite(needed):
            say(f"A step in {count} part(s) needs {needed / GIB:.1f} GiB. Trying a smaller one.")
            # At best, all but the gradients shrinks with the micro-batch.
            activations = max(step.working_bytes - gradients, 0) * count
            room = available - step.kept_bytes - gradients
            hopeful = [(n, r) for n, r in plans if r != remat or activations / n <= room]
            plans = hopeful or plans[-1:]


def _compile(
    trainer: Trainer, batch: dict[str, Any], micro_batches: int, remat: bool, last: bool
) -> CompiledStep:
    model = trainer.model.clone(remat=True) if remat else trainer.model
    if remat or micro_batches != trainer.micro_batches:
        trainer = dataclasses.replace(trainer, model=model, micro_batches=micro_batches)
    compiled, kept, working = None, 0, math.inf
    try:
        compiled = trainer.step.lower(trainer.abstract_state, batch).compile()
        memory = compiled.memory_analysis()
        kept = memory.argument_size_in_bytes + memory.output_size_in_bytes
        kept, working = kept - memory.alias_size_in_bytes, memory.temp_size_in_bytes
    except jax.errors.JaxRuntimeError as error:  # a GPU tries kernels out, and a TPU refuses
        if last or not is_out_of_memory(error):
            raise
    # Every host must come to the same plan.
    kept, working = map(max, zip(*hosts.gather([kept, working]), strict=True))
    return CompiledStep(trainer, compiled, kept, working)


def is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)


def _available_bytes(memory_gib: float) -> float:
    if memory_gib:
        return memory_gib * GIB * GPU_SHARE * _STEP_SHARE
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"] * _STEP_SHARE
    # The total and not what is free now, so that a resumed run makes the same plan.
    return psutil.virtual_memory().total / 3 / jax.local_device_count()
