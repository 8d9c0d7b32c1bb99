"""All that decoders and the optimiser know of an encoder."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from hst_jax.errors import UserError
from hst_jax.models.pretrained import ParamPath, Pretrained

Maps = list[Float[Array, "b _ _ _"]]  # from the finest to the coarsest
LevelBlocks = Callable[[Array, int], Array]  # from a map and its level to a map of the same shape

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


class Checked(nn.Module):
    """A module that refuses its fields if its `problems` method names any."""

    def __post_init__(self) -> None:
        if problems := list(getattr(self, "problems", tuple)()):
            raise UserError("\n".join(problems))
        super().__post_init__()


class Encoder(Checked, kw_only=True):
    """From images in [0, 1], of any size and channel count, to a map for each stride.

    Each stride is twice the one before. A map covers the image from its top left corner, and may
    reach beyond it. The model sets `dtype` and `remat`.
    """

    remat: bool = False
    dtype: DTypeLike = jnp.float32

    @property
    def strides(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def widths(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def gains_from_bfloat16(self) -> bool:
        """On a CPU, where only wide products do and all else pays for the conversions."""
        return False

    def __call__(self, images: Float[Array, "b h w c"], train: bool = False) -> Maps:
        raise NotImplementedError

    @nn.nowrap
    def check(self, images: Float[Array, "b h w c"], maps: Maps) -> Maps:
        """A map at another stride than the stated one would misplace the logits without a word."""

        def fits(x: Array, stride: int, width: int) -> bool:
            spare = np.multiply(x.shape[1:3], stride) - images.shape[1:3]
            return x.shape[-1] == width and 0 <= spare.min() <= spare.max() < self.strides[-1]

        doubling = tuple(self.strides[0] * 2**level for level in range(len(maps)))
        if tuple(self.strides) != doubling or not all(map(fits, maps, self.strides, self.widths)):
            raise UserError(
                f"{type(self).__name__} states strides {self.strides} and widths {self.widths}, "
                f"but gives {[x.shape for x in maps]} for images of {images.shape}. Each stride "
                "must be twice the one before."
            )
        return maps

    @nn.nowrap
    def normalise(self, images: Float[Array, "b h w c"]) -> Float[Array, "b h w c"]:
        """By ImageNet's statistics: each colour's for RGB, and their means for other channels."""
        mean, std = _IMAGENET_MEAN, _IMAGENET_STD
        if images.shape[-1] != 3:
            mean, std = mean.mean(keepdims=True), std.mean(keepdims=True)
        return ((images - mean) / std).astype(self.dtype)

    @nn.nowrap
    def depth(self, path: ParamPath) -> int | None:
        """A parameter's level, from 0, if `load` fills it. This needs no file."""
        return None

    @nn.nowrap
    def load(self, params: PyTree, source: str) -> Pretrained:
        """Pretrained arrays for those of `params` that have a depth."""
        raise UserError(
            "model.pretrained is set, but this model has no layers for it. "
            "Use the preset hst_mrf_imagenet, mt_unet, swin_unet, swin or best."
        )
