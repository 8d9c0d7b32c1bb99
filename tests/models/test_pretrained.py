import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import traverse_util

import hst_jax
from hst_jax import models
from hst_jax.config.presets import SWIN_TINY
from hst_jax.errors import UserError
from hst_jax.models.calling import initial_variables
from hst_jax.models.mt_unet import MultiTransformerUNet
from hst_jax.models.registry import build_model
from tests.models.checking import noise, random_params
from tests.models.reference import normalise

SMALL = MultiTransformerUNet(
    width=4, depths=(1,), decoder_depths=(), heads=(2,), window=2, deformable_encoder=(0,),
    deformable_decoder=(), final_width=4,
)  # fmt: skip


def load_pretrained(model, params, source):
    return model.clone(pretrained=source).pretrained_arrays(params)


def shapes_of(model):
    return jax.eval_shape(lambda: initial_variables(model, jax.random.key(0)))["params"]


@pytest.fixture
def tensors():
    """A Swin of two blocks, under timm's names."""
    layers = {"patch_embed.proj": (4, 3, 4, 4), "patch_embed.norm": (4,)}
    block = {"norm1": (4,), "attn.qkv": (12, 4), "attn.proj": (4, 4), "norm2": (4,)}
    block |= {"mlp.fc1": (16, 4), "mlp.fc2": (4, 16)}
    tensors = {}
    for i in (0, 1):
        layers |= {f"layers.0.blocks.{i}.{name}": shape for name, shape in block.items()}
        tensors[f"layers.0.blocks.{i}.attn.relative_position_bias_table"] = noise(9, 2)
    for name, shape in layers.items():
        tensors |= {f"{name}.weight": noise(*shape), f"{name}.bias": noise(shape[0])}
    return tensors


def load_small(tensors, folder):
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return load_pretrained(SMALL, shapes_of(SMALL), str(folder))


def test_a_local_file_fills_exactly_the_swin_layers(tensors, tmp_path):
    loaded = load_small(tensors, tmp_path)
    paths = traverse_util.flatten_dict(shapes_of(SMALL))
    depth = SMALL.clone(pretrained="swin").pretrained_depth
    assert set(loaded.arrays) == {path for path in paths if depth(path) is not None}
    assert (loaded.used, loaded.unused_blocks) == (17, ["layers.0.blocks.1"])
    key = loaded.arrays["encoder0", "block_0", "attention", "key_0", "kernel"]
    np.testing.assert_array_equal(key, tensors["layers.0.blocks.0.attn.qkv.weight"][4:8].T)


@pytest.mark.parametrize("channels", [1, 4])
def test_a_grey_picture_gives_the_same_tokens_in_any_number_of_channels(
    tensors, tmp_path, channels
):
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    encoder = models.SwinEncoder(width=4, depths=(1,), heads=(2,), window=2)
    model = models.EncoderDecoder(encoder, models.UNetDecoder(), pretrained=str(tmp_path))
    kernels = [
        model.load_pretrained({"params": random_params(model, noise(1, 8, 8, count))})["params"][
            "encoder"
        ]["embedding"]["projection"]["kernel"]
        for count in (channels, 3)
    ]
    patch = noise(16)
    np.testing.assert_allclose(
        patch.repeat(channels) @ kernels[0], patch.repeat(3) @ kernels[1], atol=1e-5
    )


def test_renamed_and_misshapen_tensors_are_named(tensors, tmp_path):
    tensors["other"] = tensors.pop("layers.0.blocks.0.norm2.bias")
    tensors["layers.0.blocks.0.mlp.fc1.weight"] = noise(4, 16)
    with pytest.raises(UserError) as error:
        load_small(tensors, tmp_path)
    assert "layers.0.blocks.0.norm2.bias is missing" in str(error.value)
    assert "mlp.fc1.weight has shape (4, 16), but the model needs (16, 4)" in str(error.value)


@pytest.mark.parametrize(("content", "cause"), [(None, "no file"), (b"\x80\x04", "no whole")])
def test_a_bad_file_is_an_error(tmp_path, content, cause):
    path = tmp_path / "swin.safetensors"
    if content:
        path.write_bytes(content)
    with pytest.raises(UserError, match=cause):
        load_pretrained(SMALL, shapes_of(SMALL), str(path))


@pytest.mark.full
def test_offline_with_nothing_cached_is_an_error_and_no_random_start(tmp_path):
    command = [sys.executable, "-m", "hst_jax", "train", "--config=demo:mt_unet,tiny"]
    command += [f"--config.model.pretrained={SWIN_TINY}", f"--workdir={tmp_path / 'run'}"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    result = subprocess.run(command, env=offline, capture_output=True, text=True)
    assert result.returncode == 1
    assert "--config.model.pretrained=FILE" in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "run/config.json").exists()


def swin_stages(images):
    """Each stage's output before its merging, by transformers in float64."""
    import torch
    import transformers

    # Loaded anew each time: a block that once saw a map of one window never shifts again.
    swin = transformers.SwinModel.from_pretrained(SWIN_TINY).double().eval()
    with torch.no_grad():
        output = swin(
            torch.tensor(images).permute(0, 3, 1, 2),
            output_hidden_states=True,
            output_hidden_states_before_downsampling=True,
        )
    return [state.permute(0, 2, 3, 1).numpy() for state in output.reshaped_hidden_states[1:]]


def stage_outputs(model, params, source, images, names):
    flat = traverse_util.flatten_dict(params) | load_pretrained(model, params, source).arrays

    def captured(params):
        _, state = model.apply(
            {"params": params}, images, capture_intermediates=lambda module, _: module.name in names
        )
        return [state["intermediates"][name]["__call__"][0] for name in names]

    return jax.device_get(jax.jit(captured)(traverse_util.unflatten_dict(flat)))


def assert_close(ours, theirs):
    """1e-4 on the first two stages. Later ones reach 400, where float32 itself steps by 3e-5."""
    assert ours.shape == theirs.shape
    assert np.abs(ours - theirs).max() < max(1e-4, 8e-6 * np.abs(theirs).max())


def picture(height, width):
    images = np.random.default_rng(0).random((1, height, width, 3), np.float32)
    return images, normalise(images)


@pytest.mark.full
@pytest.mark.parametrize(
    ("source", "shape"),
    [(SWIN_TINY, (224, 224)), ("timm/swin_tiny_patch4_window7_224.ms_in1k", (250, 270))],
)
def test_the_encoder_is_swin_t(source, shape):
    model = MultiTransformerUNet(
        depths=(2, 2, 6, 2), decoder_depths=(0, 0, 0), deformable_encoder=(), deformable_decoder=()
    )
    images, normalised = picture(*shape)
    names = [f"encoder{level}" for level in range(4)]
    ours = stage_outputs(model, random_params(model, images), source, images, names)
    for (stage,), theirs in zip(ours, swin_stages(normalised), strict=True):
        assert_close(stage, theirs)


@pytest.mark.full
def test_two_equal_branches_reproduce_swin_t():
    model = build_model(hst_jax.get_config("kvasir:hst_mrf_imagenet").model.to_dict(), 2)
    images, normalised = picture(224, 224)
    params = random_params(model, images)
    start = jax.jit(lambda: initial_variables(model, jax.random.key(0))["params"]["ape_0"])()
    params["ape_0"] = params["ape_1"] = start
    ours = stage_outputs(model, params, SWIN_TINY, images, ["stage3", "stage4", "stage5"])
    for branches, theirs in zip(ours, swin_stages(normalised)[:3], strict=True):
        assert len(branches) == 2
        for branch in branches:
            assert_close(branch, theirs)
