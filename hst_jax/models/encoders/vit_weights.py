"""Starting a ViT from DINOv2's weights, in Hugging Face's naming."""

import einops
import numpy as np
from flax import traverse_util
from jaxtyping import Float

from hst_jax.layers.vit import PATCH, POSITIONS
from hst_jax.models.pretrained import Pretrained, read_tensors, refuse_misfits, with_colours

_THEIR_PATCH = 14


def load_dinov2(source: str, width: int, depth: int, channels: int) -> Pretrained:
    """Arrays for the embedding, the first `depth` blocks and the last norm."""
    tensors = read_tensors(source)
    needed: dict[str, tuple[int, ...]] = {}

    def take(name: str, *shape: int) -> np.ndarray:
        """Zeros stand in for a misfit, so that one error can name them all."""
        needed[name] = shape
        fits = name in tensors and tensors[name].shape == shape
        return np.asarray(tensors[name], np.float32) if fits else np.zeros(shape, np.float32)

    def norm(name: str) -> dict[str, np.ndarray]:
        return {"scale": take(f"{name}.weight", width), "bias": take(f"{name}.bias", width)}

    def linear(inputs: int, outputs: int, *names: str) -> dict[str, np.ndarray]:
        return {
            "kernel": np.hstack([take(f"{name}.weight", outputs, inputs).T for name in names]),
            "bias": np.hstack([take(f"{name}.bias", outputs) for name in names]),
        }

    projection = "embeddings.patch_embeddings.projection"
    kernel = take(f"{projection}.weight", width, 3, _THEIR_PATCH, _THEIR_PATCH)
    positions = take("embeddings.position_embeddings", 1, 1 + POSITIONS**2, width)[0]
    tree = {
        "embedding": {
            "projection": {
                "kernel": _for_our_patch(with_colours(kernel, channels)),
                "bias": take(f"{projection}.bias", width),
            },
            "class_token": take("embeddings.cls_token", 1, 1, width)[0, 0] + positions[0],
            "positions": positions[1:].reshape(POSITIONS, POSITIONS, width),
        },
        "token_norm": norm("layernorm"),
    }
    for i in range(depth):
        block = f"encoder.layer.{i}"
        qkv = (f"{block}.attention.attention.{part}" for part in ("query", "key", "value"))
        tree[f"block{i}"] = {
            "attention_norm": norm(f"{block}.norm1"),
            "attention": {
                "qkv": linear(width, width, *qkv),
                "output": linear(width, width, f"{block}.attention.output.dense"),
            },
            "attention_scale": take(f"{block}.layer_scale1.lambda1", width),
            "mlp_norm": norm(f"{block}.norm2"),
            "mlp_hidden": linear(width, 4 * width, f"{block}.mlp.fc1"),
            "mlp_output": linear(4 * width, width, f"{block}.mlp.fc2"),
            "mlp_scale": take(f"{block}.layer_scale2.lambda1", width),
        }

    spare = tensors.keys() - needed.keys() - {"embeddings.mask_token"}
    later = {name for name in spare if name.startswith("encoder.layer.")}
    # Any other tensor, such as register tokens, means that the blocks expect another input.
    refuse_misfits(
        source,
        tensors,
        needed | dict.fromkeys(sorted(spare - later)),
        "DINOv2 weights without registers, of the model's width (384 for small, 768 for base)",
    )
    arrays = {path: np.ascontiguousarray(x) for path, x in traverse_util.flatten_dict(tree).items()}
    blocks = sorted({int(name.split(".")[2]) for name in later})
    return Pretrained(arrays, len(needed), [f"encoder.layer.{i}" for i in blocks])


def _for_our_patch(kernel: Float[np.ndarray, "o c y x"]) -> Float[np.ndarray, "inputs o"]:
    """The kernel that gives the tokens of the image shrunk bilinearly to 14/16 of its size.

    Strides are then powers of two, and no image is resized.
    """
    centres = (np.arange(_THEIR_PATCH)[:, None] + 0.5) * PATCH / _THEIR_PATCH - 0.5
    shrink = np.maximum(1 - np.abs(centres - np.arange(PATCH)), 0).astype(np.float32)
    return einops.rearrange(shrink.T @ kernel @ shrink, "o c y x -> (x y c) o")
