"""The labels and channels that nnU-Net's dataset.json declares."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from hst_jax.config.data import DataSettings
from hst_jax.errors import UserError


def read_labels(path: Path) -> dict[str, int]:
    """Each label's value by its name. Regions overlap, so with them only `ignore` is returned."""
    try:
        labels = json.loads(path.read_bytes()).get("labels", {})
        if all(key.isdigit() for key in labels):  # version 1 maps numbers to names
            labels = {name: number for number, name in labels.items()}
        values = {name: np.array(value, float).ravel() for name, value in labels.items()}
    except (ValueError, AttributeError, TypeError) as error:
        raise UserError(f"{path} gives no labels as nnU-Net's do ({error}). Mend it.") from None
    if any((value % 1).any() or not value.size for value in values.values()):
        raise UserError(f"{path} has labels that are no whole numbers. Mend it.")
    has_regions = any(value.size > 1 for value in values.values())
    return {
        name: int(value[0]) for name, value in values.items() if name == "ignore" or not has_regions
    }


def read_channels(path: Path) -> tuple[str, ...]:
    """Their names in order. nnU-Net 1 and the Decathlon call them modalities."""
    declared = json.loads(path.read_bytes())
    names = declared.get("channel_names") or declared.get("modality") or {}
    if isinstance(names, dict):
        names = [names[number] for number in sorted(names, key=lambda key: (len(key), key))]
    ordered = map(str, names if isinstance(names, list) else [names])
    return tuple("CT" if name.casefold() == "ct" else name for name in ordered)


def labels_beside(mask: Path) -> dict[str, int]:
    """The labels of the nnU-Net data set that this mask belongs to, if any."""
    folder = mask.absolute().parent
    path = folder.parent / "dataset.json"
    return read_labels(path) if folder.name in ("labelsTr", "labelsTs") and path.is_file() else {}


def with_labels(settings: DataSettings, labels: dict[str, int], has_model: bool) -> DataSettings:
    """The settings, with what they leave open taken from the labels. A model keeps its classes."""
    ordered = dict(sorted(labels.items(), key=lambda item: item[1]))
    ignore = settings.ignore
    if "ignore" in ordered and (value := ordered.pop("ignore")) not in settings.classes + ignore:
        ignore += (value,)
    changes: dict[str, Any] = {"ignore": ignore}
    named = {name: value for name, value in ordered.items() if value not in ignore}
    if not (settings.classes or has_model) and len(set(named.values())) == len(named) > 1:
        is_plain = list(labels.values()) in ([0, 1], [1, 0])
        changes["classes"] = ("binary",) if is_plain else tuple(named.values())
        changes["class_names"] = settings.class_names or tuple(named)
    return dataclasses.replace(settings, **changes)
