"""The public scores against NumPy formulas, MedPy and MONAI."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage

from hst_jax import UserError, metrics

SCORES = [
    getattr(metrics, name)
    for name in sorted({*metrics.__all__} - {"lesion_counts", "mean_over_cases"})
]
FORMS = [
    lambda mask: mask,
    lambda mask: mask.astype(np.int64),
    lambda mask: mask * np.uint8(255),
    lambda mask: mask * np.float32(255),
    lambda mask: jnp.asarray(mask, jnp.bfloat16),
    lambda mask: mask.tolist(),
]
LEFT = np.tile(np.arange(8) < 4, (6, 1))
label_maps = arrays(np.uint8, (3, 4, 5), elements=st.integers(0, 3))


def blob(seed, shape):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 3)
    return field > np.quantile(field, 0.7)


@pytest.mark.parametrize("score", SCORES)
def test_every_form_of_a_mask_scores_alike(score):
    ours, theirs = blob(0, (12, 15)), blob(1, (12, 15))
    found = {score(first(ours), second(theirs)) for first in FORMS for second in FORMS}
    assert found == {score(ours[None], theirs[None]), score(ours[..., None], theirs[..., None])}
    assert len(found) == 1


@pytest.mark.parametrize("options", [{}, {"ignore": 255}, {"classes": [1]}, {"classes": [255]}])
def test_disjoint_white_masks_score_zero(options):
    assert metrics.dice(LEFT * np.uint8(255), ~LEFT * np.uint8(255), **options) == 0


@given(label_maps, label_maps.filter(lambda truth: (truth == 1).any()))
def test_overlap_is_the_mean_over_the_classes_that_either_has(prediction, truth):
    ours, theirs = prediction[truth != 3], truth[truth != 3]
    expected = []
    for label in {*ours, *theirs} - {0, 3}:
        a, b = ours == label, theirs == label
        both = np.sum(a & b)
        wholes = [(a.sum() + b.sum()) / 2, np.sum(a | b), a.sum(), b.sum()]
        expected.append([both / whole if both else 0 for whole in wholes])
    scores = metrics.dice, metrics.iou, metrics.precision, metrics.recall
    found = [score(prediction, truth, ignore=3) for score in scores]
    assert found == pytest.approx(np.mean(expected, axis=0))


@pytest.mark.parametrize("score", SCORES)
def test_empty_masks_earn_nothing(score):
    empty = np.zeros_like(LEFT)
    worst = 10 if score in (metrics.hd95, metrics.assd) else 0
    cases = [score(empty, empty), score(empty, LEFT), score(LEFT, empty)]
    assert math.isnan(cases[0])
    assert cases[1:] == [worst, worst]
    assert metrics.mean_over_cases(cases) == worst
    assert metrics.mean_over_cases(cases[:1], default=0.0) == 0


def test_classes_choose_what_is_scored():
    truth = LEFT + 2 * ~LEFT
    assert [metrics.dice(LEFT * 1, truth, classes=c) for c in ([1], [2], range(1, 9))] == [
        1,
        0,
        0.5,
    ]


def test_spacing_follows_the_axes_of_a_volume():
    ours, theirs = np.zeros((2, 5, 6, 7), bool)
    ours[0, 0, 0] = theirs[1, 2, 3] = True
    assert metrics.hd95(ours, theirs, spacing=(12, 2, 1)) == 13
    assert metrics.surface_dice(ours, theirs, spacing=(12, 2, 1), tolerance=13) == 1


@pytest.mark.parametrize(
    ("prediction", "truth", "options", "expected"),
    [
        (LEFT * 0.9, LEFT, {}, "0.9, which is no class number"),
        (LEFT * 4 - 2, LEFT, {}, "-2"),
        (LEFT * np.nan, LEFT, {}, "nan"),
        (LEFT.T, LEFT, {}, r"\(8, 6\) and the truth \(6, 8\)"),
        (LEFT[..., None], LEFT, {}, "one shape"),
        (LEFT[None, None], LEFT[None, None], {}, "one case"),
        (LEFT, LEFT + 255 * ~LEFT, {}, "ignore=255"),
        (LEFT * 255, LEFT + 2 * ~LEFT, {}, "prediction is a binary mask"),
        (np.arange(48).reshape(6, 8), LEFT * 1, {}, "grey map"),
        (LEFT, LEFT, {"spacing": (1, 1, 1)}, "2 axes"),
        (LEFT, LEFT, {"spacing": 0}, "positive"),
        (LEFT, LEFT, {"rule": "monay"}, "monai"),
    ],
)
def test_what_is_ambiguous_is_refused(prediction, truth, options, expected):
    with pytest.raises(UserError, match=expected):
        metrics.hd95(prediction, truth, **options)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("shape", [(45, 61), (14, 25, 31)])
@pytest.mark.parametrize("seed", range(3))
def test_against_medpy_and_monai(shape, seed):
    medpy = pytest.importorskip("medpy.metric.binary")
    monai, torch = pytest.importorskip("monai.metrics"), pytest.importorskip("torch")
    pair, spacing = (blob(seed, shape), blob(seed + 9, shape)), (2.5, 0.7, 1.3)[-len(shape) :]
    tensors = [torch.tensor(mask)[None, None] for mask in pair]
    shared = {"include_background": True, "spacing": spacing}
    for ours, theirs in [
        (metrics.dice(*pair), medpy.dc(*pair)),
        (metrics.iou(*pair), medpy.jc(*pair)),
        (metrics.precision(*pair), medpy.precision(*pair)),
        (metrics.recall(*pair), medpy.recall(*pair)),
        (metrics.hd95(*pair, spacing=spacing), medpy.hd95(*pair, spacing)),
        (metrics.assd(*pair, spacing=spacing), medpy.assd(*pair, spacing)),
        (
            metrics.hd95(*pair, spacing=spacing, rule="monai"),
            monai.compute_hausdorff_distance(*tensors, percentile=95, **shared),
        ),
        (
            metrics.surface_dice(*pair, spacing=spacing),
            monai.compute_surface_dice(*tensors, [2.0], **shared),
        ),
    ]:
        assert ours == pytest.approx(float(theirs), rel=1e-5)
