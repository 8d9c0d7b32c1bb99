"""What all models have in common."""

from collections.abc import Iterator
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


class Logits(NamedTuple):
    """Float32, at the image's size. One channel for one foreground class, else one a class."""

    main: Float[Array, "b h w k"]
    auxiliary: tuple[Float[Array, "b h w k"], ...] = ()


class SwinSlot(NamedTuple):
    """A submodule that can start from a part of a pretrained Swin."""

    path: tuple[str, ...]
    part: str  # "embedding", "merging" or "blocks"
    stage: int = 0  # for a merging, the stage that it leads into
    depth: int = 0
    branches: int = 1
    in_encoder: bool = True


class SegmentationModel(nn.Module):
    """Called as `model.apply(variables, images, keys)` on NHWC images in [0, 1].

    `keys`, a random key for each example, is given in training only. The submodules whose
    shape depends on the class count have names that start with "head".
    """

    outputs: int = 1
    remat: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.nowrap
    def normalise(self, images: Float[Array, "b h w 3"]) -> Float[Array, "b h w 3"]:
        return ((images - _IMAGENET_MEAN) / _IMAGENET_STD).astype(self.dtype)

    @nn.nowrap
    def swin_slots(self) -> Iterator[SwinSlot]:
        return iter(())

    @nn.nowrap
    def activations_per_pixel(self, size: int) -> float:
        """Roughly how many numbers a train step holds for each pixel, without rematerialisation."""
        raise NotImplementedError

    @nn.nowrap
    def problems(self) -> Iterator[str]:
        """What is wrong with the fields, in sentences that name config keys."""
        return iter(())
