"""Small sets that each call for another plan."""

import cv2
import nibabel
import numpy as np

from tests.data.builders import save, write_dicom


def disc(shape, centre, radius):
    return radius > np.linalg.norm(np.indices(shape).T - centre, axis=-1).T


def _write(root, seed, image, mask):
    save(root / f"images/{seed}.png", image.clip(0, 255).astype(np.uint8))
    save(root / f"masks/{seed}.png", mask.astype(np.uint8))


def blobs(root, shape=(200, 200)):
    for seed in range(20):
        random = np.random.default_rng(seed)
        mask = disc(shape, random.uniform(0.25, 0.75, 2) * shape, 40)
        _write(root, seed, random.normal(80, 20, (*shape, 3)) + 90 * mask[..., None], mask)
    return root


def lines(root):
    for seed in range(12):
        random, mask = np.random.default_rng(seed), np.zeros((400, 400), np.uint8)
        cv2.polylines(mask, [random.integers(400, size=(12, 2))], False, 1, 2)
        _write(root, seed, random.normal(80, 20, mask.shape) + 90.0 * mask, mask)
    return root


def lungs(root, side=200, labels=(1, 2)):
    """Two equal organs, of which only the place tells left from right."""
    for seed in range(12):
        random = np.random.default_rng(seed)
        centres = (random.uniform((0.3, x - 0.04), (0.7, x + 0.04)) * side for x in (0.27, 0.73))
        left, right = (disc((side, side), centre, side / 6) for centre in centres)
        image = random.normal(150, 20, left.shape) - 90 * (left | right)
        _write(root, seed, image, labels[0] * left + labels[1] * right)
    return root


def ct_slices(root):
    """Tissue of 60 HU, in slices of which only some have air or bone."""
    for seed in range(12):
        random = np.random.default_rng(seed)
        mask = disc((128, 128), random.uniform(45, 85, 2), 25)
        units = random.normal(-80, 10, mask.shape) + 140 * mask
        units[:10], units[-10:] = (-1000, -80)[seed % 2], (1500, -80, -80)[seed % 3]
        stored = (units + 1024).astype(np.uint16)
        tags = {"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": -1024}
        write_dicom(root / f"images/{seed}.dcm", stored, **tags)
        save(root / f"masks/{seed}.png", mask.astype(np.uint8))
    return root


def volumes(root, spacing=(1, 1, 3), is_ct=False, count=10):
    """A ball in each. MR's scale differs a hundredfold between them."""
    for kind in ("images", "labels"):
        (root / kind).mkdir(parents=True)
    for seed in range(count):
        random, shape = np.random.default_rng(seed), np.array([30, 28, 24]) // spacing
        places = np.moveaxis(np.indices(shape), 0, -1) - random.uniform(0.4, 0.6, 3) * shape
        mask = np.linalg.norm(places * spacing, axis=-1) < 7
        values = random.normal(100, 10, shape) + 60 * mask
        values = values * 10 ** (seed % 3) if not is_ct else values - 100
        values[0, 0, 0] = -1000 * is_ct
        for kind, array in (("images", values.astype("f4")), ("labels", mask.astype("u1"))):
            volume = nibabel.Nifti1Image(array, np.diag([*spacing, 1]))
            nibabel.save(volume, root / kind / f"case_{seed}.nii.gz")
    return root
