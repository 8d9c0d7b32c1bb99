"""Losses: logits and labels in, one float32 number for each image out.

All take the same arguments:
    logits: (batch, height, width, k). One channel is the foreground's logit; more are one a class,
        the background first.
    labels: (batch, height, width), with or without a last axis of 1. With one or two channels of
        logits, all but 0 is foreground, so bool, 0/1 and 0/255 are alike. With more, they are class
        numbers, and an image with any other number gets NaN.
    ignore: a label whose pixels count for nothing, if there is one.

Overlap terms are averaged over the foreground classes. Only `batch_dice_ce` gives one number for
the batch.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import einops
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Shaped

__all__ = [
    "balanced_structure",
    "batch_dice_ce",
    "cross_entropy",
    "deeply_supervised",
    "dice",
    "dice_ce",
    "structure",
    "tversky",
]

Logits = Float[ArrayLike, "..."]
Labels = Shaped[ArrayLike, "..."]
PerImage = Float[Array, " b"]
Loss = Callable[[Array, Array], Array]
# Pixels come last and flat: sums over an axis before a short one are slow.
Maps = Float[Array, "b foreground pixels"]
Map = Float[Array, "b 1 pixels"]

_MAIN_SHARES = 3  # for each auxiliary head's one


def structure(logits: Logits, labels: Labels, ignore: int | None = None) -> PerImage:
    """HST-MRF's eq. 11: IoU and cross-entropy, both weighted towards boundaries, plus Tversky."""
    return _boundary_terms(logits, labels, ignore) + tversky(logits, labels, ignore)


def balanced_structure(logits: Logits, labels: Labels, ignore: int | None = None) -> PerImage:
    """As `structure`, but a miss costs as much as a false alarm, as it does in Dice."""
    return _boundary_terms(logits, labels, ignore) + tversky(logits, labels, ignore, 0.5, 0.5)


def dice_ce(logits: Logits, labels: Labels, ignore: int | None = None) -> PerImage:
    """Swin-Unet's loss: 0.4 times the cross-entropy plus 0.6 times the Dice loss."""
    return 0.4 * cross_entropy(logits, labels, ignore) + 0.6 * dice(logits, labels, ignore)


def batch_dice_ce(logits: Logits, labels: Labels, ignore: int | None = None) -> Float[Array, ""]:
    """nnU-Net's loss: cross-entropy plus a Dice loss that takes the batch as one image.

    A crop that holds little or none of a class then counts for as little.
    """
    predicted, entropy, (truth, counted, _) = _read(logits, labels, ignore)
    overlap, total = (predicted * truth).sum((0, 2)), (predicted + truth).sum((0, 2))
    mean_entropy = (counted * entropy).sum() / jnp.maximum(counted.sum(), 1)
    return mean_entropy + (1 - (2 * overlap + 1) / (total + 1)).mean()


def cross_entropy(logits: Logits, labels: Labels, ignore: int | None = None) -> PerImage:
    """The mean over pixels. With one channel it is the binary cross-entropy."""
    _, entropy, target = _read(logits, labels, ignore)
    return _weighted_mean(entropy, target.counted)


def dice(logits: Logits, labels: Labels, ignore: int | None = None) -> PerImage:
    """One minus the soft Dice, with squares in its denominator and 1 added above and below."""
    predicted, _, (truth, _, _) = _read(logits, labels, ignore)
    overlap = (predicted * truth).sum(-1)
    return (1 - (2 * overlap + 1) / ((predicted**2 + truth).sum(-1) + 1)).mean(-1)


def tversky(
    logits: Logits,
    labels: Labels,
    ignore: int | None = None,
    false_positives: float = 0.7,
    false_negatives: float = 0.3,
) -> PerImage:
    """HST-MRF's eq. 12, with a weight for each kind of error and 1 added above and below."""
    predicted, _, (truth, _, _) = _read(logits, labels, ignore)
    overlap = (predicted * truth).sum(-1)
    errors = false_positives * (predicted.sum(-1) - overlap)
    errors += false_negatives * (truth.sum(-1) - overlap)
    return (1 - (overlap + 1) / (overlap + errors + 1)).mean(-1)


def deeply_supervised(
    loss: Loss, logits: Logits, auxiliary: Sequence[Logits], labels: Labels
) -> Float[Array, "..."]:
    """HST-MRF's eq. 13 for any number of heads: the main one weighs three times each other one."""
    heads = [jnp.asarray(head) for head in (logits, *auxiliary)]
    main, *others = (loss(head, jnp.asarray(labels)) for head in heads)
    return (_MAIN_SHARES * main + sum(others)) / (_MAIN_SHARES + len(others))


class _Target(NamedTuple):
    truth: Maps  # one-hot, without the background
    counted: Map  # 0 where ignored
    weights: Maps  # higher near a class's boundary, 0 where ignored


def _read(logits: Logits, labels: Labels, ignore: int | None) -> tuple[Maps, Map, _Target]:
    """Under `jit`, terms that call this with the same arrays share its work."""
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    if logits.ndim != 4 or labels.shape not in (logits.shape[:3], (*logits.shape[:3], 1)):
        raise ValueError(
            "Logits must be (batch, height, width, k) and labels (batch, height, width), "
            f"not {logits.shape} and {labels.shape}."
        )
    target = _target(labels.reshape(len(labels), 1, *logits.shape[1:3]), logits.shape[-1], ignore)
    return *_read_logits(logits, target), target


def _target(labels: Shaped[Array, "b 1 h w"], outputs: int, ignore: int | None) -> _Target:
    labels = jnp.round(labels.astype(jnp.float32))
    counted = jnp.ones_like(labels) if ignore is None else (labels != ignore).astype(jnp.float32)
    if outputs <= 2:
        truth = counted * (labels != 0)
    else:
        truth = counted * (labels == jnp.arange(1, outputs)[:, None, None])
        known = (counted == 0) | ((labels >= 0) & (labels < outputs))
        counted = jnp.where(known, counted, jnp.nan)
    weights = counted * (1 + 5 * jnp.abs(_box_mean(truth, 31) - truth))
    flat = (einops.rearrange(x, "b k h w -> b k (h w)") for x in (truth, counted, weights))
    return _Target(*flat)


def _box_mean(x: Float[Array, "b c h w"], side: int) -> Float[Array, "b c h w"]:
    """The mean over a square around each pixel, with zeros outside the map."""
    for window in ((1, 1, side, 1), (1, 1, 1, side)):
        x = jax.lax.reduce_window(x, 0.0, jax.lax.add, window, (1, 1, 1, 1), "SAME")
    return x / side**2


def _read_logits(logits: Float[Array, "b h w k"], target: _Target) -> tuple[Maps, Map]:
    """The foreground classes' probabilities, 0 where ignored, and each pixel's cross-entropy."""
    logits = einops.rearrange(logits.astype(jnp.float32), "b h w k -> b k (h w)")
    if logits.shape[1] == 1:
        # Softplus, without the log1p that XLA does not vectorise.
        larger = jax.lax.stop_gradient(jnp.maximum(logits, 0))
        softplus = larger + jnp.log(jnp.exp(-larger) + jnp.exp(logits - larger))
        return jax.nn.sigmoid(logits) * target.counted, softplus - logits * target.truth
    log_probabilities = jax.nn.log_softmax(logits, 1)
    one_hot = jnp.concatenate([1 - target.truth.sum(1, keepdims=True), target.truth], 1)
    entropy = -(one_hot * log_probabilities).sum(1, keepdims=True)
    return jnp.exp(log_probabilities[:, 1:]) * target.counted, entropy


def _boundary_terms(logits: Logits, labels: Labels, ignore: int | None) -> PerImage:
    predicted, entropy, (truth, _, weights) = _read(logits, labels, ignore)
    iou = _weighted_iou(predicted, truth, weights)
    return iou + _weighted_mean(entropy, weights.max(1, keepdims=True))


def _weighted_mean(values: Map, weights: Map) -> PerImage:
    return (weights * values).sum((1, 2)) / jnp.maximum(weights.sum((1, 2)), 1)


def _weighted_iou(predicted: Maps, truth: Maps, weights: Maps) -> PerImage:
    overlap = (weights * predicted * truth).sum(-1)
    total = (weights * (predicted + truth)).sum(-1)
    return (1 - (overlap + 1) / (total - overlap + 1)).mean(-1)
