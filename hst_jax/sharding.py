"""Where arrays lie and how they are computed: the mesh, shardings, precision, compilation."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import PyTree

from hst_jax.cache import cache_folder

AXIS = "devices"
# Smaller arrays cost more to gather than their copies cost to keep.
_SMALLEST_SHARDED = 2**12
_CPU_INFO = Path("/proc/cpuinfo")


def mesh_of(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (AXIS,))


def global_mesh() -> Mesh:
    """All hosts' devices. Each host's are adjacent, so its share of a batch is one slice."""
    return mesh_of(sorted(jax.devices(), key=lambda device: device.process_index))


def local_mesh() -> Mesh:
    return mesh_of(jax.local_devices())


def host_device() -> jax.Device:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves out the CPU
        return jax.local_devices()[0]


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(AXIS))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def state_shardings(shapes: PyTree, mesh: Mesh, strategy: str) -> PyTree:
    """A copy on each device ("data"), or each large array cut along its longest axis ("fsdp")."""

    def place(array: jax.ShapeDtypeStruct) -> NamedSharding:
        axes = [axis for axis, length in enumerate(array.shape) if length % mesh.size == 0]
        if strategy == "data" or array.size < _SMALLEST_SHARDED or not axes:
            return replicated(mesh)
        longest = max(axes, key=lambda axis: array.shape[axis])
        return NamedSharding(mesh, PartitionSpec(*[None] * longest, AXIS))

    return jax.tree.map(place, shapes)


def compute_dtype(precision: str = "auto", model: object = None) -> DTypeLike:
    """By "auto", bfloat16 where it is faster, and float32 elsewhere.

    That is on TPUs, on NVIDIA GPUs from Ampere on, and for some models on CPUs that have it.
    """
    if precision != "auto":
        return jnp.dtype(precision)
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        faster = getattr(model, "gains_from_bfloat16", False) and _cpu_has_bfloat16()
    else:
        capability = str(getattr(device, "compute_capability", "")).split(".")[0]
        faster = device.platform == "tpu" or (capability.isdigit() and int(capability) >= 8)
    return jnp.dtype(jnp.bfloat16 if faster else jnp.float32)


def _cpu_has_bfloat16() -> bool:
    flags = _CPU_INFO.read_text().split() if _CPU_INFO.exists() else []
    return "avx512_bf16" in flags or "amx_bf16" in flags


def dtype_of(model: object) -> np.dtype:
    """Of a module's activations. Flax's own take None to mean float32."""
    return jnp.dtype(getattr(model, "dtype", None) or jnp.float32)


def inference_dtype(trained_in: DTypeLike, model: object = None) -> DTypeLike:
    """bfloat16 only where the run trained in it and it is faster here."""
    if jnp.dtype(trained_in) == jnp.bfloat16:
        return compute_dtype(model=model)
    return jnp.dtype(jnp.float32)


def products_in(dtype: DTypeLike) -> AbstractContextManager[Any]:
    """Accelerators round float32 products to fewer bits, unless told not to."""
    return jax.default_matmul_precision("highest" if jnp.dtype(dtype) == jnp.float32 else None)


def enable_compilation_cache() -> None:
    """Keep compiled programs between runs, in the user's cache unless JAX has a folder already."""
    if jax.process_count() > 1 and jax.default_backend() != "tpu":
        # GPU processes tune a program together, so one that finds it cached leaves the rest
        # waiting for ever (jax-ml/jax#40940). Only the first process ever writes to the cache.
        jax.config.update("jax_enable_compilation_cache", False)
    elif not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        # A small model compiles in under the default's second, which every prediction would pay.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def host_slots(batch_size: int) -> range:
    """The slots of a global batch that lie on this host."""
    share = batch_size // jax.process_count()
    return range(jax.process_index() * share, (jax.process_index() + 1) * share)


def place_batch(mesh: Mesh, batch: PyTree) -> PyTree:
    """This host's slots as part of a global batch, returned once they are on the devices.

    A CPU step whose input is still being copied would leave the main thread's heap.
    """
    return jax.block_until_ready(
        jax.make_array_from_process_local_data(batch_sharding(mesh), batch)
    )


def host_rows(batch: jax.Array) -> np.ndarray:
    """This host's slots of a sharded batch."""
    shards = sorted(batch.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return np.concatenate([shard.data for shard in shards])
