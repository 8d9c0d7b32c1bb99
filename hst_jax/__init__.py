"""2D medical image segmentation in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hst_jax import losses as losses
    from hst_jax import metrics as metrics
    from hst_jax import models as models
    from hst_jax.config.loading import get_config as get_config
    from hst_jax.data.dataset import load_data as load_data
    from hst_jax.data.masks import read_mask as read_mask
    from hst_jax.errors import UserError as UserError
    from hst_jax.evaluation.runs import evaluate as evaluate
    from hst_jax.inference.attention import attention_at as attention_at
    from hst_jax.inference.export import export as export
    from hst_jax.inference.segmenter import load as load
    from hst_jax.io.images import read_image as read_image
    from hst_jax.runs.mirror import mirrored as mirrored
    from hst_jax.training.run import resume as resume
    from hst_jax.training.run import train as train
    from hst_jax.training.step import Trainer as Trainer

__version__ = "0.1.0"

# Imported on first use, so that `hst-jax --help` and `read_image` do not wait for JAX.
_HOMES = {
    "Trainer": "training.step",
    "UserError": "errors",
    "attention_at": "inference.attention",
    "evaluate": "evaluation.runs",
    "export": "inference.export",
    "get_config": "config.loading",
    "load": "inference.segmenter",
    "load_data": "data.dataset",
    "mirrored": "runs.mirror",
    "read_image": "io.images",
    "read_mask": "data.masks",
    "resume": "training.run",
    "train": "training.run",
}
_MODULES = ("losses", "metrics", "models")
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"hst_jax.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'hst_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"hst_jax.{_HOMES[name]}"), name)
