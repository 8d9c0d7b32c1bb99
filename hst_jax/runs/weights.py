"""weights.safetensors: a model's arrays, and all else that prediction needs as metadata."""

import contextlib
import dataclasses
import json
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
import safetensors.numpy
from etils import epath
from flax import traverse_util
from jaxtyping import PyTree

from hst_jax.config.augmentation import Augmentation
from hst_jax.config.plan import Plan
from hst_jax.config.settings import with_tuples
from hst_jax.errors import UserError
from hst_jax.io.writing import replace_file
from hst_jax.runs.cleanup import Cleanup
from hst_jax.runs.folder import Run

FILE_NAME = "weights.safetensors"
FORMAT_VERSION = 2


@dataclasses.dataclass(frozen=True)
class StoredWeights:
    variables: PyTree
    model: dict[str, Any]  # the config's `model` section
    classes: dict[str, Any]  # a ClassMap as JSON
    plan: Plan
    window: tuple[float, ...] = ()
    step: int = 0
    validation_dice: float | None = None
    precision: str = "float32"  # of the activations in training
    flips: tuple[tuple[int, ...], ...] = ()  # each set of axes that training mirrored at once
    reasons: tuple[str, ...] = ()  # for the plan
    volumes: bool = False  # whether it trained on volumes
    pixel_type: str = ""  # of the training pictures as decoded, if known
    cleanup: Cleanup | None = None  # None until one has been chosen
    channel_names: tuple[str, ...] = ()  # of the training files, where each channel had one


def save_weights(path: epath.PathLike, stored: StoredWeights) -> None:
    arrays = {
        "/".join(quote(name, safe="") for name in names): _storable(array)
        for names, array in traverse_util.flatten_dict(stored.variables).items()
    }
    description = {key: value for key, value in vars(stored).items() if key != "variables"}
    description["plan"] = dataclasses.asdict(stored.plan)
    description["cleanup"] = stored.cleanup and dataclasses.asdict(stored.cleanup)
    content = safetensors.numpy.save(
        arrays,
        {"hst_jax": json.dumps({"format_version": FORMAT_VERSION, **description}, sort_keys=True)},
    )
    replace_file(epath.Path(path), content)


def _storable(array: Any) -> np.ndarray:
    """safetensors would write bfloat16, but not read it back as NumPy's."""
    return np.asarray(array, np.float32 if array.dtype == "bfloat16" else None, order="C")


def load_weights(run_or_file: epath.PathLike) -> StoredWeights:
    """Read a run's weights. Only arrays and JSON are parsed: nothing in the file is executed."""
    path = epath.Path(run_or_file).expanduser()
    if path.is_dir():
        path = path / FILE_NAME
    if not path.exists():
        raise UserError(
            f"{path} does not exist. Name a run folder that has passed its first validation, "
            f"or its {FILE_NAME}."
        )
    content = path.read_bytes()
    try:
        arrays = safetensors.numpy.load(content)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged or is no safetensors file ({error}).") from error

    # The library reads metadata only from local files. The header is a length, then JSON.
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    metadata = header.get("__metadata__") or {}
    if "hst_jax" not in metadata:
        raise UserError(f"{path} was not written by hst-jax. Name a run's {FILE_NAME}.")
    description = json.loads(metadata["hst_jax"])
    version = description.pop("format_version")
    if version > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer hst-jax. Upgrade to open it.")
    if version == 1:
        description["plan"] = {"shape": [description.pop("size")] * 2}
        description["flips"] = _flips_of_format_1(Run(path.parent), description)
    description = with_tuples(description) | {"classes": description["classes"]}
    description["plan"] = Plan(**description["plan"])
    description["cleanup"] = (chosen := description.get("cleanup")) and Cleanup(**chosen)
    by_path = {tuple(map(unquote, name.split("/"))): array for name, array in arrays.items()}
    return StoredWeights(traverse_util.unflatten_dict(by_path), **description)


def _flips_of_format_1(run: Run, description: dict[str, Any]) -> tuple[tuple[int, ...], ...]:
    """Only their run knows. Without it, mirroring is safe if there are no classes to mix up."""
    with contextlib.suppress(UserError):
        if run.settings().model["name"] == description["model"]["name"]:
            return run.settings().augment.flips
    return Augmentation().flips if len(description["classes"]["names"]) == 2 else ()
