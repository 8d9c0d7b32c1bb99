"""Between a module and its spec: a config's `model` section, or the copy stored with weights."""

import dataclasses
import enum
import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from hst_jax.config.models import OPTIONS
from hst_jax.errors import UserError, unknown_name
from hst_jax.models.base import SegmentationModel, options_of
from hst_jax.models.hst_mrf import HSTMRF
from hst_jax.models.mt_unet import MultiTransformerUNet
from hst_jax.models.unet import UNet
from hst_jax.models.vit import ViTSegmenter

MODELS: dict[str, type[SegmentationModel]] = {
    "hst_mrf": HSTMRF,
    "mt_unet": MultiTransformerUNet,
    "unet": UNet,
    "vit": ViTSegmenter,
}
OWN = "own"  # the name of a module that a spec cannot rebuild
_UNTOLD = ("parent", "name", "dtype", "remat", "pretrained")


def build_model(
    spec: Mapping[str, Any],
    classes: int,
    dtype: DTypeLike = jnp.float32,
    own: nn.Module | None = None,
) -> nn.Module:
    """`classes` counts the background. `own` is the user's module, if the spec stands for one."""
    shared: dict[str, Any] = {"outputs": 1 if classes == 2 else classes, "dtype": dtype}
    if spec["name"] == OWN:
        if own is None:
            raise UserError(
                f"This run has a model of its own, {spec['module']}, and stores no code. "
                "In Python, pass that module as model= to hst_jax.load, evaluate, export or resume."
            )
        return own.clone(**shared) if isinstance(own, SegmentationModel) else own
    if spec["name"] not in MODELS:
        raise unknown_name("model.name", spec["name"], MODELS)
    fields: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in spec.items()
        if key != "name"
    }
    if strangers := fields.keys() - MODELS[spec["name"]].__dataclass_fields__.keys():
        raise UserError(
            f"The model {spec['name']} has no key model.{min(strangers)}. "
            f"Choose a model by its preset, as in --config=custom:{spec['name']}."
        )
    return MODELS[spec["name"]](**shared, **fields)


def spec_of(model: nn.Module) -> dict[str, Any]:
    """One of our models can be rebuilt from it. Any other can only be known again."""
    if not isinstance(model, nn.Module):
        raise UserError(f"model= takes an instance of a Flax Linen module, not {model!r}.")
    pretrained = model.pretrained if isinstance(model, SegmentationModel) else ""
    for name, kind in MODELS.items():
        if type(model) is kind:
            return {"name": name, "pretrained": pretrained, **options_of(model, OPTIONS[name])}
    return {"name": OWN, "pretrained": pretrained, "module": describe(model)}


def describe(value: Any) -> str:
    """As `repr`, but the same in every process, and without what says only how a module runs."""
    if isinstance(value, functools.partial):
        return f"{describe(value.func)}{describe(value.args)}{describe(value.keywords)}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.name not in _UNTOLD]
        fields = ", ".join(f"{name}={describe(getattr(value, name))}" for name in names)
        return f"{type(value).__name__}({fields})"
    if hasattr(value, "items") and not isinstance(value, type):  # a mapping, or a config
        return describe(sorted([str(key), describe(item)] for key, item in value.items()))
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return f"array {hashlib.sha256(np.asarray(value).tobytes()).hexdigest()[:8]}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe, value))}]"
    if isinstance(value, str | int | float | enum.Enum | None):
        return str(value)
    return getattr(value, "__name__", type(value).__name__)
