"""Stored weights, ready to segment images."""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import PIL.Image
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from hst_jax import sharding
from hst_jax.config.settings import Settings
from hst_jax.data.class_map import ClassMap
from hst_jax.errors import UserError
from hst_jax.inference.prediction import Prediction
from hst_jax.io.images import image_from_array, read_image, to_working_size
from hst_jax.models.calling import check_fits, class_logits, initial_variables
from hst_jax.models.registry import build_model, spec_of
from hst_jax.ops.platforms import inference_options, tuned_for
from hst_jax.runs.weights import StoredWeights, load_weights

PathLike = str | os.PathLike[str]
ImageLike = PathLike | np.ndarray | PIL.Image.Image
Image = Float[np.ndarray, "H W 3"]
Forward = Callable[[Any, Float[Array, "b s s 3"]], Float[Array, "b s s k"]]

_FLIPS = ((), (0,), (1,), (0, 1))  # the axes of an image to reverse
# What an accelerator runs at once: enough to keep it busy, and small beside a 10 GB card.
_PIXELS_AT_ONCE = 2**20
_MOST_IMAGES_AT_ONCE = 16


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
        shape = (stored.size, stored.size, 3)
        wanted = jax.eval_shape(lambda: initial_variables(model, jax.random.key(0), shape))
        check_fits(stored.variables, wanted, "The stored weights")
    return functools.partial(class_logits, model, classes=classes)


def _as_given(spec: dict[str, Any]) -> dict[str, Any]:
    return Settings.from_dict({"model": spec}).model | {"pretrained": ""}


def images_a_device(size: int) -> int:
    """A CPU gains nothing from a batch, and would pay for one that is only partly filled."""
    if jax.default_backend() == "cpu":
        return 1
    return min(max(_PIXELS_AT_ONCE // size**2, 1), _MOST_IMAGES_AT_ONCE)


class _Member:
    """One model, on each of this host's devices.

    A device always runs the same number of images. Kernels for other batch shapes round
    differently, which would let a mask depend on the batch size or the device count.
    """

    def __init__(self, stored: StoredWeights, own: nn.Module | None) -> None:
        self._mesh = mesh = sharding.local_mesh()
        whole, self._split = sharding.replicated(mesh), sharding.batch_sharding(mesh)
        self.size = stored.size
        self.batch_size = mesh.size * images_a_device(stored.size)
        self._dtype = sharding.inference_dtype(stored.precision)
        self._variables = jax.device_put(stored.variables, whole)
        self._forward = jax.jit(
            jax.shard_map(
                forward_function(stored, self._dtype, own),
                mesh=mesh,
                in_specs=(whole.spec, self._split.spec),
                out_specs=self._split.spec,
                check_vma=False,
            ),
            compiler_options=inference_options(mesh),
        )

    def logits(self, images: Float[np.ndarray, "b s s 3"]) -> Float[np.ndarray, "b s s k"]:
        padded = np.pad(images, [(0, -len(images) % self.batch_size), (0, 0), (0, 0), (0, 0)])
        with sharding.products_in(self._dtype), tuned_for(self._mesh):
            pending = [
                self._forward(self._variables, jax.device_put(part, self._split))
                for part in np.split(padded, len(padded) // self.batch_size)
            ]
        logits = np.concatenate(jax.device_get(pending))[: len(images)]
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
        self.steps = [stored.step for stored in members]
        self._members = [_Member(stored, model) for stored in members]
        self._flips = _FLIPS if flips else _FLIPS[:1]

    def predict(self, image: ImageLike) -> UInt8[np.ndarray, "H W"]:
        """Class labels at the image's own size; 0 is the background."""
        return self.inspect(image).labels

    def inspect(self, image: ImageLike) -> Prediction:
        """The labels together with probabilities, uncertainty and confidence."""
        return next(self.stream([image]))

    def stream(
        self, images: Iterable[ImageLike], batch_size: int | None = None
    ) -> Iterator[Prediction]:
        """Predictions in the images' order, with one batch in memory at a time."""
        return self.stream_decoded(map(self.decode, images), batch_size)

    def decode(self, image: ImageLike) -> Image:
        """Read a file or an array as the training images were read."""
        if isinstance(image, str | os.PathLike):
            return read_image(image, self.window)
        return image_from_array(image, self.window)

    def stream_decoded(
        self, images: Iterable[Image], batch_size: int | None = None
    ) -> Iterator[Prediction]:
        if batch_size is None:
            batch_size = max(8, *(member.batch_size for member in self._members))
        if batch_size < 1:
            raise UserError(f"The batch size must be at least 1, not {batch_size}.")
        # Only working-size copies wait for the batch to fill: the images themselves may be huge.
        sizes = {member.size for member in self._members}
        resized = (
            (image.shape[:2], {size: to_working_size(image, size) for size in sizes})
            for image in images
        )
        while batch := list(itertools.islice(resized, batch_size)):
            views = collections.defaultdict(list)
            for member, axes in itertools.product(self._members, self._flips):
                flipped = np.stack([np.flip(copies[member.size], axes) for _, copies in batch])
                for slot, logits in enumerate(member.logits(flipped)):
                    views[slot].append(np.flip(logits, axes))
            for slot, (shape, _) in enumerate(batch):
                yield Prediction(views[slot], shape)


def as_list(paths: PathLike | Sequence[PathLike]) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def load(
    workdir: PathLike | Sequence[PathLike], *, flips: bool = False, model: nn.Module | None = None
) -> Segmenter:
    """Load a run folder or a weights file. Several make an ensemble of their mean probability.

    With `flips`, each model's probabilities are averaged over the image's four mirror images.
    `model` is the module of a run that trained one of its own.
    """
    paths = as_list(workdir)
    if not paths:
        raise UserError("Nothing to load: give at least one run folder or weights file.")
    members = [load_weights(path) for path in paths]
    traits = [
        {"classes": tuple(ClassMap.from_json(each.classes).names), "window": tuple(each.window)}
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
