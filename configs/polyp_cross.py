"""The polyp cross-study: one training set and five test sets (HST-MRF's table 2)."""

from ml_collections import ConfigDict

from hst_jax.config.experiment import experiment


def get_config(presets: str = "") -> ConfigDict:
    changes = {"data.source": "polyp_cross", "data.size": 384}
    return experiment("polyp_cross", presets, model="hst_mrf", changes=changes)
