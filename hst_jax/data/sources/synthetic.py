"""Generated lesion-like images, for the demo and the tests. They show no real anatomy."""

from pathlib import Path

import cv2
import numpy as np
from jaxtyping import Bool, Float32, UInt8
from PIL import Image

from hst_jax.config.data import DataSettings
from hst_jax.data.store import built_once, key_of, local_cache


def synthetic_folder(settings: DataSettings) -> Path:
    """Write the images and masks to the cache, from where they are read like anyone's files."""

    def write(folder: Path) -> None:
        (folder / "images").mkdir()
        (folder / "masks").mkdir()
        for number in range(settings.synthetic_count):
            image, mask = lesion(number)
            name = f"synthetic_{number:04d}.png"
            Image.fromarray(image).save(folder / "images" / name, compress_level=1)
            Image.fromarray(mask * np.uint8(255)).save(folder / "masks" / name)

    return built_once(local_cache(settings) / "synthetic" / key_of(settings.synthetic_count), write)


def lesion(seed: int) -> tuple[UInt8[np.ndarray, "h w 3"], Bool[np.ndarray, "h w"]]:
    """One or two dark, mottled blotches on textured skin, under uneven light and a few hairs."""
    random = np.random.default_rng(seed)
    height, width = (int(side) for side in random.integers(96, 145, 2))

    def noise(cells: int) -> Float32[np.ndarray, "h w 1"]:
        grid = random.standard_normal((cells, cells), np.float32)
        return cv2.resize(grid, (width, height), interpolation=cv2.INTER_CUBIC)[..., None]

    mask = _blotch(random, height, width, random.uniform(0.16, 0.32))
    if random.random() < 0.25:
        mask |= _blotch(random, height, width, random.uniform(0.09, 0.15))
    skin = np.array([0.86, 0.68, 0.58]) * random.uniform(0.8, 1.1) + random.normal(0, 0.025, 3)
    pigment = skin * np.array([0.66, 0.5, 0.48]) * random.uniform(0.7, 1.12)
    cover = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), random.uniform(0.7, 1.8))[..., None]
    image = skin * (1 - cover) + pigment * (1 + 0.12 * noise(14)) * cover
    image *= 1 + 0.05 * noise(3) + 0.02 * noise(20)
    image += 0.03 * noise(64)
    picture = np.rint(255 * image.clip(0, 1)).astype(np.uint8)
    for _ in range(random.integers(4)):
        start, end = (random.random((2, 2)) * (width, height)).astype(int).tolist()
        cv2.line(picture, start, end, (70, 55, 45), 1, cv2.LINE_AA)
    return picture, mask


def _blotch(
    random: np.random.Generator, height: int, width: int, radius: float
) -> Bool[np.ndarray, "h w"]:
    row, column = random.uniform(0.28, 0.72, 2)
    down = np.linspace(0, 1, height)[:, None] - row
    across = np.linspace(0, 1, width) - column
    angle = np.arctan2(down, across)
    waves = sum(
        random.uniform(0, 0.35) / lobes * np.cos(lobes * angle + random.uniform(0, 2 * np.pi))
        for lobes in range(2, 7)
    )
    return np.hypot(down, across) < radius * (1 + waves)
