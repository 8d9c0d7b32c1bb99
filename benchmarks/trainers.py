"""A config's Trainer, without its data."""

from collections.abc import Sequence

from jax.sharding import Mesh

import hst_jax
from hst_jax.config.settings import Settings
from hst_jax.training.recipe import make_trainer
from hst_jax.training.step import Trainer


def trainer_for(spec: str, overrides: Sequence[str], mesh: Mesh) -> tuple[Trainer, Settings]:
    config = hst_jax.get_config(spec, overrides)
    config.train.steps = config.train.steps or 1000  # only the schedule's constants depend on it
    settings = Settings.from_dict(config.to_dict())
    return make_trainer(settings, 2, mesh), settings
