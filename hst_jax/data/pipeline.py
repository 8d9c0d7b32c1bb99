"""Training batches, through Grain.

An example depends only on the seed, the step and its slot in the global batch. So a run resumes
at any step without replaying, and any number of hosts see the same batches.
"""

from collections.abc import Callable, Generator
from typing import Any

import grain
import numpy as np

from hst_jax.data.sampling import Sampler
from hst_jax.parallel import usable_cores

_MOST_THREADS = 8  # more only contend with the training loop for the interpreter


def training_batches(
    sampler: Sampler,
    seed: int,
    batch_size: int,
    steps: range,
    slots: range,
    place: Callable[[dict[str, np.ndarray]], Any] = dict,
    half_size_steps: int = 0,
) -> Generator[Any, None, None]:
    """This host's `slots` of the batch of each step, as integers: {"image": ..., "mask": ...}.

    `place` takes each batch on the loader's threads, and so can copy it to a device ahead of time.
    """
    # Grain shuffles epoch e with seed + e, so neighbouring seeds are spread far apart.
    cases = grain.MapDataset.range(len(sampler)).shuffle(seed * 2654435761 % 2**32).repeat()

    def example(position: int) -> tuple[np.ndarray, np.ndarray]:
        case = cases[position]
        assert case is not None  # Grain gives None for filtered records only
        is_early = position < half_size_steps * batch_size
        return sampler.example(case, np.random.default_rng([seed, position]), is_early)

    def batch(step: int) -> dict[str, np.ndarray]:
        images, masks = zip(*(example(step * batch_size + slot) for slot in slots), strict=True)
        return {"image": np.stack(images), "mask": np.stack(masks)}

    # Threads suffice, as OpenCV releases the GIL; worker processes would be heavy for Colab.
    threads = min(usable_cores(), _MOST_THREADS)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    placed = grain.MapDataset.range(steps.start, steps.stop).map(batch).map(place)
    batches = iter(placed.to_iter_dataset(options))
    try:
        yield from batches
    finally:
        batches.close()
