"""The `augment.*` keys, and their values for upright, grey images."""

import dataclasses

from hst_jax.config.presets import Changes


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Each amount is the limit of a uniform draw. The defaults suit endoscopy and skin."""

    flip_horizontal: bool = True
    flip_vertical: bool = True
    quarter_turns: bool = True
    probability: float = 0.7  # of the warp, and apart from it of the change of colour
    rotation: float = 30.0  # degrees
    scale: float = 0.25
    shift: float = 0.1  # share of the side
    brightness: float = 0.2
    contrast: float = 0.2
    saturation: float = 0.2
    hue: float = 0.02  # share of the colour circle
    gamma: float = 0.0  # the exponent's logarithm
    blur: float = 0.0  # a Gaussian's deviation, in pixels
    noise: float = 0.0  # its deviation, as a share of the range
    elastic: float = 0.0  # the displacement, as a share of the side

    @property
    def flips(self) -> tuple[tuple[int, ...], ...]:
        """Each set of an image's axes that training reverses at once."""
        vertical, horizontal = self.flip_vertical, self.flip_horizontal
        if self.quarter_turns:  # which make either flip from the other, and two are both flips
            vertical = horizontal = vertical or horizontal
        both = self.quarter_turns or (vertical and horizontal)
        seen = {(0,): vertical, (1,): horizontal, (0, 1): both}
        return tuple(axes for axes, is_seen in seen.items() if is_seen)


UPRIGHT: Changes = {"augment.rotation": 15.0, "augment.scale": 0.15, "augment.shift": 0.05}
_UPRIGHT_GREY = UPRIGHT | {
    "augment.flip_vertical": False,
    "augment.quarter_turns": False,
    "augment.saturation": 0.0,
    "augment.hue": 0.0,
    "augment.brightness": 0.1,
    "augment.contrast": 0.1,
}
CHEST_CT: Changes = _UPRIGHT_GREY
# Mirroring would put the heart on the wrong side, and the heart shapes the left lung's outline.
CHEST_XRAY: Changes = _UPRIGHT_GREY | {"augment.rotation": 10.0, "augment.flip_horizontal": False}
