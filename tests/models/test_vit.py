"""The ViT against transformers' DINOv2."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import traverse_util

from hst_jax import models
from hst_jax.errors import UserError
from hst_jax.layers.vit import bicubic
from hst_jax.models.calling import with_rounded_kernels
from hst_jax.ops.platforms import tuned_for
from tests.models.checking import mesh_on, noise, random_params
from tests.models.reference import normalise

SMALL = models.ViTSegmenter(width=8, taps=(1,), map_width=4)


@pytest.fixture
def tensors():
    """A DINOv2 of two blocks."""
    block = {f"attention.attention.{part}": (8, 8) for part in ("query", "key", "value")}
    block |= {"attention.output.dense": (8, 8), "mlp.fc1": (32, 8), "mlp.fc2": (8, 32)}
    block |= {"norm1": (8,), "norm2": (8,)}
    layers = {"embeddings.patch_embeddings.projection": (8, 3, 14, 14), "layernorm": (8,)}
    shapes = {"embeddings.cls_token": (1, 1, 8), "embeddings.mask_token": (1, 8)}
    shapes["embeddings.position_embeddings"] = (1, 1370, 8)
    for i in (0, 1):
        layers |= {f"encoder.layer.{i}.{name}": shape for name, shape in block.items()}
        shapes |= {f"encoder.layer.{i}.layer_scale{n}.lambda1": (8,) for n in (1, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {name: noise(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}


def load_small(tensors, folder, channels=3):
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    params = random_params(SMALL, noise(1, 16, 16, channels))
    return params, SMALL.clone(pretrained=str(folder)).pretrained_arrays(params)


def test_a_file_fills_exactly_the_parameters_that_have_a_depth(tensors, tmp_path):
    params, loaded = load_small(tensors, tmp_path)
    depth = SMALL.clone(pretrained="dinov2").pretrained_depth
    flat = traverse_util.flatten_dict(params)
    wanted = {path: x.shape for path, x in flat.items() if depth(path) is not None}
    assert {path: x.shape for path, x in loaded.arrays.items()} == wanted
    assert (loaded.used, loaded.unused_blocks) == (24, ["encoder.layer.1"])


@pytest.mark.parametrize("channels", [1, 5])
def test_a_grey_picture_gives_the_same_tokens_in_any_number_of_channels(
    tensors, tmp_path, channels
):
    patch, path = noise(256), ("embedding", "projection", "kernel")
    ours, rgb = (
        patch.repeat(n) @ load_small(tensors, tmp_path, n)[1].arrays[path] for n in (channels, 3)
    )
    np.testing.assert_allclose(ours, rgb, atol=1e-4)


def test_missing_misshapen_and_foreign_tensors_are_named(tensors, tmp_path):
    del tensors["encoder.layer.0.norm2.bias"]
    tensors["encoder.layer.0.mlp.fc1.weight"] = noise(8, 32)
    tensors["embeddings.register_tokens"] = noise(1, 4, 8)
    with pytest.raises(UserError, match="in 3 tensors") as error:
        load_small(tensors, tmp_path)
    assert "norm2.bias is missing" in str(error.value)
    assert "fc1.weight has shape (8, 32), but the model needs (32, 8)" in str(error.value)
    assert "register_tokens has shape (1, 4, 8), but the model needs none" in str(error.value)


@pytest.mark.parametrize(
    "wrong",
    [{"width": 96}, {"taps": ()}, {"taps": (0, 2)}, {"taps": (4, 2)}, {"map_width": 1},
     {"decoder": "fpn"}, {"deformable": (3,)}],
    ids=str,
)  # fmt: skip
def test_a_wrong_option_is_refused_by_name(wrong):
    with pytest.raises(UserError, match=f"model.{min(wrong)} "):
        models.ViTSegmenter(**wrong)


@pytest.mark.full
@pytest.mark.parametrize("decoder", ["light", "patch_concat"])
def test_a_cpus_bfloat16_gradient_is_near_the_float32_one(decoder):
    """XLA compiles some forms of a bfloat16 product that it then cannot run."""
    model = models.ViTSegmenter(width=64, taps=(1,), map_width=8, decoder=decoder)
    model = model.clone(deformable=(1,) if decoder == "patch_concat" else ())
    images = noise(2, 37, 70, 2)
    params = random_params(model, images)

    def gradient(model):
        slopes = jax.grad(lambda p: (model.apply({"params": p}, images) ** 2).mean())
        return np.hstack([np.ravel(x) for x in jax.tree.leaves(jax.jit(slopes)(params))])

    with tuned_for(mesh_on("cpu")):
        rounded = gradient(model.clone(dtype=jnp.bfloat16))
    exact = gradient(model)
    assert np.linalg.norm(rounded - exact) < 0.15 * np.linalg.norm(exact)
    assert ("decoder1_deformable" in params) == (decoder == "patch_concat")


@pytest.mark.full
def test_rounding_the_kernels_beforehand_changes_no_logit():
    model = models.ViTSegmenter(taps=(1,), map_width=4, pretrained="dinov2", dtype=jnp.bfloat16)
    images = noise(1, 32, 32, 3)
    variables = {"params": random_params(model, images)}
    rounded = with_rounded_kernels(model, variables, jnp.bfloat16)
    assert sum(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(rounded)) == 5
    with tuned_for(mesh_on("cpu")):
        apply = jax.jit(model.apply)
        np.testing.assert_array_equal(apply(rounded, images), apply(variables, images))


@pytest.mark.full
def test_positions_are_resampled_as_by_pytorch():
    import torch

    grid = noise(37, 37)
    for rows, columns in [(1, 2), (16, 23), (37, 37), (38, 80)]:
        theirs = torch.nn.functional.interpolate(
            torch.tensor(grid)[None, None].double(), (rows, columns), mode="bicubic"
        )
        ours = bicubic(37, rows) @ grid @ bicubic(37, columns).T
        np.testing.assert_allclose(ours, theirs[0, 0], atol=1e-5)


@pytest.mark.full
@pytest.mark.parametrize(
    ("source", "width", "shape"),
    [(models.DINOV2_SMALL, 384, (128, 128)), (models.DINOV2_BASE, 768, (48, 112))],
)
def test_the_encoder_is_dinov2_on_the_image_at_seven_eighths_of_its_size(source, width, shape):
    import torch
    import transformers

    images = np.random.default_rng(0).random((1, *shape, 3), np.float32)
    model = models.ViTSegmenter(width=width, pretrained=source)
    shapes = jax.eval_shape(model.init, jax.random.key(0), images)
    variables = model.load_pretrained(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))

    def tapped(variables):
        _, state = model.apply(
            variables, images, capture_intermediates=lambda module, _: module.name == "token_norm"
        )
        return state["intermediates"]["token_norm"]["__call__"]

    dino = transformers.Dinov2Model.from_pretrained(source).double().eval()
    with torch.no_grad():
        pixels = torch.tensor(normalise(images)).permute(0, 3, 1, 2)
        pixels = torch.nn.functional.interpolate(pixels, scale_factor=7 / 8, mode="bilinear")
        states = dino(pixels.double(), output_hidden_states=True).hidden_states
        theirs = [dino.layernorm(states[block][:, 1:]).numpy() for block in model.taps]
    # In float32, transformers' own DINOv2-B is off by 8e-4 on this image.
    np.testing.assert_allclose(jax.jit(tapped)(variables), theirs, atol=1e-4 * np.abs(theirs).max())
