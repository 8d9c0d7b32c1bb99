"""Finding and reading a file of pretrained weights. Each encoder knows what is in its own."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp  # noqa: F401  (teaches NumPy bfloat16, in which weights may be stored)
import numpy as np
import safetensors.numpy
from jaxtyping import Shaped

from hst_jax.errors import UserError
from hst_jax.models import hub

ParamPath = tuple[str, ...]


class Pretrained(NamedTuple):
    arrays: dict[ParamPath, np.ndarray]
    used: int  # of the file's tensors
    unused_blocks: list[str]


def locate(source: str) -> Path:
    """The file that `model.pretrained` names, downloaded if it must be."""
    path = Path(source).expanduser()
    if path.is_dir():
        path /= hub.FILE_NAME
    elif not path.exists() and path.suffix != ".safetensors" and hub.is_name(source):
        path = hub.download(source)
    if not path.is_file():
        raise UserError(f"model.pretrained: there is no file {path}.")
    return path


def read_tensors(source: str) -> dict[str, np.ndarray]:
    path = locate(source)
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(
            f"model.pretrained: {path} is no whole safetensors file ({error})."
        ) from error


def refuse_misfits(
    source: str,
    tensors: Mapping[str, np.ndarray],
    needed: Mapping[str, tuple[int, ...] | None],
    wanted: str,
) -> None:
    """`needed` has each tensor's shape, or None for one that must not be there."""
    problems = []
    for name, shape in needed.items():
        if name not in tensors:
            problems.append(f"  {name} is missing")
        elif (found := tensors[name].shape) != shape:
            problems.append(f"  {name} has shape {found}, but the model needs {shape or 'none'}")
    if problems:
        raise UserError(
            "\n".join(
                [f"{source} does not fit the model in {len(problems)} tensors:", *problems[:5]]
            )
            + f"\nGive {wanted}, or set --config.model.pretrained= to start from random weights."
        )


def with_colours(
    kernel: Shaped[np.ndarray, "o 3 y x"], channels: int
) -> Shaped[np.ndarray, "o {channels} y x"]:
    """Shared out evenly, so that a grey picture gives the same tokens in any number of channels."""
    if channels == 3:
        return kernel
    return np.repeat(kernel.sum(1, keepdims=True) / channels, channels, 1)
