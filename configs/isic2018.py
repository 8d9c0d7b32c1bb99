"""Skin lesions in ISIC 2018 (HST-MRF's table 3). `data.fold` picks one of five folds."""

from ml_collections import ConfigDict

from hst_jax.config.experiment import experiment


def get_config(presets: str = "") -> ConfigDict:
    changes = {"data.source": "isic2018", "data.size": 256, "data.folds": 5}
    return experiment("isic2018", presets, model="hst_mrf", changes=changes)
