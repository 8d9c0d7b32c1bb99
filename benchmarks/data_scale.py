"""Time and peak memory of auditing and preparing generated data sets of growing size.

    python benchmarks/data_scale.py [--only=volumes] [--scale=0.05] [--scratch=FOLDER]

Each case runs in a process of its own, from an empty cache. It needs about 4 GB of disk.
"""

import argparse
import itertools
import math
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2
import nibabel
import numpy as np

from hst_jax.config.data import DataSettings
from hst_jax.config.plan import STANDARD, Plan
from hst_jax.console import console
from hst_jax.data.dataset import load_dataset
from hst_jax.data.sources.synthetic import lesion
from hst_jax.io.names import dimensions
from hst_jax.parallel import in_parallel

_HOUNSFIELD = Plan(intensity=((-1000, 400),), shape=(128, 128), crops=True)
_STANDARD = Plan(intensity=(STANDARD,), shape=(48, 48), crops=True)
# Pairs; the files' width, height and any slices; and the plan.
CASES = {
    "pictures": [
        (1_000, (384, 288), Plan(shape=(96, 96))),
        (10_000, (384, 288), Plan(shape=(96, 96))),
        (20, (6000, 4200), Plan(shape=(352, 352))),
        (3_600, (384, 288), Plan(shape=(352, 352))),  # above 1 GB once prepared
    ],
    "volumes": [
        (260, (36, 50, 36), _STANDARD),  # as many and as large as Hippocampus's
        (2_600, (36, 50, 36), _STANDARD),
        (6, (512, 512, 600), _HOUNSFIELD),
    ],
}


def write_pairs(root: Path, count: int, extent: tuple[int, ...]) -> None:
    """JPEG images and PNG masks, or 16-bit .nii.gz volumes, as most public sets have them."""

    def write_volume(number: int) -> None:
        # A lesion's picture, on every slice with noise of its own; the lesion, on the middle third.
        image, mask = (cv2.resize(np.uint8(each), extent[:2]) for each in lesion(number))
        rng, depth = np.random.default_rng(number), extent[2]
        voxels = rng.integers(0, 8, extent[::-1], np.int16)
        voxels += image[..., 1]
        labels = np.zeros(extent[::-1], np.uint8)
        labels[depth // 3 : -depth // 3] = mask
        for folder, values in (("images", voxels), ("masks", labels)):
            nibabel.Nifti1Image(values.T, np.eye(4)).to_filename(root / folder / f"{number}.nii.gz")

    def write_picture(number: int) -> None:
        image, mask = lesion(number)
        cv2.imwrite(str(root / f"images/{number}.jpg"), cv2.resize(image[..., ::-1], extent))
        labels = cv2.resize(mask * np.uint8(255), extent, interpolation=cv2.INTER_NEAREST)
        cv2.imwrite(str(root / f"masks/{number}.png"), labels)

    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    write = write_volume if len(extent) == 3 else write_picture
    list(in_parallel(write, range(count), math.prod(extent)))


def measure(settings: DataSettings, plan: Plan) -> list[str]:
    from hst_jax.data.prepare import prepare  # Its import counts towards this process's memory.

    console.quiet = True
    start = time.perf_counter()
    dataset = load_dataset(settings)
    audited = time.perf_counter()
    prepare(dataset, settings, plan)
    prepared = time.perf_counter()
    source = prepare(load_dataset(settings), settings, plan)["train"]
    reopened = time.perf_counter()
    reads = min(len(source), 500)
    for index in np.random.default_rng(0).permutation(len(source))[:reads]:
        source.levels(int(index))[0].copy()
    read = time.perf_counter()
    stored = sum(path.stat().st_size for path in Path(settings.cache_dir).rglob("*.bin"))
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
    parser.add_argument("--only", choices=CASES)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of pairs")
    parser.add_argument("--scratch", help="where to write; default: the temporary folder")
    args = parser.parse_args()
    titles = ["Pairs", "Files", "Working size", "Audit", "Prepare", "Both, cached", "One slice"]
    titles += ["On disk", "Peak memory"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for count, extent, plan in CASES.get(args.only) or itertools.chain(*CASES.values()):
        count = max(6, round(count * args.scale))
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            root, cache = Path(scratch, "data"), Path(scratch, "cache")
            settings = DataSettings(root=str(root), cache_dir=str(cache))
            # Peak memory is inherited, so the files too are written by a process of their own.
            context = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
                pool.submit(write_pairs, root, count, extent).result()
                figures = pool.submit(measure, settings, plan).result()
        size = "their own" if plan.crops else dimensions(plan.shape)
        cells = [f"{count:,}", dimensions(extent[::-1]), size, *figures]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
