"""Augmentation for upright, grey images. The defaults suit endoscopy and skin."""

from hst_jax.config.presets import Changes

_UPRIGHT_GREY = {
    "augment.flip_vertical": False,
    "augment.quarter_turns": False,
    "augment.saturation": 0.0,
    "augment.hue": 0.0,
    "augment.brightness": 0.1,
    "augment.contrast": 0.1,
    "augment.scale": 0.15,
    "augment.shift": 0.05,
}
CHEST_CT: Changes = _UPRIGHT_GREY | {"augment.rotation": 15.0}
# Mirroring would put the heart on the wrong side, and the heart shapes the left lung's outline.
CHEST_XRAY: Changes = _UPRIGHT_GREY | {"augment.rotation": 10.0, "augment.flip_horizontal": False}
