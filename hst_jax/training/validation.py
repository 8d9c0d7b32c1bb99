"""Scoring the validation images as `eval.py` would, and keeping the best weights."""

import functools
import time
from collections.abc import Iterator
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
from hst_jax.data.prepare import PreparedSplit
from hst_jax.data.working import as_slices, in_plane, slicing_axis
from hst_jax.errors import UserError
from hst_jax.inference.network import CompiledNetwork
from hst_jax.inference.prediction import Prediction
from hst_jax.inference.views import Case, Member, predict_cases
from hst_jax.inference.windows import Slices, window_count
from hst_jax.io.cases import channel_names
from hst_jax.labels import IGNORE
from hst_jax.models import hub
from hst_jax.models.base import SegmentationModel
from hst_jax.models.calling import class_logits
from hst_jax.runs.weights import FILE_NAME, StoredWeights, load_weights, save_weights
from hst_jax.training.cleanup import add_cleanup
from hst_jax.training.state import TrainState
from hst_jax.training.step import Trainer

Scored = tuple[int, range]  # a case, and which of its slices

_TIMED_CASES = 4
_TIMED_SLICES = 16


class Validator:
    def __init__(
        self,
        trainer: Trainer,
        settings: Settings,
        source: PreparedSplit,
        classes: ClassMap,
        folder: epath.Path,
    ) -> None:
        self._trainer = trainer
        self.settings = settings
        self._plan = settings.full_plan
        self._source = source
        self._classes = classes
        self._path = folder / FILE_NAME
        self._fullest: dict[int, int] = {}
        self._volumes = len(source.samples[0].shape) == 3
        self._pixel_type = "" if self._volumes else source.samples[0].scan().values.dtype.name
        names = {channel_names(sample.source) for sample in source.samples}
        self._channel_names = names.pop() if len(names) == 1 else ()

        model = trainer.model
        dtype = sharding.inference_dtype(sharding.dtype_of(model), model)
        if isinstance(model, SegmentationModel):
            model = model.clone(dtype=dtype, remat=False)
        forward = functools.partial(class_logits, model, classes=classes.count)
        self._network = CompiledNetwork(forward, self._plan, dtype)
        if not isinstance(model, SegmentationModel):  # so that wrong outputs show at once
            images = jax.ShapeDtypeStruct((1, *self._plan.input_shape), np.float32)
            jax.eval_shape(forward, trainer.abstract_state.variables, images)
        # The file is the record of the best score: it may be newer than the last checkpoint.
        self.best = hosts.gather(self._stored_score() if hosts.is_leader() else None)[0]
        # Version 0.1.0 stored a score to which a rightly absent class had added 1.
        lacks_a_class = not all(all(sample.class_pixels[1:]) for sample in source.samples)
        self._rescore = self.best is not None and lacks_a_class

    def validate(self, step: int, state: TrainState) -> float:
        if self._rescore:
            self._rescore, self.best = False, self._mean_dice(load_weights(self._path).variables)
        variables = _whole(state)
        dice = self._mean_dice(variables)
        if self.best is None or dice >= self.best:
            self.best = dice
            self._save(step, variables, dice)
        return dice

    def cost(self, state: TrainState) -> tuple[float, int]:
        """The seconds that a validation takes, judged by a few slices, and all of its slices."""
        variables, scored = _whole(state), self._scored_slices()
        share = scored[:: jax.process_count()]
        few = [(case, indices[:_TIMED_SLICES]) for case, indices in share[:_TIMED_CASES]]
        list(self._scores(variables, [(few[0][0], few[0][1][:1])]))  # compiles
        started = time.monotonic()
        list(self._scores(variables, few))
        seconds = (time.monotonic() - started) * self._windows(share) / self._windows(few)
        return seconds, sum(len(indices) for _, indices in scored)

    def choose_cleanup(self) -> None:
        """For the best weights, unless they have one."""

        def whole(variables: Any, cases: range) -> Iterator[tuple[Prediction, np.ndarray]]:
            scored = [(case, range(len(self._source.levels(case)))) for case in cases]
            return self._predictions(variables, scored)

        stride = self.settings.train.validation_stride
        add_cleanup(self._path, range(0, len(self._source), stride), whole)

    def _scored_slices(self) -> list[Scored]:
        """Every so many pictures, or slices of each volume."""
        stride, cases = self.settings.train.validation_stride, range(len(self._source))
        if not self._volumes:
            return [(case, range(1)) for case in cases[::stride]]
        firsts = (self._fullest_slice(case) % stride if stride > 1 else 0 for case in cases)
        return [(n, range(i, len(self._source.levels(n)), stride)) for n, i in enumerate(firsts)]

    def _fullest_slice(self, case: int) -> int:
        """It is always scored, or a small lesion might never be."""
        if case not in self._fullest:
            truth = as_slices(self._source.truth(case), self._axis(case))
            self._fullest[case] = int(((truth > 0) & (truth != IGNORE)).sum((1, 2)).argmax())
        return self._fullest[case]

    def _axis(self, case: int) -> int:
        sample = self._source.samples[case]
        return slicing_axis(sample.shape, sample.spacing(), self._plan)

    def _windows(self, scored: list[Scored]) -> int:
        levels = self._source.levels
        return sum(len(indices) * window_count(levels(n), self._plan) for n, indices in scored)

    def _mean_dice(self, variables: Any) -> float:
        share = self._scored_slices()[jax.process_index() :: jax.process_count()]
        scores = hosts.gather(list(self._scores(variables, share)))
        return metrics.mean_over_cases(np.sort(np.concatenate(scores)), default=0.0)

    def _scores(self, variables: Any, scored: list[Scored]) -> Iterator[float]:
        for prediction, truth in self._predictions(variables, scored):
            classes = range(1, self._classes.count)
            yield metrics.dice(prediction.labels, truth, classes=classes, ignore=IGNORE)

    def _predictions(
        self, variables: Any, scored: list[Scored]
    ) -> Iterator[tuple[Prediction, np.ndarray]]:
        source, plan = self._source, self._plan
        network = functools.partial(self._network.logits, self._network.place(variables))
        cases = (
            Case(
                {plan: Slices(source.levels(case), indices)},
                (len(indices), *in_plane(source.samples[case].shape, self._axis(case)).tolist()),
            )
            for case, indices in scored
        )
        members = [Member(network, plan, self._network.batch_size)]
        predictions = predict_cases(members, self._classes.count, cases)
        for (case, indices), prediction in zip(scored, predictions, strict=True):
            yield prediction, as_slices(source.truth(case), self._axis(case))[indices]

    def _save(self, step: int, variables: Any, dice: float) -> None:
        source = self.settings.model["pretrained"]  # weights are shared, so they hold no path
        source = source if hub.is_name(source) else PurePath(source).name
        stored = StoredWeights(
            variables=jax.device_get(variables),
            model=self.settings.model | {"pretrained": source},
            classes=self._classes.to_json(),
            plan=self._plan,
            window=self.settings.data.window,
            step=step,
            validation_dice=dice,
            precision=sharding.dtype_of(self._trainer.model).name,
            flips=self.settings.augment.flips,
            reasons=self.settings.reasons,
            volumes=self._volumes,
            pixel_type=self._pixel_type,
            channel_names=self._channel_names,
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


def _whole(state: TrainState) -> Any:
    """The variables, where this host can reach all of them."""
    if jax.process_count() == 1:
        return state.variables
    return multihost_utils.process_allgather(state.variables, tiled=True)
