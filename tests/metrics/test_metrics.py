"""Each metric against a case worked by hand, a plain formula or a reference library."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage

from hst_jax.evaluation.cases import Case, score_case
from hst_jax.evaluation.protocols import Scoring
from hst_jax.labels import IGNORE
from hst_jax.metrics import dice, maps
from hst_jax.metrics.calibration import calibration_bins, summarise_calibration
from hst_jax.metrics.surface import surface_scores

BINARY = ("background", "lesion")
masks = arrays(bool, (7, 9))


def box(rows, columns, shape=(30, 40)):
    mask = np.zeros(shape, np.uint8)
    mask[slice(*rows), slice(*columns)] = 1
    return mask


def score(labels, truth, names=BINARY, spacing=None, **options):
    case = Case(truth, labels, truth.shape)
    return score_case(case, names, Scoring(**options), spacing)


def blob(seed):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(45, 61)), 4)
    return field > np.quantile(field, 0.7)


def test_overlap_of_two_boxes_by_hand():
    row = score(box((0, 10), (5, 25)), box((0, 10), (0, 10)))  # 200 and 100 pixels share 50
    assert [row[name] for name in ("dice", "iou", "recall", "precision")] == pytest.approx(
        [100 / 300, 50 / 250, 0.5, 0.25]
    )


@pytest.mark.parametrize(("width", "expected"), [(12, 0), (13, 0.65), (18, 0.9)])
def test_jaccard_below_the_isic_threshold_counts_as_zero(width, expected):
    row = score(box((0, 5), (0, width)), box((0, 5), (0, 20)))
    assert row["thresholded_jaccard"] == pytest.approx(expected)


def test_distances_follow_the_spacing_of_each_axis():
    line, below = box((5, 6), (0, 40)), box((8, 9), (0, 40))
    row = score(line, below, spacing=(0.5, 7.0), tolerance=1.5)
    assert (row["hd95"], row["assd"], row["surface_dice"]) == (1.5, 1.5, 1)
    assert score(line, below)["surface_dice"] == 0


def test_millimetres_do_not_change_with_the_scoring_size():
    halved = Case(box((8, 9), (0, 40)), box((5, 6), (0, 40)), own_shape=(60, 80))
    assert score_case(halved, BINARY, Scoring(), (0.5, 0.5))["hd95"] == 3


@pytest.mark.parametrize("missed", [True, False])
def test_a_miss_or_false_alarm_scores_zero_and_the_diagonal(missed):
    pair = [box((0, 0), (0, 0)), box((3, 6), (3, 6))]
    row = score(*(pair if missed else pair[::-1]))
    for name in Scoring().metrics:
        assert row[name] == (50 if name in ("hd95", "assd") else 0)


def test_two_empty_masks_have_no_score_except_under_pranet():
    empty = box((0, 0), (0, 0))
    assert all(np.isnan(score(empty, empty)[name]) for name in Scoring().metrics)
    assert score(empty, empty, protocol="pranet")["surface_dice"] == 1


@pytest.mark.parametrize("protocol", ["standard", "pranet"])
@given(
    labels=masks,
    other=masks,
    truth=arrays(np.uint8, (7, 9), elements=st.sampled_from([0, 1, IGNORE])),
)
def test_scores_are_finite_and_blind_to_ignored_pixels(protocol, labels, other, truth):
    row = score(labels.astype(np.uint8), truth, protocol=protocol)
    changed = np.where(truth == IGNORE, other, labels).astype(np.uint8)
    np.testing.assert_equal(score(changed, truth, protocol=protocol), row)
    if protocol == "pranet" or (truth == 1).any() or labels[truth == 0].any():
        assert all(np.isfinite(value).all() for value in row.values() if not isinstance(value, str))


def test_several_classes_are_averaged_without_the_background():
    truth = box((0, 10), (0, 10)) + 2 * box((20, 30), (0, 10))
    labels = box((0, 10), (0, 10)) + 2 * box((20, 30), (5, 15))
    row = score(labels, truth, names=("background", "a", "b"))
    assert (row["dice_a"], row["dice_b"], row["dice"]) == (1, 0.5, 0.75)
    assert dice(labels, truth) == 0.75


@given(masks.filter(np.any), masks.filter(np.any))
def test_distances_match_all_pairs_of_outline_pixels(first, second):
    def points(mask):
        padded = np.pad(mask, 1)
        inner = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
        return np.argwhere(mask & ~inner)

    pairs = np.linalg.norm(points(first)[:, None] - points(second), axis=-1)
    both = np.concatenate([pairs.min(0), pairs.min(1)])
    assert surface_scores(first, second, tolerance=1) == pytest.approx(
        {"hd95": np.percentile(both, 95), "assd": both.mean(), "surface_dice": np.mean(both <= 1)}
    )


@given(arrays(np.uint8, 40), arrays(bool, 40).filter(lambda truth: 0 < truth.sum() < 40))
def test_curves_match_thresholding_256_times(levels, truth):
    curves = maps.threshold_curves(levels, truth)
    for threshold in range(256):
        mask = levels >= threshold
        ours, theirs = mask - mask.mean(), truth - truth.mean()
        e_measure = np.mean((2 * ours * theirs / (ours**2 + theirs**2) + 1) ** 2 / 4)
        expected = 2 * (mask & truth).sum() / (mask.sum() + truth.sum())
        assert abs(curves["dice"][threshold] - expected) < 1e-9
        assert abs(curves["e_measure"][threshold] - e_measure) < 1e-9


def test_calibration_error_by_hand():
    probabilities = np.array([[[0.85] * 4 + [0.05] * 4 + [0.5]]], np.float32)
    truth = np.array([[1, 1, 0, 0, 0, 0, 0, 0, IGNORE]], np.uint8)
    calibration = summarise_calibration(calibration_bins(probabilities, truth))
    assert calibration["observed"] == [0, 0.5]
    assert calibration["ece"] == pytest.approx((0.35 + 0.05) / 2)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(5))
def test_against_medpy(seed):
    medpy = pytest.importorskip("medpy.metric.binary")
    ours, theirs, spacing = blob(seed), blob(seed + 100), (0.7, 1.3)
    row = score(ours.astype(np.uint8), theirs.astype(np.uint8), spacing=spacing)
    expected = {
        "dice": medpy.dc(ours, theirs),
        "iou": medpy.jc(ours, theirs),
        "recall": medpy.recall(ours, theirs),
        "precision": medpy.precision(ours, theirs),
        "hd95": medpy.hd95(ours, theirs, spacing),
        "assd": medpy.assd(ours, theirs, spacing),
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("seed", range(5))
def test_against_monai(seed):
    monai = pytest.importorskip("monai.metrics")
    torch = pytest.importorskip("torch")
    pair, spacing = (blob(seed), blob(seed + 100)), (0.7, 1.3)
    row = score(*(mask.astype(np.uint8) for mask in pair), spacing=spacing, hd95_rule="monai")
    tensors = [torch.tensor(mask)[None, None] for mask in pair]
    shared = {"include_background": True, "spacing": spacing}
    expected = {
        "dice": monai.compute_dice(*tensors),
        "hd95": monai.compute_hausdorff_distance(*tensors, percentile=95, **shared),
        "assd": monai.compute_average_surface_distance(*tensors, symmetric=True, **shared),
        "surface_dice": monai.compute_surface_dice(*tensors, [2.0], **shared),
    }
    for name, value in expected.items():
        assert row[name] == pytest.approx(value.item(), rel=1e-5), name
