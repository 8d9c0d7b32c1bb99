"""The few of NumPy's functions that `raw.py` uses, as nodes of an ONNX graph.

Unlike in JAX, a length here may depend on an input's value, as a working size does on a spacing.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


def _operator(name: str, reflected: bool = False) -> Callable[["Tensor", Any], "Tensor"]:
    return lambda x, y: x.graph.binary(name, *((y, x) if reflected else (x, y)))


class Tensor:
    def __init__(self, graph: "Graph", name: str, dtype: Any) -> None:
        self.graph, self.name, self.dtype = graph, name, np.dtype(dtype)

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __and__ = _operator("Div"), _operator("And")
    __lt__, __gt__ = _operator("Less"), _operator("Greater")


class Graph:
    """Stands where `numpy` would. It takes the place of the network's graph, and holds that."""

    def __init__(self, network: onnx.ModelProto) -> None:
        self._model, self._names = network, (f"raw_{number}" for number in itertools.count())
        self._graph = onnx.GraphProto(name="raw")
        self.minimum = functools.partial(self.binary, "Min")
        self.maximum = functools.partial(self.binary, "Max")
        self.floor, self.ceil, self.rint, self.exp, self.abs, self.sqrt = (
            functools.partial(self._node, name)
            for name in ("Floor", "Ceil", "Round", "Exp", "Abs", "Sqrt")
        )
        self.min, self.max, self.mean = (
            functools.partial(self._reduce, f"Reduce{name}") for name in ("Min", "Max", "Mean")
        )

    def input(self, name: str, dtype: Any, shape: Sequence[int | str], default: Any = ()) -> Tensor:
        tensor = Tensor(self, name, dtype)
        self._graph.input.append(_described(tensor, shape))
        if len(default):
            self._graph.initializer.append(numpy_helper.from_array(np.array(default, dtype), name))
        return tensor

    def finish(self, name: str, output: Tensor, shape: Sequence[int | str]) -> onnx.ModelProto:
        self._graph.node.append(helper.make_node("Identity", [output.name], [name]))
        self._graph.output.append(_described(Tensor(self, name, output.dtype), shape))
        self._model.graph.CopyFrom(self._graph)
        return self._model

    def network(self, images: Tensor) -> Tensor:
        """To be called once."""
        inner = self._model.graph
        self._graph.node.append(helper.make_node("Identity", [images.name], [inner.input[0].name]))
        self._graph.node.extend(inner.node)
        self._graph.initializer.extend(inner.initializer)
        return Tensor(self, inner.output[0].name, np.float32)

    def map(self, function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """As `jax.lax.map`."""
        outer, self._graph = self._graph, onnx.GraphProto(name=next(self._names))
        row = Tensor(self, next(self._names), rows.dtype)
        result = function(row)
        body, self._graph = self._graph, outer
        body.input.append(_described(row, None))
        body.output.append(_described(result, None))
        return self._node("Scan", rows, dtype=result.dtype, body=body, num_scan_inputs=1)

    def asarray(self, x: Any, dtype: Any) -> Tensor:
        if isinstance(x, Tensor):
            to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return x if x.dtype == dtype else self._node("Cast", x, dtype=dtype, to=to)
        if isinstance(x, tuple) and any(isinstance(each, Tensor) for each in x):
            return self.concatenate([self.reshape(self.asarray(each, dtype), (1,)) for each in x])
        constant = Tensor(self, next(self._names), dtype)
        self._graph.initializer.append(numpy_helper.from_array(np.array(x, dtype), constant.name))
        return constant

    def binary(self, name: str, x: Any, y: Any) -> Tensor:
        x, y = self._alike(x, y)
        return self._node(name, x, y, dtype=bool if name in ("Less", "Greater") else x.dtype)

    def where(self, condition: Tensor, x: Any, y: Any) -> Tensor:
        x, y = self._alike(x, y)
        return self._node("Where", condition, x, y, dtype=x.dtype)

    def clip(self, x: Tensor, low: Any, high: Any) -> Tensor:
        return self.minimum(self.maximum(x, low), high)

    def size(self, x: Tensor, axis: int) -> Tensor:
        return self.take(self._node("Shape", x, dtype=np.int64), axis, 0)

    def arange(self, count: Any) -> Tensor:
        return self._node("Range", *(self.asarray(each, np.int64) for each in (0, count, 1)))

    def take(self, x: Tensor, indices: Any, axis: int) -> Tensor:
        return self._node("Gather", x, self.asarray(indices, np.int64), axis=axis)

    def reshape(self, x: Tensor, shape: tuple[Any, ...]) -> Tensor:
        return self._node("Reshape", x, self.asarray(shape, np.int64))

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self._node("Transpose", x, perm=list(axes))

    def concatenate(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        return self._node("Concat", *parts, axis=axis)

    def cumsum(self, x: Tensor, axis: int) -> Tensor:
        return self._node("CumSum", x, self.asarray(axis, np.int64))

    def argmax(self, x: Tensor, axis: int) -> Tensor:
        return self._node("ArgMax", x, dtype=np.int64, axis=axis, keepdims=0)

    def percentile(self, x: Tensor, q: float) -> Tensor:
        """The nearest value, where NumPy would interpolate."""
        flat = self.reshape(x, (-1,))
        count = self.asarray(self.size(flat, 0) - 1, float) * (min(q, 100 - q) / 100)
        ends = self._node("TopK", flat, self.asarray((count + 1.5,), np.int64), largest=int(q > 50))
        self._graph.node[-1].output.append(next(self._names))  # their indices
        return self.take(ends, -1, 0)

    def _reduce(self, name: str, x: Tensor, axis: Any = None) -> Tensor:
        axes = [] if axis is None else [self.asarray(np.atleast_1d(axis), np.int64)]
        return self._node(name, x, *axes, keepdims=0)

    def _alike(self, *values: Any) -> list[Tensor]:
        dtype = next((each.dtype for each in values if isinstance(each, Tensor)), np.float32)
        return [self.asarray(each, dtype) for each in values]

    def _node(self, name: str, *inputs: Tensor, dtype: Any = None, **attributes: Any) -> Tensor:
        result = Tensor(self, next(self._names), inputs[0].dtype if dtype is None else dtype)
        names = [each.name for each in inputs]
        self._graph.node.append(helper.make_node(name, names, [result.name], **attributes))
        return result


def _described(tensor: Tensor, shape: Sequence[int | str] | None) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(tensor.dtype)
    return helper.make_tensor_value_info(tensor.name, kind, shape)
