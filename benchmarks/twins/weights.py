"""Our parameters under the twins' names and in their layouts. Gradients convert the same way."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

Tree = Mapping[str, Any]
Named = Iterator[tuple[str, np.ndarray]]


def state_dict(model: str, params: Tree) -> dict[str, np.ndarray]:
    return dict({"hst_mrf": _hst_mrf, "mt_unet": _mt_unet}[model](params))


def _layer(name: str, *layers: Tree) -> Named:
    """A norm, a linear layer or a convolution. Several linear layers become one."""
    for key in layers[0]:
        array = np.concatenate([layer[key] for layer in layers], -1)
        array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
        yield f"{name}.{'bias' if key == 'bias' else 'weight'}", array


def _patch_conv(name: str, layer: Tree, side: int) -> Named:
    """We flatten a patch column by column, and apply a linear layer."""
    kernel = np.reshape(layer["kernel"], (side, side, -1, len(layer["bias"]))).swapaxes(0, 1)
    return _layer(name, {"kernel": kernel, "bias": layer["bias"]})


def _each(name: str, tree: Tree) -> Named:
    for key, layer in tree.items():
        yield from _layer(f"{name}.{key}", layer)


def _mlp(name: str, tree: Tree) -> Named:
    return _each(name, {"0": tree["norm"], "1": tree["hidden"], "3": tree["output"]})


def _swin(name: str, stage: Tree, branches: int) -> Named:
    for i in range(len(stage)):
        block = stage[f"block_{i}"]
        attention = block["attention"]
        yield f"{name}.{i}.table", np.asarray(attention["position_bias"])
        for r in range(branches):
            qkv = (attention[f"{part}_{r}"] for part in ("query", "key", "value"))
            yield from _layer(f"{name}.{i}.qkvs.{r}", *qkv)
            yield from _layer(f"{name}.{i}.norms.{r}", block[f"norm_{r}"])
            yield from _layer(f"{name}.{i}.outputs.{r}", attention[f"output_{r}"])
            yield from _mlp(f"{name}.{i}.mlps.{r}", block[f"mlp_{r}"])


def _convs(name: str, tree: Tree) -> Named:
    for start, half in ((0, tree["first"]), (3, tree["second"])):
        yield from _each(name, {f"{start}": half["conv"], f"{start + 1}": half["norm"]})


def _hst_mrf(params: Tree) -> Named:
    for r in range(2):
        yield from _convs(f"stems.{r}.first", params[f"stage1_{r}"])
        yield from _patch_conv(f"stems.{r}.down", params[f"down_{r}"], 2)
        yield from _convs(f"stems.{r}.second", params[f"stage2_{r}"])
        yield from _layer(f"stems.{r}.embedding", params[f"ape_{r}"]["projection"])
        for i in range(2):
            yield from _each(f"mergings.{i}.{r}", params[f"merging{i + 4}_{r}"])
        for i in range(3):
            yield from _layer(f"norms.{i}.{r}", params[f"norm{i + 3}_{r}"])
    for i in range(3):
        yield from _swin(f"stages.{i}", params.get(f"stage{i + 3}", {}), 2)
    for i in range(5):
        gate = params[f"sca{i + 1}"]
        yield from _convs(f"decoder.{i}.convs", params[f"mbp{i + 1}"])
        yield from _each(f"decoder.{i}.gate", {"0": gate["hidden"], "3": gate["output"]})
        if up := params.get(f"up{i + 1}"):
            kernel = np.reshape(up["spread"]["kernel"], (-1, 2, 2, len(up["bias"])))
            yield f"decoder.{i}.up.weight", kernel.transpose(0, 3, 1, 2)
            yield f"decoder.{i}.up.bias", np.asarray(up["bias"])
    for head in ("head", "head_1", "head_3"):
        yield from _layer(head, params[head])


def _deformable(name: str, block: Tree) -> Named:
    attention = block["attention"]
    net = attention["offset_net"]
    layers = {
        "norm": block["norm"],
        "query": attention["query"],
        "depthwise": {"kernel": net["kernel"], "bias": net["bias"]},
        "offsets.0": net["norm"],
        "offsets.2": net["offsets"],
        "output": attention["output"],
    }
    yield from _each(name, layers)
    yield from _layer(f"{name}.key_value", attention["key"], attention["value"])
    yield f"{name}.table", np.asarray(attention["position_bias"])
    yield from _mlp(f"{name}.mlp", block["mlp"])


def _mt_unet(params: Tree) -> Named:
    yield from _patch_conv("embedding", params["embedding"]["projection"], 4)
    yield from _layer("embedding_norm", params["embedding"]["norm"])
    for side, levels in (("encoder", 4), ("decoder", 3)):
        for i in range(levels):
            yield from _swin(f"{side}.{i}.swin", params.get(f"{side}{i}", {}), 1)
            yield from _deformable(f"{side}.{i}.deformable", params[f"{side}{i}_deformable"])
    for i in range(4):
        yield from _layer(f"norms.{i}", params[f"norm{i}"])
    for i in range(3):
        yield from _each(f"mergings.{i}", params[f"merging{i + 1}"])
        yield from _each(f"expandings.{i}", params[f"expanding{i}"])
        yield from _layer(f"fusions.{i}", params[f"concat{i}"]["fusion"])
        yield from _layer(f"coarser.{i}", params[f"concat{i}"]["coarser"])
    yield from _each("final_expanding", params.get("final_expanding", {}))
    yield from _layer("final_norm", params["final_norm"])
    yield from _layer("head", params["head"])
