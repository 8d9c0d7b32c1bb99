"""Folders of masks whose scores can be worked out by hand."""

import numpy as np
from PIL import Image


def bar(start, stop, shape=(30, 40)):
    """Ten rows of foreground between two columns."""
    mask = np.zeros(shape, np.uint8)
    mask[10:20, start:stop] = 1
    return mask


def save(folder, pictures, scale=255):
    """Write arrays as `folder/name`, as PNG unless the name has another extension."""
    for name, pixels in pictures.items():
        path = folder / (name if name.endswith((".tif", ".jpg", ".bmp")) else f"{name}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        picture = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels * scale)
        picture.save(path)
    return folder


def folder_flags(root, predictions, truths):
    return [
        f"--predictions={save(root / 'predictions', predictions)}",
        f"--truth={save(root / 'truth', truths)}",
    ]
