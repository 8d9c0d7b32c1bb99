"""A strided depthwise convolution."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def depthwise_conv(
    x: Float[Array, "b h w c"], kernel: Float[Array, "k k c"], stride: int
) -> Float[Array, "b h/stride w/stride c"]:
    """Zero-padded by half the kernel. XLA's own has a very slow gradient on the CPU."""
    return jax.lax.platform_dependent(
        x,
        kernel,
        cpu=functools.partial(depthwise_by_patches, stride=stride),
        default=functools.partial(depthwise_by_conv, stride=stride),
    )


def depthwise_by_conv(
    x: Float[Array, "b h w c"], kernel: Float[Array, "k k c"], stride: int
) -> Float[Array, "b h/stride w/stride c"]:
    reach = kernel.shape[0] // 2
    return jax.lax.conv_general_dilated(
        x,
        kernel[:, :, None],
        (stride, stride),
        [(reach, reach)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1],
    )


def depthwise_by_patches(
    x: Float[Array, "b h w c"], kernel: Float[Array, "k k c"], stride: int
) -> Float[Array, "b h/stride w/stride c"]:
    _, height, width, _ = x.shape
    side = kernel.shape[0]
    x = jnp.pad(x, ((0, 0), (side // 2,) * 2, (side // 2,) * 2, (0, 0)))
    rows, columns = (np.arange(0, n, stride)[:, None] + np.arange(side) for n in (height, width))
    return (x[:, rows[:, None, :, None], columns[:, None]] * kernel).sum((3, 4))
