"""Seconds from starting `hst-jax predict` to its one mask, and those of `hst-jax --help`.

python benchmarks/first_mask.py RUN IMAGE
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

REPEATS = 3


def seconds(cache: str, *arguments: str) -> float:
    environment = os.environ | {"HST_JAX_CACHE": cache}
    started = time.perf_counter()
    command = [sys.executable, "-m", "hst_jax", *arguments]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    return time.perf_counter() - started


def main(run: str, image: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        helping = statistics.median(seconds(cache, "--help") for _ in range(REPEATS))
        cold, *warm = (
            seconds(cache, "predict", f"--workdir={run}", f"--images={image}", f"--out={cache}/{i}")
            for i in range(1 + REPEATS)
        )
    print(f"--help {helping:.2f} s, cold {cold:.1f} s, warm {statistics.median(warm):.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
