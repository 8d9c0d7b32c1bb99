"""From a config's `model` section, or the copy stored with weights, to a module."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Key, PyTree

from hst_jax.errors import UserError, unknown_name
from hst_jax.models.base import SegmentationModel
from hst_jax.models.hst_mrf import HSTMRF
from hst_jax.models.mt_unet import MultiTransformerUNet
from hst_jax.models.unet import UNet

MODELS: dict[str, type[SegmentationModel]] = {
    "hst_mrf": HSTMRF,
    "mt_unet": MultiTransformerUNet,
    "unet": UNet,
}


def build_model(
    spec: Mapping[str, Any], classes: int, dtype: DTypeLike = jnp.float32, remat: bool = False
) -> SegmentationModel:
    """`classes` counts the background."""
    if spec["name"] not in MODELS:
        raise unknown_name("model.name", spec["name"], MODELS)
    fields: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in spec.items()
        if key not in ("name", "pretrained")
    }
    if strangers := fields.keys() - MODELS[spec["name"]].__dataclass_fields__.keys():
        raise UserError(
            f"The model {spec['name']} has no key model.{min(strangers)}. "
            f"Choose a model by its preset, as in --config=custom:{spec['name']}."
        )
    model = MODELS[spec["name"]](
        outputs=1 if classes == 2 else classes, remat=remat, dtype=dtype, **fields
    )
    if problems := list(model.problems()):
        raise UserError("\n".join(problems))
    return model


def initial_variables(model: SegmentationModel, key: Key[Array, ""]) -> dict[str, PyTree]:
    """Random weights. No shape depends on the image's size, so a small image serves."""
    return dict(model.lazy_init(key, jax.ShapeDtypeStruct((1, 32, 32, 3), jnp.float32)))
