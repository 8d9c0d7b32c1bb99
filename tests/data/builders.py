"""Small files and folders for the data tests."""

import numpy as np
import pydicom
import pydicom.uid
from PIL import Image

from hst_jax.config.data import DataSettings
from hst_jax.data.dataset import load_dataset
from hst_jax.data.sources.synthetic import lesion


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def pair(seed):
    """A 40x48 image of noise, and a 0/255 mask whose area tells the seed."""
    image = np.random.default_rng(seed).integers(0, 256, (40, 48, 3), np.uint8)
    mask = np.zeros((40, 48), np.uint8)
    mask.flat[48 * 4 : 48 * 12 + seed] = 255
    return image, mask


def seed_of(sample):
    """Fails unless the sample's mask is the one that was written for its image."""
    seed = int(sample.mask().sum()) - 48 * 8
    np.testing.assert_array_equal(np.rint(sample.image() * 255), pair(seed)[0])
    return seed


def write_pairs(root, image="images/{}.png", mask="masks/{}.png", names=range(12), first_seed=0):
    for seed, name in enumerate(names, first_seed):
        parts = name if isinstance(name, tuple) else (name,)
        for pattern, pixels in zip((image, mask), pair(seed), strict=True):
            if pattern:
                save(root / pattern.format(*parts), pixels)
    return root


def write_lesions(root, count):
    for seed in range(count):
        image, mask = lesion(seed)
        save(root / f"images/{seed}.png", image)
        save(root / f"masks/{seed}.png", mask)
    return root


def paletted(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.array(colours, np.uint8).ravel().tolist())
    return image


def write_dicom(path, pixels, photometric="MONOCHROME2", bits=None, **attributes):
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.set_pixel_data(pixels, photometric, bits or 8 * pixels.itemsize)
    file.update(attributes)
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


def load(root, **keys):
    return load_dataset(DataSettings(root=str(root), **keys))


def samples(dataset):
    return [sample for split in dataset.splits.values() for sample in split]


def ids(dataset):
    return {split: [sample.id for sample in found] for split, found in dataset.splits.items()}


def groups_are_apart(dataset):
    sides = [{sample.group for sample in split} - {None} for split in dataset.splits.values()]
    return sum(map(len, sides)) == len(set().union(*sides)) > 0
