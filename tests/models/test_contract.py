"""What every model and ablation promises."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

import hst_jax
from hst_jax import losses, models
from hst_jax.config.plan import Plan
from hst_jax.config.presets import ABLATIONS_OF, MODELS
from hst_jax.data.class_map import ClassMap
from hst_jax.errors import UserError
from hst_jax.metrics import dice
from hst_jax.models.calling import initial_variables
from hst_jax.models.registry import build_model
from hst_jax.runs.weights import StoredWeights, save_weights
from tests.models.checking import all_heads, noise, random_params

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
    ("classes", "shape", "dtype"), [(2, (333, 517, 4), jnp.float32), (4, (96, 32, 1), jnp.bfloat16)]
)
def test_logits_have_the_images_size_and_weights_stay_float32(config, classes, shape, dtype):
    model = build_model(config.model.to_dict(), classes, dtype)
    variables = jax.eval_shape(lambda: initial_variables(model, jax.random.key(0), shape))
    images = jax.ShapeDtypeStruct((3, *shape), "float32")
    logits = jax.eval_shape(functools.partial(all_heads, model), variables["params"], images)
    assert {array.dtype.name for array in jax.tree.leaves((variables, logits))} == {"float32"}
    assert {array.shape for array in jax.tree.leaves(logits)} == {
        (3, *shape[:2], 1 if classes == 2 else classes)
    }


def test_every_transform_of_jax_takes_it(config):
    model, images = build_model(config.model.to_dict(), 2), noise(1, 16, 16, 2)
    variables = {"params": random_params(model, images)}

    def mean_logit(brightness):
        rngs = {"dropout": jax.random.key(0)}
        return model.apply(variables, brightness * images, train=True, rngs=rngs).mean()

    def transformed(x):
        return jax.vmap(mean_logit)(jnp.stack([x, x])), jax.hessian(mean_logit)(x)

    shapes = jax.eval_shape(transformed, 1.0)
    assert [each.shape for each in shapes] == [(2,), ()]


@pytest.mark.full
@pytest.mark.parametrize("name", ["hst_mrf", "mt_unet", "unet"])
def test_forward_and_reverse_mode_agree(name):
    model = build_model(hst_jax.get_config(f"demo:{name},tiny").model.to_dict(), 2)
    images, direction = noise(2, 1, 16, 16, 3)
    apply = functools.partial(model.apply, {"params": random_params(model, images)})
    forward = jax.jit(lambda: jax.jvp(apply, (images,), (direction,))[1].sum())()
    reverse = jax.jit(jax.grad(lambda x: apply(x).sum()))(images)
    assert float(forward) == pytest.approx(float(np.sum(reverse * direction)), rel=1e-3)


ENCODERS = [
    models.SwinEncoder(width=8, depths=(1, 0, 0), heads=(1, 1, 1), window=4),
    models.HSTEncoder(width=2, depths=(1, 0, 0), heads=(1, 1, 1), attention_width=0),
    models.UNetEncoder(width=4, levels=2, norm="batch"),
    models.ViTEncoder(width=8, taps=(1,), map_width=4),
]


@pytest.mark.parametrize("encoder", ENCODERS, ids=lambda each: type(each).__name__)
def test_an_encoder_gives_the_maps_that_it_states_to_any_decoder(encoder):
    key, images = jax.random.key(0), jax.ShapeDtypeStruct((2, 64, 96, 5), "float32")
    maps, _ = jax.eval_shape(encoder.init_with_output, key, images)
    stated = zip(encoder.strides, encoder.widths, strict=True)
    assert [x.shape for x in maps] == [(2, 64 // n, 96 // n, width) for n, width in stated]

    odd = jax.ShapeDtypeStruct((2, 37, 50, 5), "float32")
    decoders = models.UNetDecoder, models.SCADecoder, models.PatchConcatDecoder, models.LightDecoder
    for decoder in decoders:
        model = models.EncoderDecoder(encoder, decoder(), outputs=3)
        logits, variables = jax.eval_shape(model.init_with_output, key, odd)
        assert logits.shape == (2, 37, 50, 3)
        assert variables["params"].keys() == {"encoder", "decoder"}


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_dropout_takes_one_key_and_acts_only_in_training(make_key):
    model = models.EncoderDecoder(models.UNetEncoder(width=8, levels=1), models.SCADecoder())
    images = noise(1, 4, 4, 3).repeat(8, 0)
    variables = {"params": random_params(model, images)}
    apply = jax.jit(model.apply, static_argnames="train")
    dropped = apply(variables, images, train=True, rngs={"dropout": make_key(0)})
    assert np.ptp(dropped, axis=0).max() > 1e-3
    assert np.ptp(apply(variables, images), axis=0).max() < 1e-5


def test_bytes_are_read_as_the_fractions_that_they_stand_for():
    model = models.UNet(width=4, levels=1)
    levels = np.random.default_rng(0).integers(256, size=(1, 4, 4, 3), dtype=np.uint8)
    variables = {"params": random_params(model, levels)}
    apply = jax.jit(model.apply)
    np.testing.assert_allclose(apply(variables, levels), apply(variables, levels / 255), atol=1e-5)
    with pytest.raises(ValueError, match="batch, height, width, channels"):
        model.apply(variables, levels[0])


@pytest.mark.parametrize("model", [models.HSTMRF, models.UNet])
def test_an_unknown_norm_is_refused(model):
    with pytest.raises(UserError, match="group or batch, not 'instance'"):
        model(norm="instance")


def test_parts_refuse_unknown_options_and_false_strides():
    with pytest.raises(UserError, match="skips must be"):
        models.PatchConcatDecoder(skips="neighbors")
    with pytest.raises(UserError, match="channel_attention must be"):
        models.SCADecoder(channel_attention="sca")

    class Boastful(models.SwinEncoder):
        strides = property(lambda self: (8, 16))

    model = models.EncoderDecoder(Boastful(width=4, depths=(0, 0)), models.UNetDecoder())
    with pytest.raises(UserError, match=r"states strides \(8, 16\)"):
        jax.eval_shape(model.init, jax.random.key(0), noise(1, 32, 32, 3))


def test_learns_a_batch_with_every_parameter_and_survives_storage(config, tmp_path):
    images, labels = blocks_of_colour()
    spec = config.model.to_dict()
    model = build_model(spec, classes=3)

    def loss(params):
        (logits, *others), named = (
            all_heads(model, params, images),
            getattr(losses, config.train.loss),
        )
        accuracy = (logits.argmax(-1) == labels).mean()
        return losses.deeply_supervised(named, logits, others, labels).mean(), accuracy

    differentiate = jax.jit(jax.grad(loss, has_aux=True))

    params = random_params(model, images)
    gradients = traverse_util.flatten_dict(differentiate(params)[0])
    unreached = [path for path, gradient in gradients.items() if not np.any(np.asarray(gradient))]
    # A key's bias adds the same to all of a query's scores, which softmax ignores.
    assert [path for path in unreached if not (path[-1] == "bias" and "key" in path[-2])] == []

    variables = {"params": fit(differentiate, params)}
    classes = ClassMap(("background", "red", "green"), values=(0, 1, 2))
    save_weights(
        tmp_path / "w.safetensors",
        StoredWeights(variables, spec, classes.to_json(), Plan(shape=(64, 64))),
    )
    stored = hst_jax.load(tmp_path / "w.safetensors")
    predicted = stored.predict(images[0])
    assert dice(predicted, labels[0]) > 0.9

    halved = jax.jit(build_model(spec, 3, jnp.bfloat16).apply)(variables, images)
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
