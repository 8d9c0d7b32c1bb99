"""The one path from logits to a mask, shared by validation, evaluation and prediction."""

import cv2
import numpy as np
from jaxtyping import Float, UInt8
from scipy import special

Shape = tuple[int, ...]


def upsample(logits: Float[np.ndarray, "h w k"], shape: Shape) -> Float[np.ndarray, "k H W"]:
    """Bilinear resizing with half-pixel centres and no antialiasing. Classes come first."""
    planes = np.ascontiguousarray(np.moveaxis(np.asarray(logits, np.float32), -1, 0))
    size = (shape[1], shape[0])
    return np.stack([cv2.resize(plane, size, interpolation=cv2.INTER_LINEAR) for plane in planes])


def labels_from_logits(
    logits: Float[np.ndarray, "h w k"], shape: Shape
) -> UInt8[np.ndarray, "H W"]:
    """Labels at `shape`: a probability above 0.5 for one channel, the largest logit for more."""
    planes = upsample(logits, shape)
    labels = planes[0] > 0 if len(planes) == 1 else planes.argmax(axis=0)
    return labels.astype(np.uint8)


def probabilities_from_logits(
    logits: Float[np.ndarray, "h w k"], shape: Shape
) -> Float[np.ndarray, "k H W"]:
    """The foreground's probability for one channel, and each class's for more."""
    planes = upsample(logits, shape)
    return special.expit(planes) if len(planes) == 1 else special.softmax(planes, axis=0)
