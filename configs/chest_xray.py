"""Lungs in chest X-rays (the second paper)."""

from ml_collections import ConfigDict

from hst_jax.config.augmentation import CHEST_XRAY
from hst_jax.config.experiment import experiment


def get_config(presets: str = "") -> ConfigDict:
    changes = {"data.source": "chest_xray", "data.size": 512, **CHEST_XRAY}
    return experiment("chest_xray", presets, model="mt_unet", changes=changes)
