"""Between a module and its spec: a config's `model` section, or the copy stored with weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike

from hst_jax.config.models import OPTIONS
from hst_jax.errors import UserError, unknown_name
from hst_jax.models.base import SegmentationModel, options_of
from hst_jax.models.hst_mrf import HSTMRF
from hst_jax.models.mt_unet import MultiTransformerUNet
from hst_jax.models.unet import UNet

MODELS: dict[str, type[SegmentationModel]] = {
    "hst_mrf": HSTMRF,
    "mt_unet": MultiTransformerUNet,
    "unet": UNet,
}
OWN = "own"  # the name of a module that a spec cannot rebuild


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
    """One of our three models can be rebuilt from it. Any other can only be known again."""
    if not isinstance(model, nn.Module):
        raise UserError(f"model= takes an instance of a Flax Linen module, not {model!r}.")
    pretrained = model.pretrained if isinstance(model, SegmentationModel) else ""
    for name, kind in MODELS.items():
        if type(model) is kind:
            return {"name": name, "pretrained": pretrained, **options_of(model, OPTIONS[name])}
    return {"name": OWN, "pretrained": pretrained, "module": _describe(model)}


def _describe(value: Any) -> str:
    """As `repr`, but the same in every process, and without what says only how a module runs."""
    if isinstance(value, nn.Module):
        names = [field.name for field in dataclasses.fields(value)]
        kept = [n for n in names if n not in ("parent", "name", "dtype", "remat", "pretrained")]
        fields = ", ".join(f"{name}={_describe(getattr(value, name))}" for name in kept)
        return f"{type(value).__name__}({fields})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, str | int | float | None):
        return repr(value)
    return getattr(value, "__name__", type(value).__name__)
