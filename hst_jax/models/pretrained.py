"""Finding and reading a file of pretrained weights. Each encoder knows what is in its own."""

from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp  # noqa: F401  (teaches NumPy bfloat16, in which weights may be stored)
import numpy as np
import safetensors.numpy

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
