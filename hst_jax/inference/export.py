"""Write a model for other runtimes, and check the file against the JAX model."""

import contextlib
import dataclasses
import functools
import importlib.util
import json
import logging
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from etils import epath
from jaxtyping import Array, Float

from hst_jax.data.class_map import ClassMap
from hst_jax.errors import UserError, unknown_name
from hst_jax.inference.segmenter import PathLike, forward_function
from hst_jax.io.output_folder import OutputFolder, free_name
from hst_jax.ops.platforms import inference_options
from hst_jax.runs.weights import StoredWeights, load_weights
from hst_jax.sharding import local_mesh

Images = Float[np.ndarray, "b s s 3"]
Model = Callable[[Float[Array, "b s s 3"]], Float[Array, "b s s k"]]
Runner = Callable[[Images], Float[np.ndarray, "b s s k"]]

TOLERANCE = 1e-3  # of a logit, relative to the largest where that is above 1
_MAX_WEIGHT_BYTES = 2 * 10**9  # both formats are one buffer of at most 2 GiB


@dataclasses.dataclass(frozen=True)
class Exported:
    path: epath.Path
    size: int
    class_names: tuple[str, ...]
    largest_difference: float  # between the file's logits and JAX's


def export(
    workdir: PathLike, out: PathLike, format: str = "onnx", *, model: nn.Module | None = None
) -> Exported:
    """Write one self-contained file that maps images to logits, for any batch size.

    The input is float32 (batch, size, size, 3), RGB in [0, 1]. Nothing is written unless the file's
    output agrees with the JAX model's. `model` is the module of a run that trained one of its own.
    """
    if format not in _FORMATS:
        raise unknown_name("format", format, _FORMATS)
    path = epath.Path(out).expanduser()
    if path.is_dir() or path.suffix == ".safetensors":
        raise UserError(f"{path} is a folder or a weights file.\nUse --out=model.{format}.")
    folder = OutputFolder(path.parent, instead=str(free_name(path, path.suffix)))
    folder.check([path.name])
    stored = load_weights(workdir)
    weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(stored.variables))
    if weight_bytes > _MAX_WEIGHT_BYTES:
        raise UserError(f"The weights take {weight_bytes / 1e9:.1f} GB; one file holds 2 GB.")

    forward = forward_function(stored, own=model)
    write, open_runner = _FORMATS[format]
    # Accelerators would otherwise round the reference's matrix products to 16 bits.
    with jax.default_matmul_precision("highest"):
        content = write(functools.partial(forward, jax.device_put(stored.variables)), stored)
        reference = functools.partial(_jit(forward), stored.variables)
        difference = _check(open_runner(content), reference, stored.size)
    with folder:
        folder.write(path.name, content)
    return Exported(path, stored.size, tuple(ClassMap.from_json(stored.classes).names), difference)


def _jit(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(function, compiler_options=inference_options(local_mesh()))


def _check(exported: Runner, reference: Runner, size: int) -> float:
    """The largest difference of logits, at two batch sizes so that the batch is seen to be free."""
    random = np.random.default_rng(0)
    # Blobs as well as noise: noise alone looks the same everywhere, and would hide a wrong shift.
    blobs = jax.image.resize(random.random((2, 6, 6, 3), np.float32), (2, size, size, 3), "linear")
    images = 0.8 * np.asarray(blobs) + 0.2 * random.random(blobs.shape, np.float32)
    expected = np.concatenate([reference(image[None]) for image in images])
    difference = np.max([np.abs(exported(images[:n]) - expected[:n]).max() for n in (1, 2)])
    if not difference <= TOLERANCE * max(1, np.abs(expected).max()):
        raise UserError(
            f"The exported model's logits differ from JAX's by up to {difference:.3g}, so nothing "
            "was written.\nTry the other format, or the package versions of requirements.txt."
        )
    return float(difference)


def _write_stablehlo(model: Model, stored: StoredWeights) -> bytes:
    shape = jax.export.symbolic_shape(f"batch, {stored.size}, {stored.size}, 3")
    exporter = jax.export.export(jax.jit(model), platforms=("cpu", "cuda", "tpu"))
    # Each operation names its source file, by default with all the folders above it.
    option = "jax_hlo_source_file_canonicalization_regex"
    before = getattr(jax.config, option)
    jax.config.update(option, ".*/")
    try:
        return bytes(exporter(jax.ShapeDtypeStruct(shape, np.float32)).serialize())
    finally:
        jax.config.update(option, before)


def _open_stablehlo(content: bytes) -> Runner:
    call = _jit(jax.export.deserialize(bytearray(content)).call)
    return lambda images: np.asarray(call(images))


def _write_onnx(model: Model, stored: StoredWeights) -> bytes:
    if not all(map(importlib.util.find_spec, ("jax2onnx", "onnxruntime"))):
        raise UserError(
            "ONNX export needs an extra.\nIn the repository, run: pip install '.[onnx]'"
        )
    with _quiet_libraries():
        import jax2onnx

        graph = jax2onnx.to_onnx(
            lambda images: model(images),
            inputs=[("batch", stored.size, stored.size, 3)],
            model_name="hst_jax",
            input_names=["images"],
            output_names=["logits"],
        )
    # These optional shape hints are stale where the converter has removed transposes.
    del graph.graph.value_info[:]
    names = ClassMap.from_json(stored.classes).names
    for key, value in {"class_names": names, "size": stored.size, "window": stored.window}.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    return graph.SerializeToString()


def _open_onnx(content: bytes) -> Runner:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return lambda images: session.run(["logits"], {"images": images})[0]


@contextlib.contextmanager
def _quiet_libraries() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


_FORMATS = {"onnx": (_write_onnx, _open_onnx), "stablehlo": (_write_stablehlo, _open_stablehlo)}
