import functools

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

from hst_jax import losses
from tests.models.checking import assert_matches, noise


def probabilities(logits):
    if logits.shape[-1] == 1:
        return np.concatenate([expit(-logits), expit(logits)], -1)
    return softmax(logits, -1)


def boundary_weights(truth):
    padded, weights = np.pad(truth, 15), np.zeros(truth.shape)
    for y, x in np.ndindex(truth.shape):
        weights[y, x] = 1 + 5 * abs(padded[y : y + 31, x : x + 31].sum() / 961 - truth[y, x])
    return weights


def structure(logits, labels, alarm=0.7, miss=0.3):
    """HST-MRF's eq. 11 and 12."""
    kept = labels != 255
    scores = probabilities(logits)[kept]
    overlaps, all_weights = [], []
    for k in range(1, scores.shape[-1]):
        p, g, w = scores[:, k], labels[kept] == k, boundary_weights(1.0 * (labels == k))[kept]
        inter, union = (w * p * g).sum(), (w * (p + g)).sum()
        hits, alarms, misses = p[g].sum(), p[~g].sum(), (1 - p[g]).sum()
        iou = 1 - (inter + 1) / (union - inter + 1)
        overlaps.append(iou + 1 - (hits + 1) / (hits + alarm * alarms + miss * misses + 1))
        all_weights.append(w)
    entropy = -np.log(scores[np.arange(len(scores)), labels[kept]])
    return np.mean(overlaps) + np.average(entropy, weights=np.max(all_weights, 0))


def dice_ce(logits, labels):
    kept = labels != 255
    scores, labels = probabilities(logits)[kept], labels[kept]
    dice = [
        (2 * scores[labels == k, k].sum() + 1) / ((scores[:, k] ** 2).sum() + sum(labels == k) + 1)
        for k in range(1, scores.shape[-1])
    ]
    return -0.4 * np.log(scores[np.arange(len(scores)), labels]).mean() + 0.6 * (1 - np.mean(dice))


def masks(outputs):
    """One with every class and some ignored pixels, and one that is empty."""
    labels = np.zeros((2, 20, 37), np.uint8)
    labels[0, 3:12, 2:20], labels[0, 10:18, 22:35], labels[0, :2] = 1, max(outputs - 1, 1), 255
    return labels


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("structure", structure),
        ("balanced_structure", functools.partial(structure, alarm=0.5, miss=0.5)),
        ("dice_ce", dice_ce),
    ],
)
def test_loss(name, formula, outputs):
    labels = masks(outputs)
    assert_matches(
        lambda logits: getattr(losses, name)(logits, labels, ignore=255),
        lambda logits: [formula(*pair) for pair in zip(logits, labels, strict=True)],
        2 * noise(*labels.shape, outputs),
    )


@pytest.mark.parametrize("shares", [[0.6, 0.2, 0.2], [1], [3 / 9, *[1 / 9] * 6]])
def test_deep_supervision_weighs_the_heads_as_eq_13_and_never_drops_the_main_one(shares):
    labels, loss = masks(1)[:1], functools.partial(losses.structure, ignore=255)
    assert_matches(
        lambda heads: losses.deeply_supervised(loss, heads[0], list(heads[1:]), labels)[0],
        lambda heads: np.dot(shares, [structure(head[0], labels[0]) for head in heads]),
        noise(len(shares), *labels.shape, 1),
    )


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize(("name", "formula"), [("structure", structure), ("dice_ce", dice_ce)])
def test_binary_masks_are_alike_in_every_form(name, formula, outputs):
    mask, logits = masks(1) == 1, noise(2, 20, 37, outputs)
    expected = [formula(*pair) for pair in zip(logits, mask.astype(int), strict=True)]
    for labels in (mask, mask * np.uint8(255), mask.astype(np.float32)[..., None]):
        np.testing.assert_allclose(jax.jit(getattr(losses, name))(logits, labels), expected, 1e-4)


@pytest.mark.parametrize("name", ["structure", "dice_ce", "cross_entropy", "dice", "tversky"])
def test_a_label_that_is_no_class_gives_nan_and_another_shape_an_error(name):
    loss, logits = jax.jit(getattr(losses, name)), noise(2, 20, 37, 3)
    assert np.isnan(loss(logits, masks(3))).tolist() == [True, False]
    with pytest.raises(ValueError, match=r"\(2, 37, 20\)"):
        loss(logits, masks(3).swapaxes(1, 2))


@pytest.mark.parametrize("name", ["structure", "dice_ce"])
def test_extreme_logits_and_wholly_ignored_images_stay_finite(name):
    labels = masks(1)
    labels[1] = 255
    loss = jax.jit(jax.value_and_grad(lambda x: getattr(losses, name)(x, labels, ignore=255).sum()))
    value, gradient = loss(1e4 * noise(*labels.shape, 1))
    assert np.isfinite(value)
    assert np.isfinite(gradient).all()
    assert not gradient[1].any()


@pytest.mark.parametrize("name", ["structure", "dice_ce"])
def test_the_gradient_is_right_at_a_logit_of_zero(name):
    labels = masks(1)[:1]
    assert_matches(
        lambda logits: getattr(losses, name)(logits, labels, ignore=255)[0],
        lambda logits: {"structure": structure, "dice_ce": dice_ce}[name](logits[0], labels[0]),
        np.zeros((*labels.shape, 1), np.float32),
    )


@pytest.mark.parametrize("outputs", [1, 3])
def test_batch_dice_ce_pools_the_pixels_of_all_images(outputs):
    random = np.random.default_rng(0)
    logits = random.normal(size=(3, 6, 5, outputs)).astype(np.float32)
    labels = random.integers(max(outputs, 2), size=(3, 6, 5))
    labels[0], labels[1, :2] = 0, 255
    every = np.concatenate([0 * logits, logits], -1) if outputs == 1 else logits
    known = labels != 255
    predicted = np.exp(every[known]) / np.exp(every[known]).sum(-1, keepdims=True)
    truth = np.eye(every.shape[-1])[labels[known]]
    dice = (2 * (predicted * truth).sum(0) + 1) / ((predicted + truth).sum(0) + 1)
    expected = -np.log(predicted[truth > 0]).mean() + 1 - dice[1:].mean()
    assert losses.batch_dice_ce(logits, labels, ignore=255) == pytest.approx(expected, rel=1e-5)
