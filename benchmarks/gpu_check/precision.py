"""One model's loss and gradients in bfloat16 against float32. Prints a line of JSON."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree
from scipy import ndimage

import hst_jax
from hst_jax import losses, sharding
from hst_jax.models.calling import initial_variables, training_pass
from hst_jax.models.registry import build_model
from hst_jax.ops.platforms import tuned_for

# Each program runs once, on small images, and a dozen of them compile at the same time.
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def random_variables(model: Any) -> PyTree:
    """None is zero, since a block that starts as the identity would hide its gradients."""
    random = np.random.default_rng(0)

    def draw(path: tuple[Any, ...], array: jax.ShapeDtypeStruct) -> Float[np.ndarray, "..."]:
        deviation = (3 * np.prod(array.shape[:-1])) ** -0.5 if array.ndim > 1 else 0.05
        return random.normal(path[-1].key == "scale", deviation, array.shape).astype(np.float32)

    shapes = jax.eval_shape(lambda: initial_variables(model, jax.random.key(0)))
    return jax.tree.map_with_path(draw, shapes)


def compare(spec: str, pixels: int) -> dict[str, float]:
    config = hst_jax.get_config(spec)
    noise = np.random.default_rng(0).normal(size=(2, pixels, pixels, 3))
    blobs = ndimage.gaussian_filter(noise, (0, pixels / 16, pixels / 16, 0))
    images = ((blobs - blobs.min()) / np.ptp(blobs)).astype(np.float32)
    masks = (images[..., 0] > 0.55).astype(np.uint8)
    variables = random_variables(build_model(config.model.to_dict(), 2))
    criterion, mesh = getattr(losses, config.train.loss), sharding.mesh_of(jax.devices()[:1])

    def differentiate(dtype: DTypeLike) -> tuple[float, Float[np.ndarray, " parameters"]]:
        model = build_model(config.model.to_dict(), 2, dtype)

        def loss(variables: PyTree, images: Array, masks: Array) -> Float[Array, ""]:
            keys = jax.random.split(jax.random.key(0), len(images))
            logits, auxiliary, _ = training_pass(model, variables, images, keys)
            return losses.deeply_supervised(criterion, logits, auxiliary, masks).mean()

        compiled = jax.jit(jax.value_and_grad(loss), compiler_options=_UNTUNED)
        with sharding.products_in(dtype), tuned_for(mesh):
            value, gradients = compiled(variables, images, masks)
        return float(value), np.concatenate([np.ravel(x) for x in jax.tree.leaves(gradients)])

    with ThreadPoolExecutor() as pool:  # the two compile side by side
        (exact, wanted), (rounded, found) = pool.map(differentiate, (jnp.float32, jnp.bfloat16))
    return {
        "loss": abs(rounded / exact - 1),
        "gradients": float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted)),
    }


if __name__ == "__main__":
    print(json.dumps(compare(sys.argv[1], int(sys.argv[2]))))
