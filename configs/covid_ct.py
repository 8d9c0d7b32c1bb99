"""COVID-19 lesions in CT (the second paper), split by scan unless `paper_split` is given."""

from ml_collections import ConfigDict

from hst_jax.config.augmentation import CHEST_CT
from hst_jax.config.experiment import experiment


def get_config(presets: str = "") -> ConfigDict:
    changes = {"data.source": "covid_ct", "data.size": 512, **CHEST_CT}
    return experiment("covid_ct", presets, model="mt_unet", changes=changes)
