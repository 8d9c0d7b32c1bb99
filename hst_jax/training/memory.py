"""Fitting a batch into the devices: by micro-batches, which recompute nothing, then by remat."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import psutil
from jax.sharding import Mesh
from ml_collections import ConfigDict

from hst_jax import hosts
from hst_jax.allocator import GPU_SHARE
from hst_jax.errors import UserError
from hst_jax.models.base import SegmentationModel
from hst_jax.models.registry import build_model, initial_variables
from hst_jax.sharding import compute_dtype
from hst_jax.training.step import Trainer

GIB = 2**30
_REMAT_SHARE = 0.4  # of the activations, which rematerialisation still holds at its peak
_BFLOAT16_SHARE = 0.7  # norms, softmax and losses keep float32


class Plan(NamedTuple):
    micro_batches: int
    remat: bool
    estimated_bytes: float


def make_trainer(config: ConfigDict, classes: int, mesh: Mesh) -> Trainer:
    dtype = compute_dtype(config.compute.precision)
    model = build_model(config.model.to_dict(), classes, dtype)
    plan = plan_memory(config, model, mesh.size)
    return Trainer(config, model.clone(remat=plan.remat), mesh, plan.micro_batches)


def check_batch_divides(config: ConfigDict, devices: int, resuming: bool) -> None:
    batch_size, micro_batches = config.train.batch_size, config.compute.micro_batches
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


def plan_memory(config: ConfigDict, model: SegmentationModel, devices: int) -> Plan:
    """The cheapest plan that is estimated to fit, or else the smallest."""
    compute = config.compute
    per_device = config.train.batch_size // devices
    counts = [n for n in range(1, per_device + 1) if per_device % n == 0]
    if compute.micro_batches or config.model.get("norm") == "batch":
        counts = [max(compute.micro_batches, 1)]

    shapes = jax.eval_shape(lambda: initial_variables(model, jax.random.key(0)))
    weights = 4 * sum(array.size for array in jax.tree.leaves(shapes))
    # Weights, two moments and summed gradients; beside them, whole weights and gradients in use.
    state = 4 * weights / (devices if compute.sharding == "fsdp" else 1) + 2 * weights
    size = config.data.size
    image = 4 * size**2 * (model.activations_per_pixel(size) + 20 * model.outputs)
    if model.dtype == jnp.bfloat16:
        image *= _BFLOAT16_SHARE

    plans = [
        Plan(count, remat, state + image * (_REMAT_SHARE if remat else 1) * per_device / count)
        for remat in {"auto": (False, True), "off": (False,), "on": (True,)}[compute.remat]
        for count in counts
    ]
    available = min(hosts.gather(_available_bytes(compute.memory_gib)))
    return next((plan for plan in plans if plan.estimated_bytes <= available), plans[-1])


def _available_bytes(memory_gib: float) -> float:
    if memory_gib:
        return memory_gib * GIB * GPU_SHARE
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    # The total and not what is free now, so that a resumed run makes the same plan.
    return psutil.virtual_memory().total / 3 / jax.local_device_count()
