"""Random changes to a training example. Image and mask always move together."""

import dataclasses

import cv2
import numpy as np
from jaxtyping import Float, UInt, UInt8

Image = UInt[np.ndarray, "s s channels"]  # grey or RGB, over the whole range of its type
Mask = UInt8[np.ndarray, "s s"]

_LUMA = np.array([0.299, 0.587, 0.114])


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The `augment.*` keys of a config. Each amount is the limit of a uniform draw."""

    flip_horizontal: bool = False
    flip_vertical: bool = False
    quarter_turns: bool = False
    probability: float = 1.0
    rotation: float = 0.0
    scale: float = 0.0
    shift: float = 0.0
    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0

    def __call__(self, image: Image, mask: Mask, rng: np.random.Generator) -> tuple[Image, Mask]:
        # Colour first, so that the corners which the warp uncovers stay black.
        if rng.random() < self.probability:
            image = self._recolour(image, rng)
        motion = self._motion(len(mask), rng)
        return (
            cv2.warpAffine(image, motion, mask.shape, flags=cv2.INTER_LINEAR).reshape(image.shape),
            cv2.warpAffine(mask, motion, mask.shape, flags=cv2.INTER_NEAREST),
        )

    def _motion(self, side: int, rng: np.random.Generator) -> Float[np.ndarray, "2 3"]:
        """Flips, turns, scale and shift as one affine map, so that pixels are resampled once."""
        flips = (self.flip_horizontal, self.flip_vertical)
        linear = np.diag([-1.0 if allowed and rng.random() < 0.5 else 1.0 for allowed in flips])
        if self.quarter_turns:
            linear = np.linalg.matrix_power([[0, -1], [1, 0]], int(rng.integers(4))) @ linear
        shift = np.zeros(2)
        if rng.random() < self.probability:
            angle = np.radians(rng.uniform(-self.rotation, self.rotation))
            zoom = (1 + self.scale) ** rng.uniform(-1, 1)
            turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
            linear = zoom * turn @ linear
            shift = rng.uniform(-self.shift, self.shift, 2) * side
        centre = np.full(2, (side - 1) / 2)
        return np.column_stack([linear, centre + shift - linear @ centre])

    def _recolour(self, image: Image, rng: np.random.Generator) -> Image:
        """Hue, saturation, contrast and brightness as one affine map of the channels."""
        limits = np.array([self.brightness, self.contrast, self.saturation])
        brightness, contrast, saturation = rng.uniform(1 - limits, 1 + limits)
        angle = 2 * np.pi * rng.uniform(-self.hue, self.hue)
        colour, grey = np.eye(1), (means := cv2.mean(image))[0]
        if image.shape[-1] == 3:
            hue_turn, _ = cv2.Rodrigues(np.full(3, angle / np.sqrt(3)))  # about the grey axis
            colour = (saturation * np.eye(3) + (1 - saturation) * _LUMA) @ hue_turn
            grey = _LUMA @ means[:3]
        matrix = np.column_stack([contrast * colour, np.full(len(colour), (1 - contrast) * grey)])
        return cv2.transform(image, brightness * matrix).reshape(image.shape)  # it saturates
