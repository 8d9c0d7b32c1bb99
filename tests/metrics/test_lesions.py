"""Components and their matching, against cases worked by hand, a plain search and MONAI."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage, optimize

from hst_jax import UserError, metrics
from hst_jax.metrics.lesions import label_components

shapes = array_shapes(min_dims=2, max_dims=3, max_side=7)


def labelled(mask):
    return ndimage.label(mask, np.ones((3,) * mask.ndim))[0]


def parts(numbers):
    return [frozenset(np.flatnonzero(numbers == n)) for n in range(1, numbers.max() + 1)]


def row(text):
    return np.array([[int(digit) for digit in text.replace(".", "0")]])


@given(arrays(bool, shapes))
def test_components_are_those_of_scipy_with_corners(mask):
    box, numbers, sizes = label_components(mask)
    whole = np.zeros(mask.shape, int)
    whole[box] = numbers
    assert set(parts(whole)) == set(parts(labelled(mask)))
    assert sizes.tolist() == [0, *map(len, parts(whole))]


@pytest.mark.parametrize(
    ("prediction", "truth", "expected"),
    [
        ("11....1", "11.11..", (1, 1, 1)),
        ("11111", "11.11", (1, 1, 0)),  # one blot finds one lesion
        ("11.11", "11111", (1, 0, 1)),
        ("1.........", "1111111111", (0, 1, 1)),  # an IoU of 0.1 is not enough
        ("1........", "111111111", (1, 0, 0)),
        ("1.111111", "111111.1", (2, 0, 0)),  # taking the best pair first would find one
        ("11.22", "11.11", (1, 1, 1)),
        ("11.....", "11..1.1", (1, 0, 0)),  # lone true pixels
        ("111111", "1.1111", (1, 0, 0)),
        ("...", "...", (0, 0, 0)),
    ],
)
def test_counts_by_hand(prediction, truth, expected):
    assert metrics.lesion_counts(row(prediction), row(truth)) == expected


@given(shapes, st.integers(0, 999), st.sampled_from([0, 0.1, 0.5]))
def test_counts_are_those_of_a_search_over_all_pairs(shape, seed, iou):
    pair = np.random.default_rng(seed).random((2, *shape)) < 0.9 / len(shape) ** 1.5
    ours, theirs = (parts(labelled(mask)) for mask in pair)
    near = np.array([len(a & b) / len(a | b) > iou for a in ours for b in theirs])
    near = near.reshape(len(ours), len(theirs))
    found = near[optimize.linear_sum_assignment(near, maximize=True)].sum()
    whole = near[:, np.array([len(part) > 1 for part in theirs], bool)]
    missed = whole.shape[1] - whole[optimize.linear_sum_assignment(whole, maximize=True)].sum()
    assert metrics.lesion_counts(*pair, iou=iou) == (found, missed, len(ours) - found)


def test_a_quarter_of_a_million_lesions():
    truth = np.zeros((1000, 1500), bool)
    truth[::2] = np.arange(1500) % 3 > 0
    prediction = np.vstack([truth[:600], np.roll(truth[600:], 1, axis=0)])
    assert metrics.lesion_counts(prediction, truth) == (150_000, 100_000, 100_000)


def test_an_iou_that_nothing_exceeds_is_refused():
    with pytest.raises(UserError, match="below 1"):
        metrics.lesion_counts(row("1"), row("1"), iou=1)


@pytest.mark.full
@pytest.mark.parametrize("shape", [(90, 120), (20, 40, 50)])
@pytest.mark.parametrize("iou", [0.1, 0.5])
@pytest.mark.parametrize("seed", range(3))
def test_against_monai(shape, iou, seed):
    monai, torch = pytest.importorskip("monai.metrics"), pytest.importorskip("torch")
    noise = np.random.default_rng(seed).normal(size=(2, *shape))
    fields = [ndimage.gaussian_filter(each, 2) for each in (noise[0] + 0.6 * noise[1], noise[0])]
    pair = [field > np.quantile(field, 0.93) for field in fields]
    pair = [ndimage.binary_dilation(mask) for mask in pair]  # no lone pixel
    found, false_alarms, missed, _ = monai.compute_panoptic_quality(
        *(torch.tensor(labelled(mask)) for mask in pair),
        match_iou_threshold=iou,
        output_confusion_matrix=True,
    ).tolist()
    assert min(found, missed, false_alarms) > 0
    assert metrics.lesion_counts(*pair, iou=iou) == (found, missed, false_alarms)
