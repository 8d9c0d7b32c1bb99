"""Losses, in float32 and for each image, so that micro-batches add up exactly."""

from collections.abc import Callable
from typing import NamedTuple

import einops
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from hst_jax.labels import IGNORE
from hst_jax.models.base import Logits
from hst_jax.ops.grids import box_mean

# Pixels come last and flat: sums over an axis before a short one are slow.
Maps = Float[Array, "b foreground pixels"]
Map = Float[Array, "b 1 pixels"]
PerImage = Float[Array, " b"]

AUXILIARY_WEIGHT = 0.2  # of each auxiliary head; the main head has the rest (HST-MRF's eq. 13)


class Target(NamedTuple):
    """What the losses need of a mask, computed once for all heads."""

    truth: Maps  # one-hot, without the background
    counted: Map  # 0 where ignored
    weights: Maps  # higher near a class's boundary, 0 where ignored


def make_target(labels: UInt8[Array, "b h w"], outputs: int) -> Target:
    labels = labels[:, None]
    truth = (labels == jnp.arange(1, max(outputs, 2))[:, None, None]).astype(jnp.float32)
    counted = (labels != IGNORE).astype(jnp.float32)
    weights = counted * (1 + 5 * jnp.abs(box_mean(truth, 31) - truth))
    return Target(*(einops.rearrange(x, "b k h w -> b k (h w)") for x in (truth, counted, weights)))


def read_logits(logits: Float[Array, "b h w k"], target: Target) -> tuple[Maps, Map]:
    """The foreground classes' probabilities, 0 where ignored, and each pixel's cross-entropy."""
    logits = einops.rearrange(logits, "b h w k -> b k (h w)")
    if logits.shape[1] == 1:
        # Softplus, without the log1p that XLA does not vectorise.
        larger = jax.lax.stop_gradient(jnp.maximum(logits, 0))
        softplus = larger + jnp.log(jnp.exp(-larger) + jnp.exp(logits - larger))
        return jax.nn.sigmoid(logits) * target.counted, softplus - logits * target.truth
    log_probabilities = jax.nn.log_softmax(logits, 1)
    one_hot = jnp.concatenate([1 - target.truth.sum(1, keepdims=True), target.truth], 1)
    entropy = -(one_hot * log_probabilities).sum(1, keepdims=True)
    return jnp.exp(log_probabilities[:, 1:]) * target.counted, entropy


def weighted_mean(values: Map, weights: Map) -> PerImage:
    return (weights * values).sum((1, 2)) / jnp.maximum(weights.sum((1, 2)), 1)


def weighted_iou(predicted: Maps, truth: Maps, weights: Maps) -> PerImage:
    overlap = (weights * predicted * truth).sum(-1)
    total = (weights * (predicted + truth)).sum(-1)
    return (1 - (overlap + 1) / (total - overlap + 1)).mean(-1)


def tversky(
    predicted: Maps, truth: Maps, false_positives: float = 0.7, false_negatives: float = 0.3
) -> PerImage:
    """HST-MRF's eq. 12."""
    overlap = (predicted * truth).sum(-1)
    errors = false_positives * (predicted.sum(-1) - overlap)
    errors += false_negatives * (truth.sum(-1) - overlap)
    return (1 - (overlap + 1) / (overlap + errors + 1)).mean(-1)


def soft_dice(predicted: Maps, truth: Maps) -> PerImage:
    overlap = (predicted * truth).sum(-1)
    return (1 - (2 * overlap + 1) / ((predicted**2 + truth).sum(-1) + 1)).mean(-1)


def structure_loss(logits: Float[Array, "b h w k"], target: Target) -> PerImage:
    """HST-MRF's eq. 11: weighted IoU + weighted cross-entropy + Tversky."""
    predicted, entropy = read_logits(logits, target)
    return (
        weighted_iou(predicted, target.truth, target.weights)
        + weighted_mean(entropy, target.weights.max(1, keepdims=True))
        + tversky(predicted, target.truth)
    )


def dice_ce_loss(logits: Float[Array, "b h w k"], target: Target) -> PerImage:
    """Swin-Unet's loss."""
    predicted, entropy = read_logits(logits, target)
    return 0.4 * weighted_mean(entropy, target.counted) + 0.6 * soft_dice(predicted, target.truth)


LOSSES: dict[str, Callable[[Array, Target], PerImage]] = {
    "structure": structure_loss,
    "dice_ce": dice_ce_loss,
}


def supervised_loss(name: str, logits: Logits, labels: UInt8[Array, "b h w"]) -> PerImage:
    """The named loss over the main head and any auxiliary ones."""
    loss, target = LOSSES[name], make_target(labels, logits.main.shape[-1])
    total = (1 - AUXILIARY_WEIGHT * len(logits.auxiliary)) * loss(logits.main, target)
    for auxiliary in logits.auxiliary:
        total += AUXILIARY_WEIGHT * loss(auxiliary, target)
    return total
