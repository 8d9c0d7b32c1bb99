"""The peers' settings on a CPU. Each set has candidates, of which the first is the choice so far.

`--tune` tries them all, and a race in the same --out then takes the best on validation.
"""

import collections
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from hst_jax.metrics import mean_over_cases

Settings = dict[str, Any]  # the fields of one of the two classes


@dataclasses.dataclass(frozen=True)
class UNet:
    """segmentation_models.pytorch's, on an ImageNet ResNet-18, with AdamW."""

    shape: Sequence[int]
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
    width: int = 16  # doubling up to 8 times that; its own goes from 32 to 512
    batch_norm: bool = True  # as its nnUNetTrainerBN; its default is instance norm
    adam: bool = True  # as its nnUNetTrainerAdam; its default is SGD at 1e-2
    rate: float = 3e-3
    deep_supervision: bool = False


def _around(first: UNet | NnUNet, *changes: Settings) -> list[Settings]:
    return [dataclasses.asdict(dataclasses.replace(first, **each)) for each in ({}, *changes)]


_OWN = {"batch_norm": False, "adam": False, "rate": 1e-2, "deep_supervision": True}  # its recipe
_QUICK = {"batch_norm": True, "adam": True, "rate": 3e-3, "deep_supervision": False}
_ON_PHOTOGRAPHS = _around(NnUNet(size=128, batch_norm=False), _QUICK, _QUICK | {"width": 32}, _OWN)

CANDIDATES: dict[str, dict[str, list[Settings]]] = {
    "Hippocampus": {
        "unet": _around(
            UNet((112, 80), zoom=2, context=2, depth=3, batch=8, rate=2e-3),
            {"depth": 4},
            {"shape": (56, 40), "zoom": 1, "batch": 16},
        ),
        "nnunet": _around(
            dataclasses.replace(NnUNet(batch=8, width=32), **_OWN),
            _QUICK,
            _QUICK | {"width": 16},
            _QUICK | {"batch_norm": False},
        ),
    },
    "CHASE_DB1": {
        "unet": _around(UNet((128, 128), zoom=1, depth=3, rate=2e-3), {"depth": 4}, {"zoom": 1.5}),
        "nnunet": _around(
            NnUNet(patch=96, batch_norm=False), {"batch_norm": True}, {"patch": 128}, _OWN
        ),
    },
    "ISIC-2017-small": {
        "unet": _around(UNet((128, 160)), {"shape": (192, 256)}, {"rate": 3e-4}),
        "nnunet": _ON_PHOTOGRAPHS,
    },
    "Kvasir-SEG": {
        "unet": _around(UNet((192, 192)), {"shape": (256, 256)}, {"rate": 3e-4}),
        "nnunet": _ON_PHOTOGRAPHS,
    },
}


def chosen(candidates: Sequence[Settings], records: Sequence[dict[str, Any]]) -> Settings:
    """The best on validation in the longest trial that all of them ran; or else the first."""
    trials: dict[tuple[Any, ...], dict[str, float]] = collections.defaultdict(dict)
    for run in records:
        if scores := run["dice"].get("validation"):
            trial = trials[run["minutes"], run["hardware"], -run["seed"]]
            trial[json.dumps(run["settings"])] = mean_over_cases(scores.values(), default=0)
    for _, trial in sorted(trials.items(), reverse=True):
        if all(json.dumps(each) in trial for each in candidates):
            return max(candidates, key=lambda each: trial[json.dumps(each)])
    return candidates[0]
