"""Matrix products and convolutions."""

import einops
import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from hst_jax.ops import cpu
from hst_jax.ops.grids import pad_to_multiple
from hst_jax.ops.platforms import tuned_platform


def project(
    x: Float[Array, "*b k"], kernel: Float[Array, "k n"], bias: Float[Array, " n"] | None
) -> Float[Array, "*b n"]:
    """A linear layer, in the input's dtype."""
    if tuned_platform() == "cpu":
        return cpu.project(x, kernel, bias)
    product = x @ kernel.astype(x.dtype)
    return product if bias is None else product + bias.astype(x.dtype)


def matmul(
    left: Float[Array, "*b m k"],
    right: Float[Array, "*b k n"],
    dtype: DTypeLike,
    precision: PrecisionLike = None,
) -> Float[Array, "*b m n"]:
    """The operands have one dtype and the same batch axes. `dtype` is the product's."""
    if tuned_platform() == "cpu":
        return cpu.matmul(left, right, dtype, precision)
    return jnp.matmul(left, right, precision=precision, preferred_element_type=dtype)


def conv3x3(
    x: Float[Array, "b h w c"], kernel: Float[Array, "3 3 c f"], dilation: int = 1
) -> Float[Array, "b h w f"]:
    """Zero-padded to the input's size."""
    if tuned_platform() == "cpu":
        return cpu.conv3x3(x, kernel, dilation)
    if dilation == 1:
        return cpu.plain_conv3x3(x, kernel, 1)
    # Pixels that lie `dilation` apart form a map of their own. XLA gives a dilated kernel's
    # gradient to the wrong cuDNN routine, which took four fifths of HST-MRF's step on an H100.
    _, height, width, _ = x.shape
    apart = {"y": dilation, "x": dilation}
    maps = pad_to_multiple(x, dilation, dilation)
    maps = einops.rearrange(maps, "b (h y) (w x) c -> (b y x) h w c", **apart)
    maps = cpu.plain_conv3x3(maps, kernel, 1)
    return einops.rearrange(maps, "(b y x) h w f -> b (h y) (w x) f", **apart)[:, :height, :width]


def depthwise_conv(
    x: Float[Array, "b h w c"], kernel: Float[Array, "k k c"], stride: int
) -> Float[Array, "b rows columns c"]:
    """Zero-padded by half the kernel."""
    if tuned_platform() == "cpu":
        return cpu.depthwise_conv(x, kernel, stride)
    reach = kernel.shape[0] // 2
    return jax.lax.conv_general_dilated(
        x,
        kernel[:, :, None],
        (stride, stride),
        [(reach, reach)] * 2,
        dimension_numbers=cpu.LAYOUT,
        feature_group_count=x.shape[-1],
    )
