import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, spatial, special

from hst_jax.errors import UserError
from hst_jax.inference import lesions, prediction
from hst_jax.inference.prediction import Prediction
from hst_jax.inference.upsampling import View
from hst_jax.runs.cleanup import Cleanup


def predicted(logits, *cleanups, shape=None):
    """From logits of (*shape, k); several clean-ups make an ensemble."""
    slices = list(np.float32(logits).reshape(-1, *logits.shape[-3:]))
    views = [View(slices.copy, slices[0].shape, each) for each in cleanups or [Cleanup()]]
    return Prediction(views, shape or logits.shape[:-1])


@given(st.integers(0, 999), st.sampled_from([(30, 41), (1, 9), (6, 13, 11), (1, 20, 20)]))
def test_measurements_are_those_of_brute_force(seed, shape):
    random = np.random.default_rng(seed)
    logits = 9 * ndimage.gaussian_filter(random.normal(size=(*shape, 3)), 1, axes=range(len(shape)))
    spacing, chances = random.uniform(0.3, 3, len(shape)), special.softmax(logits, -1)
    with pytest.MonkeyPatch.context() as patch:
        for module in (lesions, prediction):
            patch.setattr(module, "_PIXELS_AT_ONCE", 150)
        result = predicted(logits)
        found = result.lesions(spacing)

    expected = []
    for label in (1, 2):
        numbers, count = ndimage.label(logits.argmax(-1) == label, np.ones((3,) * len(shape)))
        for own in (numbers == number for number in range(1, count + 1)):
            points, halves = np.argwhere(own), np.eye(len(shape)) / 2
            faces = np.concatenate([points + half for half in (*halves, *-halves)]) * spacing
            sizes = len(points), len(points) * spacing.prod(), spatial.distance.pdist(faces).max()
            expected.append((label, *sizes, *points.mean(0), chances[own, label].mean()))
    expected.sort(key=lambda row: (row[0], -row[1], *row[4:]))
    np.testing.assert_allclose([(*x[:4], *x.centre, x.confidence) for x in found], expected, 1e-4)
    assert result.class_pixels.tolist() == [np.sum(logits.argmax(-1) == k) for k in (1, 2)]


def test_a_bar_is_as_long_as_its_pixels():
    logits = np.full((5, 12, 1), -5.0)
    logits[2, 1:11] = 5
    (bar,) = predicted(logits).lesions((2, 0.5))
    assert bar[:5] == (1, 10, 10, 5, (2, 5.5))
    assert predicted(logits).lesions()[0].diameter == 10
    with pytest.raises(UserError, match="2 axes"):
        predicted(logits).lesions((1, 1, 1))


def row(*chances):
    return special.logit(np.array(chances))[None, :, None]


ROW = row(0.9, 0.9, 0.9, 0.1, 0.6, 0.6, 0.1, 0.8, 0.4)


@pytest.mark.parametrize(
    ("cleanups", "expected"),
    [
        ([Cleanup()], "111011010"),
        ([Cleanup(0.7)], "111000010"),
        ([Cleanup(0.3, smallest=(2,))], "111011011"),
        ([Cleanup(smallest=(2,))], "111011000"),
        ([Cleanup(single=(1,))], "111000000"),
        ([Cleanup(single=(1,)), Cleanup()], "111011010"),
        ([Cleanup(0.7), Cleanup(0.7, (2,)), Cleanup(0.3, (3,))], "111000000"),
    ],
)
def test_a_cleanup_by_hand(cleanups, expected):
    result = predicted(ROW, *cleanups)
    assert "".join(map(str, result.labels[0])) == expected
    assert "".join(map(str, result.plain.labels[0])) == "111011010"
    chances = special.expit(ROW[..., 0])
    of_label = np.where(result.labels, chances, 1 - chances)
    np.testing.assert_allclose(result.certainty / 65535, of_label, atol=2e-5)


def test_sizes_are_in_working_pixels():
    for scale in (3, 7):
        result = predicted(ROW, Cleanup(smallest=(3,)), shape=(scale, 9 * scale))
        assert result.labels[:, :scale].all()
        assert not result.labels[:, 4 * scale :].any()


def test_a_class_must_pass_the_threshold_against_the_background_alone():
    logits = np.log([[[0.2, 0.41, 0.39], [0.35, 0.2, 0.45], [0.1, 0.45, 0.45]]])
    for threshold, expected in ((0.5, [1, 2, 1]), (0.6, [1, 0, 1]), (0.7, [0, 0, 1])):
        assert predicted(logits, Cleanup(threshold)).labels.tolist() == [expected]


def test_expected_dice_is_near_the_mean_over_all_truths():
    chances = np.array([0.9, 0.8, 0.7, 0.9, 0.6, 0.95, 0.3, 0.2, 0.4, 0.1])
    truths = np.array(list(itertools.product((0, 1), repeat=len(chances))))
    dice = 2 * truths[:, :6].sum(1) / (6 + truths.sum(1))
    mean = dice @ np.where(truths, chances, 1 - chances).prod(1)
    assert predicted(row(*chances)).expected_dice == pytest.approx(mean, abs=0.01)
