"""Starting Swin layers from ImageNet weights, in Hugging Face's or timm's naming."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import einops
import numpy as np
from flax import traverse_util
from jaxtyping import PyTree

from hst_jax.models.pretrained import (
    ParamPath,
    Pretrained,
    read_tensors,
    refuse_misfits,
    with_colours,
)

# Each layer of a block: our name, Hugging Face's, timm's. timm keeps q, k and v in one matrix.
_BLOCK_LAYERS = (
    ("norm_{r}", "layernorm_before", "norm1"),
    ("attention/query_{r}", "attention.self.query", "attn.qkv"),
    ("attention/key_{r}", "attention.self.key", "attn.qkv"),
    ("attention/value_{r}", "attention.self.value", "attn.qkv"),
    ("attention/output_{r}", "attention.output.dense", "attn.proj"),
    ("mlp_{r}/norm", "layernorm_after", "norm2"),
    ("mlp_{r}/hidden", "intermediate.dense", "mlp.fc1"),
    ("mlp_{r}/output", "output.dense", "mlp.fc2"),
)
_THIRDS = {"attention/query_{r}": 0, "attention/key_{r}": 1, "attention/value_{r}": 2}


class SwinSlot(NamedTuple):
    """A submodule that can start from a part of a pretrained Swin."""

    name: str
    part: str  # "embedding", "merging" or "blocks"
    stage: int = 0  # for a merging, the stage that it leads into
    blocks: int = 0
    branches: int = 1
    depth: int | None = None  # if it is not the stage's


class _Link(NamedTuple):
    """One of our parameters, and the tensor that it starts from."""

    path: ParamPath
    tensor: str
    third: int | None = None
    scale: float = 1.0


def depth_in(slots: Iterable[SwinSlot], path: ParamPath) -> int | None:
    depths = {slot.name: slot.stage if slot.depth is None else slot.depth for slot in slots}
    return depths.get(path[0])


def load_swin(slots: Iterable[SwinSlot], params: PyTree, source: str) -> Pretrained:
    """Arrays for the slots. Of `params`, only names and shapes are used."""
    tensors = {name.removeprefix("swin."): x for name, x in read_tensors(source).items()}
    timm = any(name.startswith("patch_embed.") for name in tensors)
    shapes = {path: array.shape for path, array in traverse_util.flatten_dict(params).items()}

    links = [link for slot in slots for link in _links(slot, timm) if link.path in shapes]
    needed = {link.tensor: _stored_shape(link, shapes[link.path]) for link in links}
    refuse_misfits(source, tensors, needed, "Swin weights of the model's widths, heads and window")
    arrays = {link.path: _convert(link, tensors[link.tensor], shapes[link.path]) for link in links}
    used = set(needed)
    return Pretrained(arrays, len(used), sorted(_blocks_in(set(tensors)) - _blocks_in(used)))


def _links(slot: SwinSlot, timm: bool) -> Iterator[_Link]:
    layer = functools.partial(_layer_links, (slot.name,))
    stage = f"layers.{slot.stage}" if timm else f"encoder.layers.{slot.stage}"
    if slot.part == "embedding":
        projection = "patch_embed.proj" if timm else "embeddings.patch_embeddings.projection"
        yield from layer("projection", projection)
        yield from layer("norm", "patch_embed.norm" if timm else "embeddings.norm")
    elif slot.part == "merging":
        # Hugging Face files a merging under the stage before it.
        owner = stage if timm else f"encoder.layers.{slot.stage - 1}"
        for name in ("norm", "reduction"):
            yield from layer(name, f"{owner}.downsample.{name}")
    for i in range(slot.blocks):
        block = f"{stage}.blocks.{i}"
        table = f"{block}.{'attn' if timm else 'attention.self'}.relative_position_bias_table"
        yield _Link((slot.name, f"block_{i}", "attention", "position_bias"), table)
        for ours, hugging_face_name, timm_name in _BLOCK_LAYERS:
            # R equal branches add up to R scores, which attention divides by sqrt(R) only.
            scale = slot.branches**-0.5 if "query" in ours else 1.0
            for r in range(slot.branches):
                yield from layer(
                    f"block_{i}/{ours.format(r=r)}",
                    f"{block}.{timm_name if timm else hugging_face_name}",
                    _THIRDS.get(ours) if timm else None,
                    scale,
                )


def _layer_links(
    prefix: ParamPath, ours: str, theirs: str, third: int | None = None, scale: float = 1.0
) -> Iterator[_Link]:
    """Links for every parameter that a linear layer or a norm may have."""
    for name, suffix in (("kernel", "weight"), ("scale", "weight"), ("bias", "bias")):
        yield _Link((*prefix, *ours.split("/"), name), f"{theirs}.{suffix}", third, scale)


def _stored_shape(link: _Link, shape: tuple[int, ...]) -> tuple[int, ...]:
    if link.path[-2:] == ("projection", "kernel"):
        return (shape[1], 3, 4, 4)
    first, *rest = shape[::-1] if link.path[-1] == "kernel" else shape
    return (first if link.third is None else 3 * first, *rest)


def _convert(link: _Link, tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if tensor.ndim == 4:
        tensor = with_colours(tensor, shape[0] // 16)
    if link.third is not None:
        tensor = np.split(tensor, 3)[link.third]
    if link.path[-1] == "kernel":
        tensor = einops.rearrange(tensor, "o c y x -> (x y c) o") if tensor.ndim == 4 else tensor.T
    return np.ascontiguousarray(tensor, np.float32) * np.float32(link.scale)


def _blocks_in(names: set[str]) -> set[str]:
    return {found[0] for name in names if (found := re.search(r"layers\.\d+\.blocks\.\d+", name))}
