"""What both sides share: the job that a process is given, and the clock."""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Job = dict[str, Any]
Figures = dict[str, Any]

WARM_UP_CALLS = 2  # the first compiles
FEWEST_CALLS = 3


def serve(measure: Callable[[Job], Figures]) -> None:
    """A measurement has a process to itself, so that it starts cold and its peak is its own."""
    print(json.dumps(measure(json.loads(sys.argv[1]))))


def time_calls(call: Callable[[], object], seconds: float) -> tuple[float, float]:
    """The median seconds of a warm call, and the seconds that the first call took beyond it."""

    def timed() -> float:
        started = time.perf_counter()
        call()
        return time.perf_counter() - started

    first, *_ = (timed() for _ in range(WARM_UP_CALLS))
    warm: list[float] = []
    while len(warm) < FEWEST_CALLS or sum(warm) < seconds:
        warm.append(timed())
    median = statistics.median(warm)
    return median, max(first - median, 0.0)


def random_batch(job: Job) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    shape = (job["batch"], job["pixels"], job["pixels"])
    return {
        "image": random.random((*shape, 3), np.float32),
        "mask": random.integers(2, size=shape, dtype=np.uint8),
    }


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
