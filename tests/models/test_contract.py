"""What every model and ablation promises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

import hst_jax
from hst_jax.config.presets import ABLATIONS_OF, MODELS
from hst_jax.data.class_map import ClassMap
from hst_jax.losses import supervised_loss
from hst_jax.metrics import dice
from hst_jax.models.registry import build_model, initial_variables
from hst_jax.runs.weights import StoredWeights, save_weights
from tests.models.checking import random_params

QUICK = ("hst_mrf", "mt_unet")
ABLATED = [f"{model},{name}" for model in QUICK for name in ABLATIONS_OF[model]]
VARIANTS = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.full)
    for name in (*MODELS, *ABLATED)
]


def blocks_of_colour():
    """An image with a red and a green block: classes 1 and 2."""
    labels = np.zeros((1, 64, 64), np.uint8)
    labels[0, 8:30, 6:34], labels[0, 38:60, 30:58] = 1, 2
    colours = np.array([[0.3, 0.3, 0.3], [0.8, 0.3, 0.2], [0.2, 0.7, 0.3]])
    images = colours[labels] + np.random.default_rng(0).uniform(-0.1, 0.1, (1, 64, 64, 3))
    return images.astype(np.float32), labels


def fit(differentiate, params):
    """Adam until nearly every pixel is right; in NumPy, which spares compiling an optimiser."""
    leaves, structure = jax.tree.flatten(params)
    first, second = ([np.zeros_like(leaf) for leaf in leaves] for _ in range(2))
    for _ in range(600):
        gradients, accuracy = differentiate(structure.unflatten(leaves))
        if accuracy > 0.995:
            break
        for i, gradient in enumerate(map(np.asarray, jax.tree.leaves(gradients))):
            assert np.isfinite(gradient).all()
            first[i] = 0.8 * first[i] + 0.2 * gradient
            second[i] = 0.9 * second[i] + 0.1 * gradient**2
            leaves[i] = leaves[i] - 5e-3 * first[i] / (np.sqrt(second[i]) + 1e-8)
    return structure.unflatten(leaves)


@pytest.fixture(params=VARIANTS)
def config(request):
    return hst_jax.get_config(f"demo:{request.param},tiny")


@pytest.mark.parametrize(
    ("classes", "shape", "dtype"), [(2, (333, 517), jnp.float32), (4, (96, 32), jnp.bfloat16)]
)
def test_logits_have_the_images_size_and_weights_stay_float32(config, classes, shape, dtype):
    model = build_model(config.model.to_dict(), classes, dtype)
    variables = jax.eval_shape(lambda: initial_variables(model, jax.random.key(0)))
    logits = jax.eval_shape(model.apply, variables, jax.ShapeDtypeStruct((3, *shape, 3), "float32"))
    assert {array.dtype.name for array in jax.tree.leaves((variables, logits))} == {"float32"}
    assert {array.shape for array in jax.tree.leaves(logits)} == {
        (3, *shape, 1 if classes == 2 else classes)
    }


def test_learns_a_batch_with_every_parameter_and_survives_storage(config, tmp_path):
    images, labels = blocks_of_colour()
    spec = config.model.to_dict()
    model = build_model(spec, classes=3)

    def loss(params):
        logits = model.apply({"params": params}, images)
        accuracy = (logits.main.argmax(-1) == labels).mean()
        return supervised_loss(config.train.loss, logits, labels).mean(), accuracy

    differentiate = jax.jit(jax.grad(loss, has_aux=True))

    params = random_params(model, images)
    gradients = traverse_util.flatten_dict(differentiate(params)[0])
    unreached = [path for path, gradient in gradients.items() if not np.any(np.asarray(gradient))]
    # A key's bias adds the same to all of a query's scores, which softmax ignores.
    assert [path for path in unreached if not (path[-1] == "bias" and "key" in path[-2])] == []

    variables = {"params": fit(differentiate, params)}
    classes = ClassMap(("background", "red", "green"), values=(0, 1, 2))
    save_weights(tmp_path / "w.safetensors", StoredWeights(variables, spec, classes.to_json(), 64))
    stored = hst_jax.load(tmp_path / "w.safetensors")
    predicted = stored.predict(images[0])
    assert dice(predicted, labels[0]) > 0.9

    halved = jax.jit(build_model(spec, 3, jnp.bfloat16).apply)(variables, images).main
    assert (np.argmax(halved, -1) == predicted).mean() > 0.99


@pytest.mark.full
def test_ablations_change_the_model():
    def program(presets):
        config = hst_jax.get_config(f"demo:{presets},tiny")
        model = build_model(config.model.to_dict(), 2)
        return str(jax.make_jaxpr(model.init)(jax.random.key(0), jnp.ones((1, 32, 32, 3))))

    programs = [program(presets) for presets in (*QUICK, *ABLATED)]
    assert len(set(programs)) == len(programs)


def test_the_papers_hst_mrf_has_about_190_million_parameters():
    model = build_model(hst_jax.get_config("kvasir").model.to_dict(), 2)
    variables = jax.eval_shape(lambda: initial_variables(model, jax.random.key(0)))
    assert sum(array.size for array in jax.tree.leaves(variables)) == pytest.approx(190e6, rel=0.03)
