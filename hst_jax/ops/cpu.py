"""The forms of `products` that are quick on a CPU, most with gradients written by hand.

XLA's fast CPU kernels take no transposed left operand, which is what a weight's gradient has. Left
alone, XLA copies the wrong operand and still takes the slow kernel.
"""

import functools

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.lax import PrecisionLike
from jax.typing import DTypeLike
from jaxtyping import Array, Float

Inputs = Float[Array, "*b k"]
Outputs = Float[Array, "*b n"]
Matrix = Float[Array, "k n"]
Bias = Float[Array, " n"] | None
Left = Float[Array, "*b m k"]
Right = Float[Array, "*b k n"]
Product = Float[Array, "*b m n"]
Map = Float[Array, "b h w c"]
Output = Float[Array, "b h w f"]
Kernel = Float[Array, "3 3 c f"]

LAYOUT = ("NHWC", "HWIO", "NHWC")
_NARROW = 16  # with no more channels in and out, XLA takes a kernel that is 3 times slower
# Keeps XLA from folding a change of layout into the operation after it.
_stored = jax.lax.optimization_barrier


def _product(
    left: Float[Array, "..."],
    right: Float[Array, "..."],
    dtype: DTypeLike,
    precision: PrecisionLike = None,
) -> Float[Array, "..."]:
    """XLA's bfloat16 kernel gives only float32, and takes neither operand transposed.

    For any other form XLA converts the operands to float32, and runs at half the rate.
    """
    if left.dtype != jnp.bfloat16:
        return jnp.matmul(left, right, precision=precision, preferred_element_type=dtype)
    sums = jnp.matmul(_stored(left), _stored(right), preferred_element_type=jnp.float32)
    return _stored(sums).astype(dtype)


def _transposed(x: Float[Array, "*b m n"]) -> Float[Array, "*b n m"]:
    """Behind a barrier alone it would keep its old layout, which the bfloat16 kernel refuses."""
    if x.dtype != jnp.bfloat16:
        return x.mT
    return with_layout_constraint(x.mT, Layout(tuple(range(x.ndim))))


@jax.custom_vjp
def project(x: Inputs, kernel: Matrix, bias: Bias) -> Outputs:
    """A linear layer in the input's dtype. The weights' gradients are not rounded to it."""
    sums = _product(x, kernel.astype(x.dtype), jnp.promote_types(kernel.dtype, jnp.float32))
    return (sums if bias is None else sums + bias).astype(x.dtype)


def _project_backward(
    inputs: tuple[Inputs, Matrix, Bias], gradient: Outputs
) -> tuple[Inputs, Matrix, Bias]:
    x, kernel, bias = inputs
    rows = _stored(gradient.reshape(-1, kernel.shape[1]))
    return (
        _product(rows, _transposed(kernel.astype(x.dtype)), x.dtype).reshape(x.shape),
        _transposed_product(x.reshape(-1, kernel.shape[0]), rows, kernel.dtype),
        None if bias is None else rows.sum(0, bias.dtype),
    )


project.defvjp(lambda *inputs: (project(*inputs), inputs), _project_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def matmul(left: Left, right: Right, dtype: DTypeLike, precision: PrecisionLike = None) -> Product:
    """The operands have one dtype and the same batch axes. `dtype` is the product's."""
    return _product(left, right, dtype, precision)


def _matmul_backward(
    _: DTypeLike, precision: PrecisionLike, inputs: tuple[Left, Right], gradient: Product
) -> tuple[Left, Right]:
    left, right = inputs
    gradient = gradient.astype(left.dtype)
    of_left = _product(gradient, _transposed(right), left.dtype, precision)
    return of_left, _transposed_product(left, gradient, left.dtype, precision)


matmul.defvjp(lambda *inputs: (matmul(*inputs), inputs[:2]), _matmul_backward)


def _transposed_product(
    left: Left, product: Product, dtype: DTypeLike, precision: PrecisionLike = None
) -> Right:
    """leftᵀ @ product, transposing as few numbers as it can."""
    (m, k), n = left.shape[-2:], product.shape[-1]
    # A weight's gradient is twice as wide as bfloat16, and the optimiser reads it three times.
    cost = 1 if dtype == left.dtype else 6
    if m * n + cost * k * n < m * k:
        return _transposed_product(product, left, dtype, precision).mT
    return _stored(_product(_stored(_transposed(left)), product, dtype, precision))


def plain_conv3x3(x: Map, kernel: Kernel, dilation: int) -> Output:
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", rhs_dilation=(dilation, dilation), dimension_numbers=LAYOUT
    )


def _by_runs(x: Map, kernel: Kernel, dilation: int) -> Output:
    """Computes a run of neighbouring pixels as the channels of one, with a wider kernel."""
    fewer, more = sorted(kernel.shape[2:])
    run = next((n for n in (8, 4, 2) if n * fewer <= 2 * _NARROW and x.shape[2] % n == 0), 1)
    if run == 1 or more > _NARROW:
        return plain_conv3x3(x, kernel, dilation)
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
        dimension_numbers=LAYOUT,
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
    return jax.linear_transpose(lambda k: plain_conv3x3(x, k, dilation), kernel)(gradient)[0]


def _correlate_by_matmul(x: Map, gradient: Output, dilation: int) -> Kernel:
    """x moved to the kernel's three rows, times the gradient moved to each of its columns.

    XLA's own has the batch as its inner loop, and is up to 4 times slower with a small one.
    """
    _, height, width, channels = x.shape
    starts, padding = (0, dilation, 2 * dilation), ((0, 0), (0, 0), (dilation,) * 2, (0, 0))
    x, gradient = jnp.pad(_stored(jnp.moveaxis(x, -1, 0)), padding), jnp.pad(gradient, padding)
    rows = _stored(jnp.stack([x[:, :, i : i + height] for i in starts]).reshape(3 * channels, -1))
    columns = (gradient[:, :, j : j + width].reshape(rows.shape[1], -1) for j in starts[::-1])
    return jnp.stack([_stored(rows @ _stored(c)).reshape(3, channels, -1) for c in columns], 1)


def _conv_forward(x: Map, kernel: Kernel, dilation: int) -> tuple[Output, tuple[Map, Kernel]]:
    return _by_runs(x, kernel, dilation), (x, kernel)


def _conv_backward(
    dilation: int, inputs: tuple[Map, Kernel], gradient: Output
) -> tuple[Map, Kernel]:
    x, kernel = inputs
    of_input = _by_runs(gradient, _adjoint(kernel), dilation)
    return of_input, _kernel_gradient(x, gradient, kernel, dilation)


conv3x3 = jax.custom_vjp(_by_runs, nondiff_argnums=(2,))
conv3x3.defvjp(_conv_forward, _conv_backward)


def depthwise_conv(
    x: Float[Array, "b h w c"], kernel: Float[Array, "k k c"], stride: int
) -> Float[Array, "b rows columns c"]:
    """By gathering patches: XLA's own has a very slow gradient."""
    _, height, width, _ = x.shape
    side = kernel.shape[0]
    x = jnp.pad(x, ((0, 0), (side // 2,) * 2, (side // 2,) * 2, (0, 0)))
    rows, columns = (np.arange(0, n, stride)[:, None] + np.arange(side) for n in (height, width))
    return (x[:, rows[:, None, :, None], columns[:, None]] * kernel).sum((3, 4))
