"""Keeping a step's working memory between steps on the CPU."""

import ctypes
import platform

import jax

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def reuse_cpu_memory() -> None:
    """Stop glibc from returning large blocks to the system. Works fully if JAX has not started.

    XLA allocates and frees all of a step's activations as one block. Mapping its pages anew
    at every step takes about a third of the step's time.
    """
    # Only the main thread's heap can hold so large a block. This flag affects the CPU alone.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
