"""Which form the ops take. By default it is the plain one, which every JAX transform accepts."""

from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.sharding import Mesh

_tuned_for = jax.make_user_context(None)

# By default XLA's CPU backend merges the recomputation into the forward pass, and orders work for
# parallelism. Both undo what rematerialisation saves.
_CPU_REMAT_OPTIONS = {
    "xla_disable_hlo_passes": "cse_barrier_expander",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
# XLA's search among Triton's products doubles a forward pass's compile, to save a tenth of its
# time. The rest of the tuning must stay: without it HST-MRF validates for minutes on an H100.
_GPU_INFERENCE_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


def tuned_for(mesh: Mesh) -> AbstractContextManager[Any]:
    """What is traced inside takes these devices' quickest forms, which may lack forward mode."""
    return _tuned_for(mesh.devices.flat[0].platform)


def tuned_platform() -> str | None:
    return _tuned_for.value


def compiler_options(mesh: Mesh, remat: bool = False) -> dict[str, Any]:
    on_cpu = mesh.devices.flat[0].platform == "cpu"
    return _CPU_REMAT_OPTIONS if on_cpu and remat else {}


def inference_options(mesh: Mesh) -> dict[str, Any]:
    """The compiler's options for a forward pass, which runs far less often than a train step."""
    return _GPU_INFERENCE_OPTIONS if mesh.devices.flat[0].platform == "gpu" else {}
