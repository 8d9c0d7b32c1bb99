"""Your own images: give their folder or manifest as `data.root`."""

from ml_collections import ConfigDict

from hst_jax.config.experiment import experiment


def get_config(presets: str = "") -> ConfigDict:
    changes = {"data.source": "folder"}
    return experiment("custom", presets, model="best", changes=changes, size="auto")
