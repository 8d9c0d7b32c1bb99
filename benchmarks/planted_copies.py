"""Plant cropped and turned copies in real sets, and count those that the audit finds.

    python -m benchmarks.planted_copies FOLDER

FOLDER holds Kvasir-SEG/, covid-ct/ and Hippocampus/. The finder's constants were chosen on copies
of other images: every 20th of Kvasir-SEG, covid-ct's training slices, and the even-placed volumes.
"""

import argparse
import io
import time
from collections.abc import Iterator
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image

from hst_jax.data.audit import duplicates

CHANGES = ("turned by 5 to 10°", "cropped by 5 to 10%", "10% off every side", "turned and cropped")


def hippocampus_slices(folder: Path) -> Iterator[tuple[int, Image.Image]]:
    """Each slice, with its volume's place."""
    for place, path in enumerate(sorted(folder.glob("images/*.nii.gz"))):
        volume = nibabel.load(path).get_fdata()
        grey = (255 * np.clip(volume / np.percentile(volume, 99.5), 0, 1)).astype(np.uint8)
        yield from ((place, Image.fromarray(plane)) for plane in np.moveaxis(grey, 2, 0))


def changed(image: Image.Image, change: str, random: np.random.Generator) -> Image.Image:
    """A copy, saved as JPEG."""
    if "turned" in change:
        angle = random.choice([-1, 1]) * random.uniform(5, 10)
        image = image.rotate(angle, Image.Resampling.BILINEAR)
    if "cropped" in change:
        lost = random.uniform(0.05, 0.1)
        corner = random.uniform(0, lost, 2)
        image = image.crop(tuple(np.r_[corner, corner + 1 - lost] * (2 * image.size)))
    if "every side" in change:
        image = image.crop(tuple(np.array([0.1, 0.1, 0.9, 0.9]) * (2 * image.size)))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return Image.open(file)


def signature(image: Image.Image) -> duplicates.Signature:
    return duplicates.Signature.of(np.asarray(image), "")


def found_copies(
    originals: list[duplicates.Signature], sources: dict[int, Image.Image], change: str
) -> int:
    """How many copies, added to the set, are taken for true copies of their sources."""
    random = np.random.default_rng(CHANGES.index(change) + 1)
    every = originals + [signature(changed(image, change, random)) for image in sources.values()]
    pairs = duplicates.matches(every, every, duplicates.COPY)
    return sum((source, copy) in pairs for copy, source in enumerate(sources, len(originals)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    volumes, slices = zip(*hippocampus_slices(folder / "Hippocampus"), strict=True)
    kvasir = [Image.open(path).copy() for path in sorted(folder.glob("Kvasir-SEG/images/*"))]
    paths = sorted(folder.glob("covid-ct/*/images/*"))
    sets = {
        "Kvasir-SEG": (kvasir, range(5, len(kvasir), 10)),
        "covid-ct": (
            [Image.open(path).copy() for path in paths],
            [place for place, path in enumerate(paths) if path.parts[-3] == "test"],
        ),
        "Hippocampus": (slices, np.flatnonzero(np.array(volumes) % 2)[::23].tolist()),
    }
    print("| Set | Copies of each kind |", " | ".join(CHANGES), "|")
    for name, (images, places) in sets.items():
        originals = [signature(image) for image in images]
        sources = {place: images[place] for place in places}
        counts = [str(found_copies(originals, sources, change)) for change in CHANGES]
        print(f"| {name}, {len(images)} images | {len(sources)} |", " | ".join(counts), "|")

    print("\n| Hippocampus slices | CPU seconds | Pairs across volumes | As true copies |")
    for count in (len(slices) // 8, len(slices) // 2, len(slices)):
        some, start = originals[:count], time.process_time()
        pairs = duplicates.matches(some, some, duplicates.threshold_for(count))
        seconds = time.process_time() - start
        across = [score for (i, j), score in pairs.items() if volumes[i] != volumes[j]]
        copies = sum(score >= duplicates.COPY for score in across)
        print(f"| {count} | {seconds:.1f} | {len(across)} | {copies} |")


if __name__ == "__main__":
    main()
