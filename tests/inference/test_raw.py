"""The steps that `export --raw` puts around a network give the labels of `predict`."""

import dataclasses

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy import ndimage

from hst_jax.config.plan import STANDARD, Plan
from hst_jax.data.working import slicing_axis, working_levels
from hst_jax.inference.export_formats import with_raw_steps
from hst_jax.inference.views import Case, Member, predict_cases
from hst_jax.inference.windows import Slices
from hst_jax.io.scans import Scan, scan_from_array
from hst_jax.runs.cleanup import Cleanup
from hst_jax.runs.weights import StoredWeights

onnx, onnxruntime = map(pytest.importorskip, ("onnx", "onnxruntime"))

CT, SHAPE = (-100, 300), (16, 24)
CROPS = {"crops": True}
# The plan's keys, the weights' other fields, and the image's type, range and channels.
KINDS = {
    "photograph": ({}, {}, "uint8", (0, 255), 3),
    "grey": ({}, {"cleanup": Cleanup(0.7)}, "uint8", (0, 255), 1),
    "own range": ({}, {}, "uint16", (700, 3000), 1),
    "fractions": ({}, {}, "float32", (0.2, 0.7), 3),
    "window": ({}, {"window": CT}, "float32", (-300, 500), 1),
    "standard": ({"intensity": (STANDARD,) * 3, **CROPS}, {}, "uint8", (-900, 700), 3),
    "colour as grey": ({"intensity": (STANDARD,), "zoom": 0.7, **CROPS}, {}, "uint8", (0, 255), 3),
    "spaced": ({"intensity": (CT,), "spacing": (1, 0.6), **CROPS}, {}, "int16", (-300, 500), 1),
    "shown volume": ({"context": 1}, {"volumes": True}, "float32", (0, 900), 1),
    "volume": (
        {"intensity": (STANDARD, CT), "spacing": (1, 0.6), "axis": 2, "context": 2, **CROPS},
        {"volumes": True, "cleanup": Cleanup(0.3)},
        *("float32", (-300, 500), 2),
    ),
}


def linear_network(plan, outputs):
    """In NumPy and in ONNX. Each place has its own bias, so that a misplaced window shows."""
    random = np.random.default_rng(0)
    weights = random.normal(0, 6, (plan.input_shape[-1], outputs)).astype(np.float32)
    bias = np.float32(random.normal(size=(*SHAPE, outputs)) - weights.sum(0) / 2)
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 21]> net (float[] images) => (float[] logits) {
        product = MatMul(images, weights)
        logits = Add(product, bias) }"""
    )
    arrays = {"weights": weights, "bias": bias}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in arrays.items())
    return model, lambda windows: (window @ weights + bias for window in windows)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=6, phases=[Phase.generate])
@given(height=st.integers(9, 70), width=st.integers(9, 70), classes=st.sampled_from([2, 4]))
def test_labels_are_those_of_predict(kind, height, width, classes):
    keys, fields, dtype, (low, high), channels = KINDS[kind]
    plan = Plan(shape=SHAPE, **keys)
    stored = StoredWeights({}, {}, {"names": "abcd"[:classes]}, plan, **fields)
    model, network = linear_network(plan, 1 if classes == 2 else classes)
    file = with_raw_steps(model, stored, dtype)
    onnx.checker.check_model(file, full_check=True)

    noise = np.random.default_rng(height).normal(size=(4, height, width, channels))
    field = ndimage.gaussian_filter(noise, (0, 1, 1, 0))
    values = low + (high - low) * (field - field.min()) / np.ptp(field)
    image = (values.clip(0, 255) if dtype == "uint8" else values).astype(dtype)
    image = image if stored.volumes else image[0]
    scan = Scan("", image) if stored.volumes else scan_from_array(image, stored.window)
    inputs = {"image": image}
    if plan.spacing and height % 2:
        inputs["spacing"] = np.array([2.9, 0.83, 1.21][-len(scan.shape) :])
        scan = dataclasses.replace(scan, spacing=tuple(inputs["spacing"]))

    levels = working_levels(scan, plan)
    case = Case(
        {plan: Slices(levels, range(len(levels)))},
        scan.shape,
        slicing_axis(scan.shape, scan.spacing, plan),
    )
    member = Member(network, plan, 1, stored.cleanup or Cleanup())
    expected = next(predict_cases([member], classes, [case])).labels
    (labels,) = onnxruntime.InferenceSession(file.SerializeToString()).run(None, inputs)
    assert labels.dtype == np.uint8
    assert len(np.unique(expected)) > 1
    assert np.count_nonzero(labels != expected) <= 1 + labels.size // 1000
