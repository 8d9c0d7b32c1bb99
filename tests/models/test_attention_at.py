import numpy as np
import pytest

import hst_jax
from hst_jax.config.plan import Plan
from hst_jax.data.class_map import ClassMap
from hst_jax.errors import UserError
from hst_jax.models.registry import build_model
from hst_jax.runs.weights import StoredWeights, save_weights
from tests.models.checking import random_params


def test_windows_and_sampling_points_lie_where_the_geometry_says(tmp_path):
    spec = hst_jax.get_config("demo:mt_unet,deformable_encoder,tiny").model.to_dict()
    params = random_params(build_model(spec, 2), np.zeros((1, 32, 32, 3), np.float32))
    params["encoder0_deformable"]["attention"]["offset_net"]["offsets"]["kernel"] *= 0
    path = tmp_path / "weights.safetensors"
    save_weights(
        path,
        StoredWeights({"params": params}, spec, ClassMap.binary().to_json(), Plan(shape=(32, 32))),
    )

    # The first level has 8 x 8 tokens, each of 10 x 20 of this image's pixels.
    image = np.random.default_rng(0).integers(256, size=(80, 160, 3), dtype=np.uint8)
    layers = hst_jax.attention_at(path, image, row=35, column=150)

    def tokens(name):
        places = (layers[name].points + 0.5) / [10, 20] - 0.5
        return [sorted(set(axis.round(3))) for axis in places.T]

    assert tokens("encoder0/block_0") == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert tokens("encoder0/block_1") == [[2, 3, 4, 5], [6, 7]]
    assert tokens("encoder0_deformable") == [[1.75, 5.25]] * 2
    assert [layer.weights.sum() for layer in layers.values()] == pytest.approx([1] * 7, abs=1e-5)
    with pytest.raises(UserError, match="outside the image"):
        hst_jax.attention_at(path, image, row=80, column=0)


def test_a_vits_token_sees_every_patch(tmp_path):
    spec = hst_jax.get_config("demo:best,tiny").model.to_dict()
    variables = {"params": random_params(build_model(spec, 2), np.zeros((1, 32, 48, 3), "f"))}
    path, plan = tmp_path / "weights.safetensors", Plan(shape=(32, 48))
    save_weights(path, StoredWeights(variables, spec, ClassMap.binary().to_json(), plan))
    layers = hst_jax.attention_at(path, np.zeros((32, 48, 3), np.uint8), row=20, column=40)
    assert list(layers) == ["block0", "block1"]
    centres = [[y, x] for y in (7.5, 23.5) for x in (7.5, 23.5, 39.5)]
    assert layers["block1"].points.tolist() == centres
    assert layers["block1"].weights.sum() == pytest.approx(1)
