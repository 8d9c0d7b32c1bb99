"""Polyps in CVC-ClinicDB (HST-MRF's table 1), split by video unless `paper_split` is given."""

from ml_collections import ConfigDict

from hst_jax.config.experiment import experiment


def get_config(presets: str = "") -> ConfigDict:
    changes = {"data.source": "clinicdb", "data.size": 384}
    return experiment("clinicdb", presets, model="hst_mrf", changes=changes)
