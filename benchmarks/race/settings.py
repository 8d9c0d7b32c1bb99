"""The peers' settings on a CPU. Each set has candidates, of which the first is the choice so far.

`--tune` tries them all, and a race in the same --out then takes the best on validation.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class UNet:
    """segmentation_models.pytorch's, on an ImageNet ResNet-18, with AdamW."""

    shape: Sequence[int] = (192, 192)
    zoom: float = 0  # 0: whole images, in ImageNet's colours; else crops of standardised cases
    context: int = 0  # the neighbouring slices on each side
    depth: int = 5  # how often the encoder halves
    batch: int = 4
    rate: float = 7e-4


@dataclasses.dataclass(frozen=True)
class NnUNet:
    """What replaces parts of nnU-Net's 2D plan, which is made for a day on a GPU."""

    size: int = 0  # of the median slice's longer side, where that is shrunk
    patch: int = 128  # the most along each side; nnU-Net rounds it up, and derives the depth
    batch: int = 4
    width: int = 16  # nnU-Net's own is 32
    batch_norm: bool = True  # as its nnUNetTrainerBN; its default is instance norm
    adam: bool = True  # as its nnUNetTrainerAdam; its default is SGD at 1e-2
    rate: float = 3e-3
    deep_supervision: bool = False


def _around(first: Any, *changes: dict[str, Any]) -> list[Any]:
    return [first, *(dataclasses.replace(first, **change) for change in changes)]


_OWN_WAYS = {"batch_norm": False, "adam": False, "rate": 1e-2, "deep_supervision": True}

CANDIDATES: dict[str, dict[str, list[Any]]] = {
    "Hippocampus": {
        "unet": _around(UNet((56, 40), 1, 2, 3, 16, 2e-3)),
        "nnunet": _around(NnUNet(batch=16), _OWN_WAYS),
    },
    "CHASE_DB1": {
        "unet": _around(UNet((128, 128), 1, 0, 3, 4, 2e-3)),
        "nnunet": _around(NnUNet(), _OWN_WAYS),
    },
    "ISIC-2017-small": {
        "unet": _around(UNet((192, 256))),
        "nnunet": _around(NnUNet(128), _OWN_WAYS),
    },
    "Kvasir-SEG": {
        "unet": _around(UNet()),
        "nnunet": _around(NnUNet(128), _OWN_WAYS),
    },
}
