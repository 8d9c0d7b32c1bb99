import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, special

from hst_jax.config.plan import STANDARD, Plan
from hst_jax.inference import prediction, views
from hst_jax.inference.views import Case, Member, predict_cases
from hst_jax.inference.windows import Slices, logit_bands

SIDES = st.integers(1, 70)


def plan_of(context=0):
    return Plan((STANDARD,), (16, 24), crops=True, context=context)


def random_levels(*shape):
    return np.random.default_rng(0).integers(65536, size=(*shape, 1), dtype=np.uint16)


def stitched(network, plan, levels):
    bands = logit_bands(network, plan, [Slices(levels, range(len(levels)))])
    return np.concatenate([band for _, band in bands]).reshape(*levels.shape[:3], -1)


@given(st.integers(1, 4), SIDES, SIDES)
def test_windows_of_a_pointwise_model_give_back_each_pixel_and_its_neighbours(depth, height, width):
    levels = random_levels(depth, height, width)
    padded = np.pad(levels / 65535, [(1, 1), (0, 0), (0, 0), (0, 0)], "edge")
    expected = np.concatenate([padded[:-2], padded[1:-1], padded[2:]], -1)
    np.testing.assert_allclose(stitched(iter, plan_of(context=1), levels), expected, atol=1e-5)


def test_windows_are_weighted_by_a_gaussian_of_an_eighth_of_their_side():
    def numbering(windows):
        return (np.full((16, 24, 1), n, np.float32) for n, _ in enumerate(windows))

    y, x = np.meshgrid(np.arange(16) - 7.5, np.arange(24) - 11.5, indexing="ij")
    bell, total = np.exp(-((y / 2) ** 2 + (x / 3) ** 2) / 2), np.zeros((2, 24, 36))
    for number, (top, left) in enumerate(itertools.product((0, 8), (0, 12))):
        total[:, top : top + 16, left : left + 24] += number * bell, bell
    found = stitched(numbering, plan_of(), random_levels(1, 24, 36))[0, ..., 0]
    np.testing.assert_allclose(found, total[0] / total[1], atol=1e-5)


def test_a_band_comes_before_the_windows_below_it_are_cut():
    cut = []

    def network(windows):
        return (cut.append(None) or window for window in windows)

    next(logit_bands(network, plan_of(), [Slices(random_levels(9, 900, 24), range(9))]))
    assert len(cut) == 1


@pytest.mark.parametrize("held", [2**26, 0])
@given(axis=st.integers(0, 2), height=SIDES, width=SIDES, band=st.integers(1, 4000))
def test_a_volume_is_read_out_on_its_own_grid_in_bands_of_any_size(held, axis, height, width, band):
    plan, levels = plan_of(context=1), random_levels(3, 30, 20)
    shape = tuple(np.insert([height, width], axis, 3).tolist())
    case = Case({plan: Slices(levels, range(3))}, shape, axis)
    logits = stitched(iter, plan, levels)
    zoom = (1, height / 30, width / 20, 1)
    upsampled = ndimage.zoom(logits, zoom, order=1, mode="nearest", grid_mode=True)
    expected = np.moveaxis(special.softmax(upsampled, -1), (3, 0), (0, axis + 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(views, "_HELD_LOGITS", held)
        patch.setattr(prediction, "_VALUES_AT_ONCE", band)
        for found in predict_cases([Member(iter, plan, 1)], 3, [case, case]):
            np.testing.assert_allclose(found.probabilities, expected, atol=1e-4)
            np.testing.assert_array_equal(found.labels, found.probabilities.argmax(0))
