"""Each paper's loss, for one foreground class."""

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

Map = Float[Tensor, "b 1 h w"]
PIXELS = (1, 2, 3)


def structure(heads: list[Map], truth: Map) -> Float[Tensor, ""]:
    """HST-MRF's eq. 11-13."""
    box = F.avg_pool2d(F.pad(truth, (15,) * 4), (31, 1), stride=1)
    weights = 1 + 5 * (F.avg_pool2d(box, (1, 31), stride=1) - truth).abs()
    total = truth.new_zeros(())
    for share, logits in zip((0.6, 0.2, 0.2), heads, strict=True):
        p = logits.float().sigmoid()
        entropy = F.binary_cross_entropy_with_logits(logits.float(), truth, reduction="none")
        entropy = (weights * entropy).sum(PIXELS) / weights.sum(PIXELS)
        both, either = (weights * p * truth).sum(PIXELS), (weights * (p + truth)).sum(PIXELS)
        iou = (both + 1) / (either - both + 1)
        hits = (p * truth).sum(PIXELS)
        misses = 0.7 * (p * (1 - truth)).sum(PIXELS) + 0.3 * ((1 - p) * truth).sum(PIXELS)
        total = total + share * (entropy + 1 - iou + 1 - (hits + 1) / (hits + misses + 1)).mean()
    return total


def dice_ce(heads: list[Map], truth: Map) -> Float[Tensor, ""]:
    """Swin-Unet's."""
    logits = heads[0].float()
    p = logits.sigmoid()
    dice = (2 * (p * truth).sum(PIXELS) + 1) / ((p * p + truth).sum(PIXELS) + 1)
    return 0.4 * F.binary_cross_entropy_with_logits(logits, truth) + 0.6 * (1 - dice).mean()
