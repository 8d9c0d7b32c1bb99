"""Changes of a feature map's height and width."""

import einops
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped


def pad_to_multiple(
    x: Shaped[Array, "b h w c"], rows: int, columns: int
) -> Shaped[Array, "b H W c"]:
    """Add zeros below and to the right."""
    _, height, width, _ = x.shape
    return jnp.pad(x, ((0, 0), (0, -height % rows), (0, -width % columns), (0, 0)))


def fold_patches(
    x: Float[Array, "b h w c"], side: int
) -> Float[Array, "b rows columns c*{side}**2"]:
    """Move each patch into the channels, column by column as Swin's patch merging does."""
    x = pad_to_multiple(x, side, side)
    return einops.rearrange(x, "b (h y) (w x) c -> b h w (x y c)", y=side, x=side)


def unfold_patches(x: Float[Array, "b h w C"], side: int) -> Float[Array, "b h*{side} w*{side} c"]:
    """Spread the channels over a patch, row by row."""
    return einops.rearrange(x, "b h w (y x c) -> b (h y) (w x) c", y=side, x=side)


def upsample(x: Float[Array, "b h w c"], factor: int) -> Float[Array, "b h*{factor} w*{factor} c"]:
    """Bilinear, with half-pixel centres."""
    batch, height, width, channels = x.shape
    shape = (batch, height * factor, width * factor, channels)
    return jax.image.resize(x, shape, "bilinear", antialias=False)


def max_pool(x: Float[Array, "b h w c"]) -> Float[Array, "b h//2 w//2 c"]:
    """Over 2x2 patches. On a CPU, the gradient of XLA's own costs as much as two convolutions."""
    for pairs in ("b (h two) w c -> two b h w c", "b h (w two) c -> two b h w c"):
        first, second = jnp.unstack(einops.rearrange(x, pairs, two=2))
        x = jnp.where(first >= second, first, second)
    return x


def max_plus_mean(x: Float[Array, "b h w c"]) -> Float[Array, "b c"]:
    """Global max pooling plus global average pooling."""
    pixels = einops.rearrange(x, "b h w c -> b (h w) c")
    # By index: the gradient of `max` compares values, and is 0/0 when XLA recomputes them with
    # other rounding.
    largest = jnp.arange(pixels.shape[1])[:, None] == pixels.argmax(1)[:, None]
    return jnp.where(largest, pixels, 0).sum(1) + pixels.mean(1)
