"""Polyps in Kvasir-SEG, on its authors' 880/120 split (HST-MRF's table 1)."""

from ml_collections import ConfigDict

from hst_jax.config.experiment import experiment


def get_config(presets: str = "") -> ConfigDict:
    changes = {"data.source": "kvasir", "data.size": 512}
    return experiment("kvasir", presets, model="hst_mrf", changes=changes)
