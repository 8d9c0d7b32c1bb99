"""A side of the benchmark as a process of its own, so that it starts cold and its peak is its own.

It reads a request a line, and answers each with a line of JSON.
"""

import contextlib
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

Job = dict[str, Any]
Figures = dict[str, Any]
Requests = dict[str, Callable[[], Any]]

# What hst_jax.allocator does for our side.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**62)}


@contextlib.contextmanager
def start(side: str, python: str, job: Job) -> Iterator[Callable[[str], Any]]:
    """Gives a function that sends a request and returns the answer."""
    with tempfile.TemporaryDirectory() as empty_cache:
        environment = os.environ | {
            "JAX_ENABLE_COMPILATION_CACHE": "false",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the sides share a GPU
            "TORCHINDUCTOR_CACHE_DIR": empty_cache,
            **(_KEEP_FREED_MEMORY if side == "torch" else {}),
        }
        command = [python, "-m", f"benchmarks.step_time.{side}_side", json.dumps(job)]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            command, env=environment, stdin=pipe, stdout=pipe, text=True
        ) as child:

            def ask(request: str) -> Any:
                print(request, file=child.stdin, flush=True)
                if not (answer := child.stdout.readline()):
                    sys.exit(f"The {side} side ended with status {child.wait()}.")
                return json.loads(answer)

            yield ask


def serve(prepare: Callable[[Job], Requests]) -> None:
    answers = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        requests = prepare(json.loads(sys.argv[1])) | {"ready": lambda: True}
        for line in sys.stdin:
            print(json.dumps(requests[line.strip()]()), file=answers, flush=True)


def timed(
    call: Callable[[], Any], wait: Callable[[Any], object], platform: str
) -> Callable[[], float]:
    """An accelerator's calls are queued several at a time, as training queues them."""
    counts = itertools.chain([1], itertools.repeat(1 if platform == "cpu" else 5))

    def seconds() -> float:
        count, started = next(counts), time.perf_counter()
        for _ in range(count):
            result = call()
        wait(result)
        return (time.perf_counter() - started) / count

    return seconds


def random_batch(job: Job) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    shape = (job["batch"], job["pixels"], job["pixels"])
    return {
        "image": random.integers(256, size=(*shape, 3), dtype=np.uint8),
        "mask": random.integers(2, size=shape, dtype=np.uint8),
    }


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
