import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hst_jax.ops.dropout import dropout
from hst_jax.ops.grids import max_plus_mean
from hst_jax.ops.platforms import tuned_for
from hst_jax.ops.sampling import sample, sample_by_gather, sample_by_matmul
from hst_jax.ops.softpool import softpool
from hst_jax.ops.windows import Windows
from tests.models import reference
from tests.models.checking import assert_matches, mesh_on, noise

FORMS = pytest.mark.parametrize("form", [sample_by_gather, sample_by_matmul])


@settings(max_examples=12)
@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 8), st.booleans())
def test_joining_windows_undoes_splitting(height, width, side, shifted):
    windows, x = Windows(height, width, side, shifted), noise(1, height, width, 2)
    np.testing.assert_array_equal(jax.jit(lambda x: windows.join(windows.split(x)))(x), x)


def test_softpool_survives_large_activations():
    np.testing.assert_allclose(softpool(jnp.array([[1e4, 0.0], [-1e4, -1e4]]), (1,)), [1e4, -1e4])


def test_max_plus_mean():
    assert_matches(max_plus_mean, lambda x: x.max((1, 2)) + x.mean((1, 2)), noise(2, 5, 4, 3))


@FORMS
def test_sampling_matches_a_loop(form):
    assert_matches(
        form,
        lambda maps, points: [
            [reference.bilinear(features, at) for at in own]
            for features, own in zip(maps, points, strict=True)
        ],
        noise(2, 4, 6, 3),
        noise(2, 30, 2, seed=1),
    )


@pytest.mark.full
@FORMS
@pytest.mark.parametrize("shape", [(5, 9), (1, 3)])
def test_sampling_matches_grid_sample(form, shape):
    import torch

    features = noise(2, *shape, 3)
    # Pixel centres, borders, just outside and far outside, then random points.
    marks = [-7, -1.5, -1.25, -1, -0.5, 0, 0.3, 1, 1.125, 1.5, 7]
    grid = np.array([[(y, x) for y in marks for x in marks]] * 2, np.float32)
    points = np.concatenate([grid, noise(2, 50, 2)], 1)
    probe = noise(2, points.shape[1], 3, seed=3)

    maps, at = torch.tensor(features, requires_grad=True), torch.tensor(points, requires_grad=True)
    expected = torch.nn.functional.grid_sample(
        maps.permute(0, 3, 1, 2), at.flip(-1)[:, None], align_corners=True, padding_mode="zeros"
    )[:, :, 0].transpose(1, 2)
    expected.backward(torch.tensor(probe))

    values, pull_back = jax.vjp(form, features, points)
    for ours, theirs in zip(
        (values, *pull_back(probe)), (expected.detach(), maps.grad, at.grad), strict=True
    ):
        np.testing.assert_allclose(ours, theirs.numpy(), atol=2e-5)


@pytest.mark.parametrize(("platform", "gathers"), [("tpu", False), ("gpu", True), ("cpu", True)])
def test_only_tpus_sample_without_gathers(platform, gathers):
    with tuned_for(mesh_on(platform)):
        program = jax.jit(sample).lower(noise(1, 4, 4, 2), noise(1, 5, 2)).as_text()
    assert ("stablehlo.gather" in program) == gathers


def test_dropout_follows_the_example_and_keeps_the_mean():
    keys, ones = jax.random.split(jax.random.key(0), 4), jnp.ones((4, 4000))
    whole = np.asarray(dropout(ones, 0.25, keys, site=1))
    np.testing.assert_array_equal(dropout(ones[2:], 0.25, keys[2:], site=1), whole[2:])
    assert (whole == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert whole.mean() == pytest.approx(1, abs=0.02)
    assert (whole[0] != whole[1]).any()
    assert (whole != dropout(ones, 0.25, keys, site=2)).any()
