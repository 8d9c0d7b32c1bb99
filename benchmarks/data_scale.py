"""Time and peak memory of auditing and preparing generated data sets of growing size.

    python benchmarks/data_scale.py [--scale=0.05] [--scratch=FOLDER]

Each case runs in a process of its own, from an empty cache. It needs about 2 GB of disk.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from hst_jax.config.data import DataSettings
from hst_jax.console import console
from hst_jax.data.dataset import load_dataset
from hst_jax.data.sources.synthetic import lesion
from hst_jax.parallel import in_parallel

# Pairs, the files' width and height, and the working size.
CASES = [
    (1_000, (384, 288), 96),
    (10_000, (384, 288), 96),
    (20, (6000, 4200), 352),
    (3_600, (384, 288), 352),  # above 1 GB once prepared
]


def write_pairs(root: Path, count: int, extent: tuple[int, int]) -> None:
    """JPEG images and PNG masks, as most public sets have them."""

    def write(number: int) -> None:
        image, mask = lesion(number)
        cv2.imwrite(str(root / f"images/{number}.jpg"), cv2.resize(image[..., ::-1], extent))
        labels = cv2.resize(mask * np.uint8(255), extent, interpolation=cv2.INTER_NEAREST)
        cv2.imwrite(str(root / f"masks/{number}.png"), labels)

    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    list(in_parallel(write, range(count)))


def measure(settings: DataSettings) -> list[str]:
    from hst_jax.data.prepare import prepare  # Its import counts towards this process's memory.

    console.quiet = True
    start = time.perf_counter()
    dataset = load_dataset(settings)
    audited = time.perf_counter()
    prepare(dataset, settings)
    prepared = time.perf_counter()
    source = prepare(load_dataset(settings), settings)["train"]
    reopened = time.perf_counter()
    reads = min(len(source), 500)
    for index in np.random.default_rng(0).permutation(len(source))[:reads]:
        source[int(index)]
    read = time.perf_counter()
    if "tensorflow" in sys.modules:
        raise RuntimeError("TensorFlow was imported")
    stored = sum(path.stat().st_size for path in Path(settings.cache_dir).rglob("*array_record*"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return [
        f"{audited - start:.1f} s",
        f"{prepared - audited:.1f} s",
        f"{reopened - prepared:.1f} s",
        f"{1000 * (read - reopened) / reads:.2f} ms",
        f"{stored / 1e6:,.0f} MB",
        f"{peak / (1e6 if sys.platform == 'darwin' else 1e6 / 1024):,.0f} MB",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of pairs")
    parser.add_argument("--scratch", help="where to write; default: the temporary folder")
    args = parser.parse_args()
    titles = ["Pairs", "Files", "Size", "Audit", "Prepare", "Both, cached", "One record"]
    titles += ["On disk", "Peak memory"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for count, extent, size in CASES:
        count = max(6, round(count * args.scale))
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            root, cache = Path(scratch, "data"), Path(scratch, "cache")
            settings = DataSettings(root=str(root), cache_dir=str(cache), size=size)
            # Peak memory is inherited, so the files too are written by a process of their own.
            context = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
                pool.submit(write_pairs, root, count, extent).result()
                figures = pool.submit(measure, settings).result()
        cells = [f"{count:,}", "{}x{}".format(*extent), str(size), *figures]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
