"""The products and the convolution that have gradients of their own, against JAX's."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hst_jax.ops import cpu, products
from hst_jax.ops.cpu import conv3x3, matmul, project
from hst_jax.ops.platforms import tuned_for
from tests.models.checking import mesh_on, noise

SIDES = st.integers(1, 9)


def assert_same_with_gradients(ours, theirs, *inputs):
    def results(function):
        values, backward = jax.vjp(function, *inputs)
        return values, backward(noise(*values.shape, seed=9))

    found, expected = jax.jit(lambda: (results(ours), results(theirs)))()
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, atol=2e-4, strict=True)


def xla_conv(x, kernel, dilation):
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, (dilation,) * 2, layout)


@settings(max_examples=10)
@given(SIDES, SIDES, SIDES, st.booleans())
@example(9, 9, 1, True)  # transposes the gradient, not the input
def test_project(rows, inputs, outputs, biased):
    assert_same_with_gradients(
        project,
        lambda x, kernel, bias: jnp.dot(x, kernel) + (0 if bias is None else bias),
        noise(2, rows, inputs),
        noise(inputs, outputs, seed=1),
        noise(outputs) if biased else None,
    )


@settings(max_examples=10)
@given(SIDES, SIDES, SIDES)
@example(9, 9, 1)
def test_matmul(m, k, n):
    ours = functools.partial(matmul, dtype=jnp.float32)
    assert_same_with_gradients(ours, jnp.matmul, noise(2, 3, m, k), noise(2, 3, k, n, seed=1))


@settings(max_examples=12)
@given(SIDES, st.integers(1, 16), *[st.sampled_from([1, 3, 8, 16, 17])] * 2, st.integers(1, 3))
@example(5, 16, 3, 8, 2)  # runs of 8
@example(5, 12, 16, 8, 1)  # runs of 4, and the gradient as the narrower map
@example(2, 2, 16, 16, 3)  # a run of 2, with taps beyond the map
@example(4, 7, 17, 18, 2)  # the kernel's gradient by matmul
def test_conv3x3(height, width, inputs, outputs, dilation):
    assert_same_with_gradients(
        functools.partial(conv3x3, dilation=dilation),
        functools.partial(xla_conv, dilation=dilation),
        noise(2, height, width, inputs),
        noise(3, 3, inputs, outputs, seed=1),
    )


@settings(max_examples=8)
@given(SIDES, SIDES, st.integers(2, 3))
def test_the_plain_dilated_convolution_is_xlas_without_a_dilated_kernel(height, width, dilation):
    ours, inputs = (
        functools.partial(products.conv3x3, dilation=dilation),
        noise(2, height, width, 3),
    )
    kernel = noise(3, 3, 3, 4, seed=1)
    assert_same_with_gradients(ours, functools.partial(xla_conv, dilation=dilation), inputs, kernel)
    program = str(jax.make_jaxpr(ours)(inputs, kernel))
    assert program.count("rhs_dilation=(1, 1)") == program.count("rhs_dilation") == 1


@pytest.mark.parametrize(("side", "stride"), [(9, 8), (5, 2), (3, 1)])
def test_depthwise_conv(side, stride):
    assert_same_with_gradients(
        functools.partial(cpu.depthwise_conv, stride=stride),
        functools.partial(products.depthwise_conv, stride=stride),
        noise(2, 11, 16, 3),
        noise(side, side, 3),
    )


@pytest.mark.parametrize(
    ("op", "plain", "shapes"),
    [
        (lambda x, k: products.project(x, k, None), jnp.matmul, [(2, 8, 4), (4, 5)]),
        (lambda x, y: products.matmul(x, y, "float32"), jnp.matmul, [(2, 8, 4), (2, 4, 5)]),
        (products.conv3x3, lambda x, k: xla_conv(x, k, 1), [(2, 8, 8, 4), (3, 3, 4, 4)]),
    ],
    ids=["project", "matmul", "conv3x3"],
)
@pytest.mark.parametrize("platform", [None, "cpu", "gpu", "tpu"])
def test_only_code_tuned_for_a_cpu_differs_from_jaxs_own(op, plain, shapes, platform):
    def gradient_program(function):
        gradient = jax.grad(lambda *inputs: (function(*inputs) ** 2).sum(), (0, 1))
        return str(jax.make_jaxpr(gradient)(*(noise(*shape) for shape in shapes)))

    with tuned_for(mesh_on(platform)) if platform else contextlib.nullcontext():
        ours = gradient_program(op)
    assert (ours == gradient_program(plain)) == (platform != "cpu")


@settings(max_examples=8)
@given(*[st.sampled_from([1, 2, 7, 33, 130])] * 3)
@example(130, 130, 33)
def test_bfloat16_products_are_the_exact_ones_rounded_once(m, k, n):
    def whole(*shape):
        """Small whole numbers, whose products and sums float32 holds exactly."""
        return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)

    def results(function, *inputs):
        values, backward = jax.vjp(function, *inputs)
        return values, *backward(whole(2, m, n).astype(values.dtype))

    x, kernel, bias, right = whole(2, m, k), whole(k, n), whole(n), whole(2, k, n)
    narrow_x, narrow_right = x.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    ours = jax.jit(
        lambda x, kernel, bias, right: (
            *results(project, x, kernel, bias),
            *results(functools.partial(matmul, dtype=jnp.float32), x, right),
        )
    )(narrow_x, kernel, bias, narrow_right)
    g = whole(2, m, n)
    of_project = x @ kernel + bias, g @ kernel.T, (x.mT @ g).sum(0), g.sum((0, 1))
    exact = *of_project, x @ right, g @ right.mT, x.mT @ g
    assert [each.dtype.itemsize for each in ours] == [2, 2, 4, 4, 4, 2, 2]
    for one, other in zip(ours, exact, strict=True):
        np.testing.assert_array_equal(one, other.astype(one.dtype))
