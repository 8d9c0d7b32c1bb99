"""Matrix products whose gradients are quick on a CPU, and the usual ones elsewhere.

XLA's fast CPU kernels take no transposed left operand, which is what a weight's gradient has. Left
alone, XLA copies the wrong operand and still takes the slow kernel.
"""

import functools

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import DTypeLike
from jaxtyping import Array, Float

Inputs = Float[Array, "*b k"]
Outputs = Float[Array, "*b n"]
Kernel = Float[Array, "k n"]
Bias = Float[Array, " n"] | None
Left = Float[Array, "*b m k"]
Right = Float[Array, "*b k n"]
Product = Float[Array, "*b m n"]


@jax.custom_vjp
def project(x: Inputs, kernel: Kernel, bias: Bias) -> Outputs:
    """A linear layer."""
    return x @ kernel if bias is None else x @ kernel + bias


def _project_backward(
    inputs: tuple[Inputs, Kernel, Bias], gradient: Outputs
) -> tuple[Inputs, Kernel, Bias]:
    x, kernel, bias = inputs
    rows = _stored_on_cpu(gradient.reshape(-1, kernel.shape[1]))
    return (
        (rows @ kernel.T).reshape(x.shape),
        _transposed_product(x.reshape(-1, kernel.shape[0]), rows),
        None if bias is None else rows.sum(0),
    )


project.defvjp(lambda *inputs: (project(*inputs), inputs), _project_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def matmul(left: Left, right: Right, dtype: DTypeLike, precision: PrecisionLike = None) -> Product:
    """The operands have one dtype and the same batch axes. `dtype` is the product's."""
    return jnp.matmul(left, right, precision=precision, preferred_element_type=dtype)


def _matmul_backward(
    _: DTypeLike, precision: PrecisionLike, inputs: tuple[Left, Right], gradient: Product
) -> tuple[Left, Right]:
    left, right = inputs
    gradient = gradient.astype(left.dtype)
    of_left = jnp.matmul(gradient, right.mT, precision=precision)
    return of_left, _transposed_product(left, gradient, precision)


matmul.defvjp(lambda *inputs: (matmul(*inputs), inputs[:2]), _matmul_backward)


def _transposed_product(left: Left, product: Product, precision: PrecisionLike = None) -> Right:
    """leftᵀ @ product, transposing as few numbers as it can."""
    (m, k), n = left.shape[-2:], product.shape[-1]
    if m * n + k * n < m * k:
        return _transposed_product(product, left, precision).mT
    return _stored_on_cpu(jnp.matmul(_stored_on_cpu(left.mT), product, precision=precision))


def _stored_on_cpu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Keeps XLA from folding a change of layout into the operation after it."""
    return jax.lax.platform_dependent(x, cpu=jax.lax.optimization_barrier, default=lambda x: x)
