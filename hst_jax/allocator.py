"""How the process takes memory for a train step. These settings work fully before JAX starts."""

import ctypes
import os
import platform

import jax

GPU_SHARE = 0.9  # of a card's memory. JAX's own 0.75 leaves too little of a 10 GB card.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def start_devices() -> list[jax.Device]:
    """All hosts' devices, with memory set up for training."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both names at once
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_SHARE))
    # A step's activations are one block. In JAX's own pool, a batch that arrives between two steps
    # can split the only gap that holds it. CUDA's pool needs no such gap, but it gives the memory
    # plan a usable limit only if it preallocates.
    if os.getenv("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0"):
        os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async")

    # On the CPU, XLA allocates and frees a step's activations as one block, and mapping its pages
    # anew takes a third of the step. glibc can keep the block, but only in the main thread's heap.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.default_backend() == "cpu":
        keep_freed_memory()
    return jax.devices()


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
