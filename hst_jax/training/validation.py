"""Scoring the validation images as `eval.py` would, and keeping the best weights."""

from pathlib import PurePath
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils

from hst_jax import hosts, metrics, sharding
from hst_jax.config.settings import Settings
from hst_jax.console import say
from hst_jax.data.class_map import ClassMap
from hst_jax.errors import UserError
from hst_jax.inference.masks import labels_from_logits
from hst_jax.labels import IGNORE
from hst_jax.models import hub
from hst_jax.models.base import SegmentationModel
from hst_jax.models.calling import class_logits
from hst_jax.ops.levels import with_channels
from hst_jax.ops.platforms import inference_options, tuned_for
from hst_jax.runs.weights import FILE_NAME, StoredWeights, load_weights, save_weights
from hst_jax.training.state import TrainState
from hst_jax.training.step import Trainer


class Validator:
    def __init__(
        self,
        trainer: Trainer,
        settings: Settings,
        source: Any,
        classes: ClassMap,
        folder: epath.Path,
    ) -> None:
        self.batch_size = settings.train.batch_size
        self._trainer = trainer
        self._settings = settings
        self._source = source
        self._classes = classes
        self._path = folder / FILE_NAME
        self._forward = jax.jit(
            self._logits,
            out_shardings=sharding.batch_sharding(trainer.mesh),
            compiler_options=inference_options(trainer.mesh),
        )
        if not isinstance(trainer.model, SegmentationModel):  # so that wrong outputs show at once
            images = trainer.abstract_batch(trainer.mesh.size)["image"]
            self._forward.eval_shape(trainer.abstract_state.variables, images)
        # The file is the record of the best score: it may be newer than the last checkpoint.
        self.best = hosts.gather(self._stored_score() if hosts.is_leader() else None)[0]
        # Version 0.1.0 stored a score to which a rightly absent class had added 1.
        self._rescore = self.best is not None and not all(
            np.isin(range(1, classes.count), source[i]["mask"]).all() for i in range(len(source))
        )

    def validate(self, step: int, state: TrainState) -> float:
        if self._rescore:
            self._rescore, stored = False, load_weights(self._path).variables
            shardings = jax.tree.map(lambda leaf: leaf.sharding, state.variables)
            self.best = self._mean_dice(jax.device_put(stored, shardings))
        dice = self._mean_dice(state.variables)
        if self.best is None or dice >= self.best:
            self.best = dice
            self._save(step, state, dice)
        return dice

    def _logits(self, variables: Any, images: jax.Array) -> jax.Array:
        variables = jax.lax.with_sharding_constraint(
            variables, sharding.replicated(self._trainer.mesh)
        )
        model = self._trainer.model
        dtype = sharding.inference_dtype(sharding.dtype_of(model))
        if isinstance(model, SegmentationModel):
            model = model.clone(dtype=dtype, remat=False)
        with sharding.products_in(dtype), tuned_for(self._trainer.mesh):
            return class_logits(model, variables, with_channels(images, 3), self._classes.count)

    def _mean_dice(self, variables: Any) -> float:
        count, batch_size = len(self._source), self.batch_size
        classes, scores = range(1, self._classes.count), []
        for start in range(0, count, batch_size):
            # The last batch is filled with repeats, which are not scored.
            indices = [start + slot for slot in sharding.host_slots(batch_size)]
            records = [self._source[min(index, count - 1)] for index in indices]
            images = np.stack([record["image"] for record in records])
            images = sharding.place_batch(self._trainer.mesh, images)
            logits = sharding.host_rows(self._forward(variables, images))
            for index, record, image_logits in zip(indices, records, logits, strict=True):
                if index < count:
                    labels = labels_from_logits(image_logits, record["mask"].shape)
                    scores.append(
                        metrics.dice(labels, record["mask"], classes=classes, ignore=IGNORE)
                    )
        return metrics.mean_over_cases(np.concatenate(hosts.gather(scores)), default=0.0)

    def _save(self, step: int, state: TrainState, dice: float) -> None:
        source = self._settings.model["pretrained"]  # weights are shared, so they hold no path
        source = source if hub.is_name(source) else PurePath(source).name
        stored = StoredWeights(
            variables=multihost_utils.process_allgather(state.variables, tiled=True),
            model=self._settings.model | {"pretrained": source},
            classes=self._classes.to_json(),
            size=self._settings.data.size,
            window=self._settings.data.window,
            step=step,
            validation_dice=dice,
            precision=sharding.dtype_of(self._trainer.model).name,
        )
        with hosts.together():
            if hosts.is_leader():
                save_weights(self._path, stored)

    def _stored_score(self) -> float | None:
        if not self._path.exists():
            return None
        try:
            return load_weights(self._path).validation_dice
        except UserError as error:
            say(f"{error} The next validation replaces it.")
            return None
