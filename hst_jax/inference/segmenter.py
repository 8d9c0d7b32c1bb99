"""Stored weights, ready to segment images."""

import dataclasses
import functools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import flax.linen as nn
import jax
import numpy as np
import PIL.Image
from jax.typing import DTypeLike
from jaxtyping import Float, UInt8

from hst_jax import sharding
from hst_jax.config.settings import Settings
from hst_jax.data.class_map import ClassMap
from hst_jax.data.working import slicing_axis, working_levels
from hst_jax.errors import UserError
from hst_jax.inference.network import CompiledNetwork, Forward
from hst_jax.inference.prediction import Prediction, spacing_for
from hst_jax.inference.spilling import spilled
from hst_jax.inference.views import Case, Member, predict_cases
from hst_jax.inference.windows import Slices
from hst_jax.io.cases import in_channel_order
from hst_jax.io.scans import Scan, read_scan, scan_from_array
from hst_jax.io.volumes.files import Source, paths_of
from hst_jax.models.calling import check_fits, class_logits, initial_variables, with_rounded_kernels
from hst_jax.models.registry import build_model, spec_of
from hst_jax.parallel import read_ahead
from hst_jax.runs.cleanup import Cleanup
from hst_jax.runs.weights import StoredWeights, load_weights

PathLike = str | os.PathLike[str]
ImageLike = Source | np.ndarray | PIL.Image.Image


def forward_function(
    stored: StoredWeights, dtype: DTypeLike = np.float32, own: nn.Module | None = None
) -> Forward:
    """From variables and images in [0, 1] to logits: what prediction runs and export writes."""
    classes = ClassMap.from_json(stored.classes).count
    model = build_model(stored.model, classes, dtype, own)
    if own is not None and (given := spec_of(own)) | {"pretrained": ""} != _as_given(stored.model):
        there, here = (spec.get("module", spec) for spec in (stored.model, given))
        raise UserError(f"These weights were trained with\n  {there}\nbut model= is\n  {here}")
    if own is not None:
        shape = stored.plan.input_shape
        wanted = jax.eval_shape(lambda: initial_variables(model, jax.random.key(0), shape))
        check_fits(stored.variables, wanted, "The stored weights")
    return functools.partial(class_logits, model, classes=classes)


def _as_given(spec: dict[str, Any]) -> dict[str, Any]:
    return Settings.from_dict({"model": spec}).model | {"pretrained": ""}


def _members(
    stored: StoredWeights, flips: Sequence[tuple[int, ...]], own: nn.Module | None
) -> list[Member]:
    """The model as it is, and under each flip."""
    model = build_model(stored.model, ClassMap.from_json(stored.classes).count, own=own)
    dtype = sharding.inference_dtype(stored.precision, model)
    network = CompiledNetwork(forward_function(stored, dtype, own), stored.plan, dtype)
    variables = network.place(with_rounded_kernels(model, stored.variables, dtype))

    def logits(windows: Iterable[np.ndarray], flipped: tuple[int, ...]) -> Iterator[np.ndarray]:
        return map(_finite, network.logits(variables, windows, flipped))

    cleanup = stored.cleanup or Cleanup()
    return [
        Member(functools.partial(logits, flipped=axes), stored.plan, network.batch_size, cleanup)
        for axes in ((), *flips)
    ]


def _finite(logits: Float[np.ndarray, "h w k"]) -> Float[np.ndarray, "h w k"]:
    if not np.isfinite(logits).all():
        raise UserError("The model's output is not finite: its weights are damaged. Retrain.")
    return logits


class Segmenter:
    """One model or an ensemble. Its methods take image files or arrays, of any size."""

    def __init__(
        self, members: Sequence[StoredWeights], flips: bool = False, model: nn.Module | None = None
    ) -> None:
        self.classes = ClassMap.from_json(members[0].classes)
        self.window = tuple(members[0].window)
        self.plan = members[0].plan
        self.volumes = members[0].volumes
        self.picture_channels = 0 if self.volumes else len(self.plan.intensity)
        self.cleans_up = any(stored.cleanup not in (None, Cleanup()) for stored in members)
        self.steps = [stored.step for stored in members]
        self.channel_names = members[0].channel_names
        # Those that all trained with, so that each model has the same say.
        self.flips = [x for x in members[0].flips if flips and all(x in m.flips for m in members)]
        self._members = [each for stored in members for each in _members(stored, self.flips, model)]

    def predict(
        self, image: ImageLike, spacing: Sequence[float] | None = None
    ) -> UInt8[np.ndarray, "*shape"]:
        """Class labels at the image's own size; 0 is the background.

        A volume's axes point to the head, the back and the patient's left, in an array that is
        given too. `spacing` has the mm along each axis, in place of a file's.
        """
        return self.inspect(image, spacing).labels

    def inspect(self, image: ImageLike, spacing: Sequence[float] | None = None) -> Prediction:
        """The labels together with probabilities, uncertainty and confidence."""
        return next(self.stream_working([self.working(self.decode(image, spacing))]))

    def stream(
        self, images: Iterable[ImageLike], batch_size: int | None = None
    ) -> Iterator[Prediction]:
        """Predictions in the images' order, with a batch or two in memory at a time."""
        cases = (self.working(self.decode(image)) for image in images)
        # A caller's own generator may be bound to its thread, or fill one array again and again.
        if isinstance(images, Sequence):
            cases = read_ahead(cases, lambda case: math.prod(case.shape))
        return self.stream_working(cases, batch_size)

    def decode(self, image: ImageLike, spacing: Sequence[float] | None = None) -> Scan:
        """Read a file or an array as the training images were read."""
        first = image[0] if isinstance(image, list | tuple) and image else image
        if isinstance(first, str | os.PathLike):
            paths = in_channel_order(paths_of(cast(Source, image)), self.channel_names)
            scan = read_scan(paths, self.window, self.picture_channels)
        else:
            volume = self.volumes and isinstance(image, np.ndarray) and image.ndim > 2
            channels = self.picture_channels
            scan = scan_from_array(image, self.window, volume=volume, picture_channels=channels)
        if spacing is None:
            return scan
        return dataclasses.replace(scan, spacing=spacing_for(scan.shape, spacing))

    def stream_decoded(
        self, scans: Iterable[Scan], batch_size: int | None = None
    ) -> Iterator[Prediction]:
        return self.stream_working(map(self.working, scans), batch_size)

    def working(self, scan: Scan) -> Case:
        """All that the models need of a scan, which may be far larger. Threads may call this."""
        plans = {member.plan for member in self._members}
        axis, *others = {slicing_axis(scan.shape, scan.spacing, plan) for plan in plans}
        if others:
            raise UserError(f"The runs slice {scan.name} along differing axes.\nUse one of them.")
        stacks = {plan: spilled(working_levels(scan, plan)) for plan in plans}
        slices = {plan: Slices(levels, range(len(levels))) for plan, levels in stacks.items()}
        return Case(slices, scan.shape, axis, scan.spacing)

    def stream_working(
        self, cases: Iterable[Case], batch_size: int | None = None
    ) -> Iterator[Prediction]:
        return predict_cases(self._members, self.classes.count, cases, batch_size)


def as_list(paths: PathLike | Sequence[PathLike]) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def load(
    workdir: PathLike | Sequence[PathLike],
    *,
    flips: bool = False,
    cleanup: bool = True,
    model: nn.Module | None = None,
) -> Segmenter:
    """Load a run folder or a weights file. Several make an ensemble of their mean probability.

    With `flips`, probabilities are averaged over the mirror images that all models trained on.
    Without `cleanup`, the labels are plain: no stored threshold, and no component removed.
    `model` is the module of a run that trained one of its own.
    """
    paths = as_list(workdir)
    if not paths:
        raise UserError("Nothing to load: give at least one run folder or weights file.")
    members = [load_weights(path) for path in paths]
    members = members if cleanup else [dataclasses.replace(m, cleanup=None) for m in members]
    traits = [
        {
            "classes": tuple(ClassMap.from_json(each.classes).names),
            "window": tuple(each.window),
            "channels": each.channel_names,
        }
        for each in members
    ]
    for path, own in zip(paths, traits, strict=True):
        for name, value in own.items():
            if value != traits[0][name]:
                raise UserError(
                    f"{paths[0]} and {path} cannot form an ensemble: they differ in {name}, "
                    f"{traits[0][name]} against {value}.\nChoose runs of the same task."
                )
    sharding.enable_compilation_cache()
    return Segmenter(members, flips, model)
