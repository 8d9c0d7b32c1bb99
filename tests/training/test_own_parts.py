"""Training a user's own module, with a user's own loss."""

import functools
import shutil

import flax.linen as nn
import numpy as np
import optax
import pytest

import hst_jax
from hst_jax import losses, models
from hst_jax.errors import UserError
from hst_jax.runs.weights import load_weights
from hst_jax.training.recipe import name_of_loss
from tests.inference.stored import photograph
from tests.training import running

KEYS = {"train.learning_rate": 0.05, "train.steps": 60, "checkpoint.every_steps": 30}


class Net(nn.Module):
    outputs: int = 2
    stride: int = 1

    @nn.compact
    def __call__(self, images, train=False):
        place = self.param("place", nn.initializers.zeros, (*images.shape[1:3], 8))
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Conv(8, (3, 3))(images))
        x = nn.Dropout(0.1, deterministic=not train)(nn.relu(x + place))
        return nn.Conv(self.outputs, (1, 1), self.stride)(x)


def entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels.astype(int)).mean()


def config(changes=None):
    return hst_jax.get_config(running.SPEC, running.overrides(KEYS | (changes or {})))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    hst_jax.train(config(), folder, model=Net(), loss=entropy)
    return folder


def test_it_learns_predicts_and_exports(trained, tmp_path):
    assert hst_jax.evaluate(trained, model=Net(), out=tmp_path / "eval")["dice"]["mean"] > 0.7
    assert hst_jax.load(trained, model=Net()).inspect(photograph(0)).probabilities.shape[0] == 1
    exported = hst_jax.export(trained, tmp_path / "m", "stablehlo", model=Net())
    assert exported.input_shape == (32, 32, 3)


def test_it_resumes_to_the_same_bits_but_only_with_the_same_parts(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints/60")
    for parts, message in (
        ({}, r"Net\(outputs=2, stride=1\).*model="),
        ({"model": Net()}, "entropy.*loss="),
        ({"model": Net(1), "loss": entropy}, "outputs=2.* there"),
        ({"model": Net(), "loss": losses.dice}, "entropy.* there"),
    ):
        with pytest.raises(UserError, match=message):
            hst_jax.resume(folder, **parts)
    with pytest.raises(UserError, match="another run"):
        hst_jax.train(config(), folder)
    hst_jax.resume(folder, model=Net(), loss=entropy)
    assert running.results(folder) == running.results(trained)


@pytest.mark.parametrize(("model", "message"), [(None, "model="), (Net(3), "trained with")])
def test_loading_needs_the_same_module(trained, model, message):
    with pytest.raises(UserError, match=message):
        hst_jax.load(trained, model=model)


@pytest.mark.parametrize(
    ("model", "message"),
    [(Net(3), "gives 3 logits"), (Net(stride=2), "images' own size"), (Net, "an instance")],
)
def test_a_module_that_does_not_fit_is_refused_before_a_step(tmp_path, model, message):
    with pytest.raises(UserError, match=message):
        hst_jax.train(config(), tmp_path, model=model)
    assert not (tmp_path / "config.json").exists()


def test_ignored_pixels_reach_only_a_loss_that_knows_of_them(tmp_path):
    data = running.write_data(tmp_path / "data", classes=3) | {"data.ignore": 2, "train.steps": 1}
    with pytest.raises(UserError, match="argument `ignore`"):
        hst_jax.train(config(data), tmp_path / "run", model=Net(), loss=entropy)

    def ignored_share(logits, labels, ignore):
        return (labels == ignore).mean() + 0 * logits.mean()

    hst_jax.train(
        config(data | {"augment.probability": 0}), tmp_path / "run", model=Net(), loss=ignored_share
    )
    assert running.losses(tmp_path / "run") == [pytest.approx(1 / 3, abs=0.03)]


def test_one_of_our_models_gets_the_datas_classes_and_loads_alone(tmp_path):
    data = running.write_data(tmp_path / "data", classes=3) | {"train.steps": 1}
    hst_jax.train(config(data), tmp_path / "run", model=models.UNet(width=2, levels=1))
    assert len(hst_jax.load(tmp_path / "run").inspect(photograph(0)).probabilities) == 3


@pytest.mark.full
def test_an_encoder_under_a_decoder_trains_with_remat(tmp_path):
    encoder = models.SwinEncoder(width=8, depths=(1, 0), heads=(1, 1), window=4)
    model = models.EncoderDecoder(encoder, models.SCADecoder())
    hst_jax.train(
        config({"compute.remat": "on", "train.learning_rate": 0.01}), tmp_path, model=model
    )
    assert hst_jax.evaluate(tmp_path, model=model)["dice"]["mean"] > 0.7


class Idiomatic(nn.Module):
    width = 4  # no field, so only the weights' shapes can tell that it has changed

    @nn.compact
    def __call__(self, images, deterministic):
        init = nn.with_partitioning(nn.initializers.lecun_normal(), (None,) * 4)
        x = nn.PReLU()(
            nn.Conv(self.width, (3, 3), kernel_init=init, param_dtype="bfloat16")(images)
        )
        x = nn.BatchNorm(use_running_average=deterministic)(x)
        x = nn.Dropout(0.1, deterministic=deterministic, rng_collection="drop_path")(x)
        if not deterministic:
            self.sow("auxiliary", "logits", nn.Conv(1, (1, 1), name="side")(x))
        return nn.WeightNorm(nn.Conv(1, (1, 1), name="last"))(x)


def test_flaxs_idioms_train_and_load(tmp_path, monkeypatch):
    hst_jax.train(config({"train.steps": 2}), tmp_path, model=Idiomatic())
    assert load_weights(tmp_path).variables["batch_stats"]["BatchNorm_0"]["mean"].any()
    assert hst_jax.load(tmp_path, model=Idiomatic()).predict(photograph(0)).shape == (37, 53)
    monkeypatch.setattr(Idiomatic, "width", 5)
    for opening in (hst_jax.load, hst_jax.resume):
        with pytest.raises(UserError, match=r"\(4,\) there and \(5,\) in the model"):
            opening(tmp_path, model=Idiomatic())


@pytest.mark.parametrize("weights", [tuple, np.array, lambda x: {"of": x}, lambda x: Net(*x)])
def test_arguments_of_any_kind_tell_two_losses_apart(weights):
    first, again, other = (
        name_of_loss(functools.partial(entropy, weights=weights(x)))
        for x in ([1, 0], [1, 0], [0, 1])
    )
    assert first == again != other
