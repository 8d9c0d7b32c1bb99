"""A 3x3 convolution: XLA's own on accelerators, and rearranged for speed on a CPU."""

import functools

import einops
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Map = Float[Array, "b h w c"]
Output = Float[Array, "b h w f"]
Kernel = Float[Array, "3 3 c f"]

_LAYOUT = ("NHWC", "HWIO", "NHWC")
_NARROW = 16  # with no more channels in and out, XLA takes a CPU kernel that is 3 times slower


def conv3x3(x: Map, kernel: Kernel, dilation: int = 1) -> Output:
    """Zero-padded to the input's size."""
    return jax.lax.platform_dependent(
        x,
        kernel,
        cpu=lambda x, kernel: _on_cpu(x, kernel, dilation),
        default=functools.partial(_plain, dilation=dilation),
    )


def _plain(x: Map, kernel: Kernel, dilation: int) -> Output:
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", rhs_dilation=(dilation, dilation), dimension_numbers=_LAYOUT
    )


def _by_runs(x: Map, kernel: Kernel, dilation: int) -> Output:
    """Computes a run of neighbouring pixels as the channels of one, with a wider kernel."""
    fewer, more = sorted(kernel.shape[2:])
    run = next((n for n in (8, 4, 2) if n * fewer <= 2 * _NARROW and x.shape[2] % n == 0), 1)
    if run == 1 or more > _NARROW:
        return _plain(x, kernel, dilation)
    zero, kept = jnp.zeros((), kernel.dtype), (0, 0, 0)
    shifted = [
        jax.lax.pad(kernel, zero, [kept, (i, run - 1 - i, dilation - 1), kept, kept])
        for i in range(run)
    ]
    runs = jax.lax.conv_general_dilated(
        x,
        jnp.concatenate(shifted, -1),
        (1, run),
        [(dilation, dilation)] * 2,
        rhs_dilation=(dilation, 1),
        dimension_numbers=_LAYOUT,
    )
    return einops.rearrange(runs, "b h w (run f) -> b h (w run) f", run=run)


def _adjoint(kernel: Kernel) -> Float[Array, "3 3 f c"]:
    return kernel[::-1, ::-1].mT


def _kernel_gradient(x: Map, gradient: Output, kernel: Kernel, dilation: int) -> Kernel:
    if min(kernel.shape[2:]) > _NARROW:
        return _correlate_by_matmul(x, gradient, dilation)
    # XLA's cost grows with the first map's channels, so the narrower map goes first.
    if x.shape[-1] > gradient.shape[-1]:
        return _adjoint(_kernel_gradient(gradient, x, _adjoint(kernel), dilation))
    return jax.linear_transpose(lambda k: _plain(x, k, dilation), kernel)(gradient)[0]


def _correlate_by_matmul(x: Map, gradient: Output, dilation: int) -> Kernel:
    """x moved to the kernel's three rows, times the gradient moved to each of its columns.

    XLA's own has the batch as its inner loop, and is up to 4 times slower with a small one.
    """
    stored = jax.lax.optimization_barrier
    _, height, width, channels = x.shape
    starts, padding = (0, dilation, 2 * dilation), ((0, 0), (0, 0), (dilation,) * 2, (0, 0))
    x, gradient = jnp.pad(stored(jnp.moveaxis(x, -1, 0)), padding), jnp.pad(gradient, padding)
    rows = stored(jnp.stack([x[:, :, i : i + height] for i in starts]).reshape(3 * channels, -1))
    columns = (gradient[:, :, j : j + width].reshape(rows.shape[1], -1) for j in starts[::-1])
    return jnp.stack([stored(rows @ stored(c)).reshape(3, channels, -1) for c in columns], 1)


def _forward(x: Map, kernel: Kernel, dilation: int) -> tuple[Output, tuple[Map, Kernel]]:
    return _by_runs(x, kernel, dilation), (x, kernel)


def _backward(dilation: int, inputs: tuple[Map, Kernel], gradient: Output) -> tuple[Map, Kernel]:
    x, kernel = inputs
    of_input = _by_runs(gradient, _adjoint(kernel), dilation)
    return of_input, _kernel_gradient(x, gradient, kernel, dilation)


_on_cpu = jax.custom_vjp(_by_runs, nondiff_argnums=(2,))
_on_cpu.defvjp(_forward, _backward)
