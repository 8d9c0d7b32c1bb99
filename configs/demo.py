"""A small HST-MRF on generated lesion images. It needs no download."""

from ml_collections import ConfigDict

from hst_jax.config.experiment import experiment


def get_config(presets: str = "") -> ConfigDict:
    changes = {"data.source": "synthetic"}
    return experiment("demo", presets, model="hst_mrf", changes=changes, size="demo")
