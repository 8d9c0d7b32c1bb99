"""Tiny models with random weights, saved as a run would save them."""

import functools

import jax
import numpy as np
from scipy import ndimage

import hst_jax
from hst_jax.config.augmentation import Augmentation
from hst_jax.config.plan import Plan
from hst_jax.data.class_map import ClassMap
from hst_jax.models.calling import initial_variables
from hst_jax.models.registry import build_model
from hst_jax.runs.weights import StoredWeights, save_weights

BINARY = ClassMap.binary()
THREE_CLASSES = ClassMap(("background", "left", "right"), values=(0, 100, 200))


def photograph(seed, shape=(37, 53)):
    """Smooth random colours, as uint8."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(*shape, 3)), (4, 4, 0))
    return np.rint(255 * (field - field.min()) / np.ptp(field)).astype(np.uint8)


@functools.cache
def random_weights(presets="unet", classes=BINARY, seed=0, size=32, **plan):
    """No array is zero, so that every part of the model shows in its output."""
    spec = hst_jax.get_config(f"demo:{presets},tiny").model.to_dict()
    model = build_model(spec, classes.count)
    plan = Plan(**{"shape": (size, size), **plan})
    shapes = jax.eval_shape(lambda: initial_variables(model, jax.random.key(0), plan.input_shape))
    random = np.random.default_rng(seed)

    def draw(path, shape):
        deviation = np.prod(shape.shape[:-1]) ** -0.5 if shape.ndim > 1 else 0.1
        values = random.normal(path[-1].key in ("scale", "var"), deviation, shape.shape)
        if shape.ndim > 1:  # centred, or a constant would swamp the image and fill the mask
            values -= values.mean(axis=tuple(range(shape.ndim - 1)))
        return values.astype(np.float32)

    variables = jax.tree.map_with_path(draw, shapes)
    return StoredWeights(variables, spec, classes.to_json(), plan, flips=Augmentation().flips)


def weights_file(folder, *arguments, **options):
    folder.mkdir(parents=True, exist_ok=True)
    save_weights(folder / "weights.safetensors", random_weights(*arguments, **options))
    return folder / "weights.safetensors"
