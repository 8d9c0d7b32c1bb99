import jax
import numpy as np
import optax
import pytest
from ml_collections import ConfigDict
from scipy.special import expit, softmax

from hst_jax.losses import supervised_loss
from hst_jax.models.base import Logits
from hst_jax.training.optimizer import clip_to_norm, rate_schedule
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


def structure(logits, labels):
    """HST-MRF's eq. 11 and 12."""
    kept = labels != 255
    scores = probabilities(logits)[kept]
    overlaps, all_weights = [], []
    for k in range(1, scores.shape[-1]):
        p, g, w = scores[:, k], labels[kept] == k, boundary_weights(1.0 * (labels == k))[kept]
        inter, union = (w * p * g).sum(), (w * (p + g)).sum()
        hits, alarms, misses = p[g].sum(), p[~g].sum(), (1 - p[g]).sum()
        iou = 1 - (inter + 1) / (union - inter + 1)
        overlaps.append(iou + 1 - (hits + 1) / (hits + 0.7 * alarms + 0.3 * misses + 1))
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
@pytest.mark.parametrize(("name", "formula"), [("structure", structure), ("dice_ce", dice_ce)])
def test_loss(name, formula, outputs):
    labels = masks(outputs)
    assert_matches(
        lambda logits: supervised_loss(name, Logits(logits), labels),
        lambda logits: [formula(*pair) for pair in zip(logits, labels, strict=True)],
        2 * noise(*labels.shape, outputs),
    )


def test_deep_supervision_weighs_the_heads_as_eq_13():
    labels = masks(1)[:1]
    assert_matches(
        lambda heads: supervised_loss("structure", Logits(heads[0], tuple(heads[1:])), labels)[0],
        lambda heads: np.dot([0.6, 0.2, 0.2], [structure(head[0], labels[0]) for head in heads]),
        noise(3, *labels.shape, 1),
    )


@pytest.mark.parametrize("name", ["structure", "dice_ce"])
def test_extreme_logits_and_wholly_ignored_images_stay_finite(name):
    labels = masks(1)
    labels[1] = 255
    loss = jax.jit(jax.value_and_grad(lambda x: supervised_loss(name, Logits(x), labels).sum()))
    value, gradient = loss(1e4 * noise(*labels.shape, 1))
    assert np.isfinite(value)
    assert np.isfinite(gradient).all()
    assert not gradient[1].any()


def test_the_rate_warms_up_linearly_then_follows_a_cosine():
    def warmup_cosine(peak, steps, warmup):
        train = ConfigDict({"learning_rate": peak, "steps": steps, "warmup": warmup})
        train.schedule = "cosine"
        return rate_schedule(train)

    rates = np.asarray(warmup_cosine(2.0, 100, 0.04)(np.arange(100)))
    np.testing.assert_allclose(rates[:5], [0.4, 0.8, 1.2, 1.6, 2.0], rtol=1e-6)
    np.testing.assert_allclose(rates[4:], 1 + np.cos(np.pi * np.arange(96) / 96), atol=1e-6)
    np.testing.assert_allclose(warmup_cosine(1.0, 2, 0.05)(np.arange(2)), [1, 0.5], atol=1e-6)


@pytest.mark.parametrize("name", ["structure", "dice_ce"])
def test_the_gradient_is_right_at_a_logit_of_zero(name):
    labels = masks(1)[:1]
    assert_matches(
        lambda logits: supervised_loss(name, Logits(logits), labels)[0],
        lambda logits: {"structure": structure, "dice_ce": dice_ce}[name](logits[0], labels[0]),
        np.zeros((*labels.shape, 1), np.float32),
    )


@pytest.mark.parametrize("scale", [0.0, 0.01, 100.0])
def test_clipping_is_as_optaxs(scale):
    gradients = {"a": scale * noise(3, 4), "b": scale * noise(5)}
    ours, theirs = clip_to_norm(2.0), optax.clip_by_global_norm(2.0)
    assert ours.init(gradients) == theirs.init(gradients)  # stored checkpoints hold the latter
    found, expected = (each.update(gradients, each.init(gradients))[0] for each in (ours, theirs))
    for key in gradients:
        np.testing.assert_allclose(found[key], expected[key], rtol=1e-6)
