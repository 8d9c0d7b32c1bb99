"""A model as the bytes of an ONNX or a StableHLO file, and those bytes run."""

import contextlib
import dataclasses
import importlib.util
import json
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hst_jax.errors import UserError
from hst_jax.inference.network import jit_for_inference
from hst_jax.inference.raw import RawModel
from hst_jax.runs.cleanup import Cleanup
from hst_jax.runs.weights import StoredWeights

Model = Callable[[Float[Array, "b h w c"]], Float[Array, "b h w k"]]
Runner = Callable[..., np.ndarray]  # from the inputs, by name, to the output

_LINEAR_LAYER = re.compile(rb"(\w+)(\w),\2(\w)->\1\3")


def raw_shape(stored: StoredWeights) -> tuple[int | str, ...]:
    """Of the input `image`. A picture's C is 1 or 3."""
    count = len(stored.plan.intensity)
    if stored.volumes:
        return "D", "H", "W", count or 1
    return "H", "W", "C" if count in (0, 1, 3) else count


def takes_spacing(stored: StoredWeights) -> bool:
    return stored.plan.crops and bool(stored.plan.spacing)


def _write_stablehlo(model: Model, stored: StoredWeights, dtype: str = "") -> bytes:
    """With a `dtype`, the file takes raw images of that type."""
    if dtype and stored.plan.crops:
        raise UserError("This run predicts by windows, which --raw holds only with --format=onnx.")
    shape = raw_shape(stored) if dtype else ("batch", *stored.plan.input_shape)
    given = jax.ShapeDtypeStruct(
        jax.export.symbolic_shape(", ".join(map(str, shape))), dtype or np.float32
    )
    function = RawModel(jnp, model, jax.lax.map, stored).labels if dtype else model
    exporter = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))
    # Each operation names its source file, by default with all the folders above it.
    option = "jax_hlo_source_file_canonicalization_regex"
    before = getattr(jax.config, option)
    jax.config.update(option, ".*/")
    try:
        return bytes(exporter(given).serialize())
    finally:
        jax.config.update(option, before)


def _open_stablehlo(content: bytes) -> Runner:
    exported = jax.export.deserialize(bytearray(content))
    call = jit_for_inference(exported.call)
    return lambda **inputs: np.asarray(call(*inputs.values()))


def _write_onnx(model: Model, stored: StoredWeights, dtype: str = "") -> bytes:
    if not all(map(importlib.util.find_spec, ("jax2onnx", "onnxruntime"))):
        raise UserError(
            "ONNX export needs an extra.\nIn the repository, run: pip install '.[onnx]'"
        )
    with _quiet_libraries():
        import jax2onnx

        file = jax2onnx.to_onnx(
            lambda images: model(images),
            inputs=[(1 if dtype else "batch", *stored.plan.input_shape)],
            model_name="hst_jax",
            input_names=["images"],
            output_names=["logits"],
        )
    # These optional shape hints are stale where the converter has removed transposes.
    del file.graph.value_info[:]
    for node in file.graph.node:
        # ONNX Runtime packs the weights of a MatMul once, and those of an Einsum at every call.
        if node.op_type == "Einsum" and _LINEAR_LAYER.fullmatch(node.attribute[0].s):
            node.op_type = "MatMul"
            del node.attribute[:]
    if dtype:
        file = with_raw_steps(file, stored, dtype)
    spacing = stored.plan.spacing if takes_spacing(stored) else ()
    for key, value in {
        "class_names": stored.classes["names"],
        "size": max(stored.plan.shape),
        "window": stored.window,
        "plan": dataclasses.asdict(stored.plan) | {"spacing": spacing},
        "cleanup": dataclasses.asdict(stored.cleanup or Cleanup()),
    }.items():
        file.metadata_props.add(key=key, value=json.dumps(value))
    return file.SerializeToString()


def with_raw_steps(network: Any, stored: StoredWeights, dtype: str) -> Any:
    """From one ONNX model to another."""
    from hst_jax.inference.onnx_arrays import Graph

    graph, (*axes, channels) = Graph(network), raw_shape(stored)
    inputs = [graph.input("image", dtype, [*axes, channels])]
    if takes_spacing(stored):
        inputs.append(graph.input("spacing", np.float64, [len(axes)], default=[0] * len(axes)))
    labels = RawModel(graph, graph.network, graph.map, stored).labels(*inputs)
    return graph.finish("labels", labels, axes)


def _open_onnx(content: bytes) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # it warns of an input that has a default
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return lambda **inputs: session.run(None, inputs)[0]


@contextlib.contextmanager
def _quiet_libraries() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


FORMATS = {"onnx": (_write_onnx, _open_onnx), "stablehlo": (_write_stablehlo, _open_stablehlo)}
