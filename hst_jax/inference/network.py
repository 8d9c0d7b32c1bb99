"""A model on each of this host's devices."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from hst_jax import sharding
from hst_jax.config.plan import Plan
from hst_jax.inference.windows import Window
from hst_jax.ops.platforms import inference_options, tuned_for
from hst_jax.parallel import in_parallel

Forward = Callable[[Any, Float[Array, "b h w c"]], Float[Array, "b h w k"]]

# What an accelerator runs at once: enough to keep it busy, and small beside a 10 GB card.
_PIXELS_AT_ONCE = 2**20
_PIXELS_AT_ONCE_ON_CPU = 2**15  # more would leave the cache
_MOST_AT_ONCE = 16
_PIXELS_ON_ALL_CORES = 2**19  # so that many cores need no more memory than a few


def windows_a_device(plan: Plan) -> int:
    """A CPU takes whole images one by one, as it would pay for a batch that is partly filled."""
    on_cpu = jax.default_backend() == "cpu"
    if on_cpu and not plan.crops:
        return 1
    pixels = _PIXELS_AT_ONCE_ON_CPU if on_cpu else _PIXELS_AT_ONCE
    return min(max(pixels // math.prod(plan.shape), 1), _MOST_AT_ONCE)


def batches_at_once(plan: Plan) -> int:
    """XLA spreads a small program badly over a CPU's cores, so each runs a batch of its own.

    An accelerator works on one while the host fetches another.
    """
    if jax.default_backend() != "cpu":
        return 2
    return max(_PIXELS_ON_ALL_CORES // (windows_a_device(plan) * math.prod(plan.shape)), 1)


def jit_for_inference(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(function, compiler_options=inference_options(sharding.local_mesh()))


class CompiledNetwork:
    """A device always runs the same number of windows.

    Kernels for other batch shapes round differently, which would let a mask depend on the batch
    size or the device count.
    """

    def __init__(self, forward: Forward, plan: Plan, dtype: DTypeLike) -> None:
        self._mesh = mesh = sharding.local_mesh()
        self._whole, self._split = sharding.replicated(mesh), sharding.batch_sharding(mesh)
        self.batch_size = mesh.size * windows_a_device(plan)
        self._dtype, self._threads = dtype, batches_at_once(plan)
        self._forward = jit_for_inference(
            jax.shard_map(
                forward,
                mesh=mesh,
                in_specs=(self._whole.spec, self._split.spec),
                out_specs=self._split.spec,
                check_vma=False,
            )
        )

    def place(self, variables: PyTree) -> PyTree:
        return jax.device_put(variables, self._whole)

    def logits(
        self, variables: PyTree, windows: Iterable[Window], flipped: tuple[int, ...] = ()
    ) -> Iterator[Float[np.ndarray, "h w k"]]:
        """Each window is mirrored along the `flipped` axes, and its logits back."""

        def run(batch: list[Window]) -> Float[np.ndarray, "b h w k"]:
            filled = np.stack(batch + batch[:1] * (self.batch_size - len(batch)))
            with sharding.products_in(self._dtype), tuned_for(self._mesh):
                logits = self._forward(variables, jax.device_put(filled, self._split))
            return np.asarray(logits)[: len(batch)]

        windows = (np.flip(window, flipped) for window in windows)
        batches = iter(lambda: list(itertools.islice(windows, self.batch_size)), [])
        for logits in in_parallel(run, batches, most_threads=self._threads):
            yield from (np.flip(each, flipped) for each in logits)
