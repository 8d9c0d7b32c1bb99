import copy
import pickle
import shlex
import subprocess
import sys
import types
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hst_jax
from hst_jax.cli import main
from hst_jax.config import hardware
from hst_jax.config.checks import checked_settings
from hst_jax.config.experiment import experiment
from hst_jax.config.loading import shipped_configs
from hst_jax.config.overrides import as_arguments
from hst_jax.config.presets import MODELS
from hst_jax.config.sizes import SIZES
from hst_jax.models.registry import build_model


@pytest.mark.parametrize("name", shipped_configs())
def test_any_model_at_any_size_fits_any_experiment(name):
    for model in MODELS:
        for size in ("", *SIZES):
            config = hst_jax.get_config(f"{name}:{model},{size}")
            assert checked_settings(config.to_dict()).to_dict() == config.to_dict()
            assert build_model(config.model.to_dict(), 2).outputs == 1
            assert size != "tiny" or not config.model.pretrained


def test_without_presets_a_config_is_its_papers_recipe():
    config = hst_jax.get_config("configs/kvasir.py")
    train = config.train
    assert (config.model.name, config.model.width, config.data.size) == ("hst_mrf", 96, 512)
    assert (train.epochs, train.steps, train.batch_size) == (200, 0, 16)
    assert (train.learning_rate, train.weight_decay) == (1e-4, 1e-2)
    second = hst_jax.get_config("covid_ct")
    assert (second.model.name, second.train.epochs, second.data.size) == ("mt_unet", 300, 512)


@given(st.permutations(["hst_mrf_imagenet", "no_sca", "cpu", "paper_split"]))
def test_the_order_of_presets_does_not_matter(presets):
    expected = hst_jax.get_config("clinicdb:hst_mrf_imagenet,no_sca,cpu,paper_split")
    assert hst_jax.get_config("clinicdb:" + ",".join(presets)).to_dict() == expected.to_dict()


@pytest.mark.parametrize("name", ["covid_ct", "chest_xray"])
def test_chests_stay_upright_and_grey(name):
    augment = hst_jax.get_config(f"{name}:unet,cpu").augment
    assert not any([augment.flip_vertical, augment.quarter_turns, augment.hue, augment.saturation])
    assert augment.rotation <= 15


@given(
    st.fixed_dictionaries(
        {
            "data.root": st.text(),
            "data.classes": st.lists(st.tuples(*[st.integers(0, 255)] * 3)).map(tuple),
            "data.class_names": st.sampled_from([(), ("fond", "l'é sion")]),
            "data.paper_split": st.booleans(),
            "train.level_rates": st.lists(st.floats(0, 1)).map(tuple),
            "train.learning_rate": st.floats(0, 1),
        }
    )
)
def test_the_arguments_that_a_message_advises_set_its_values(values):
    config = hst_jax.get_config("demo", shlex.split(as_arguments(values)))
    assert {key: config[key] for key in values} == values


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("size", ["cpu", "gpu"])
def test_a_size_keeps_the_weights_that_a_config_names(model, size):
    config = experiment("mine", size, model, {"model.pretrained": "mine.safetensors"})
    assert config.model.pretrained == "mine.safetensors"


def test_configs_are_locked():
    with pytest.raises(AttributeError, match="batch_size"):
        hst_jax.get_config("demo").train.batchsize = 4


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("window", "-1000,400", (-1000, 400)),
        ("window", "(-1000.5, 400)", (-1000.5, 400)),
        ("classes", "0,128,#ff0000", (0, 128, "#ff0000")),
        ("classes", "(0,0,0),(255,0,0)", ((0, 0, 0), (255, 0, 0))),
        ("classes", "[[0, 0, 0], [255, 0, 0]]", ((0, 0, 0), (255, 0, 0))),
        ("classes", "[0, (255, 0, 0)]", (0, (255, 0, 0))),
        ("ignore", "255", (255,)),
        ("ignore", "", ()),
        ("class_names", "background, ground glass", ("background", "ground glass")),
        ("class_names", "['lung', 'True']", ("lung", "True")),
        ("root", "2024", "2024"),
        ("group_pattern", r"^(\d+)=", r"^(\d+)="),
        ("paper_split", "False", False),
    ],
)
def test_values_are_read_as_typed(key, text, value):
    assert hst_jax.get_config("demo", [f"--config.data.{key}={text}"]).data[key] == value


def test_typed_epochs_replace_a_presets_steps():
    train = hst_jax.get_config("kvasir:cpu", ["--config.train.epochs", "3"]).train
    assert (train.epochs, train.steps) == (3, 0)


@given(st.integers(1, 1024))
def test_the_pod_rule_keeps_rate_times_steps(devices):
    with mock.patch.object(hardware, "_devices", return_value=range(devices)):
        train = hst_jax.get_config("kvasir:pod").train
        batch, rate, epochs = train.batch_size, train.learning_rate, train.epochs
    assert batch % devices == 0
    assert batch >= max(16, 2 * devices)
    assert rate * epochs / batch == pytest.approx(1e-4 * 200 / 16, rel=0.01)


def test_making_a_config_does_not_even_import_jax():
    code = """import sys, hst_jax
for spec in ("custom", "custom:hst_mrf", "kvasir:pod"):
    config = hst_jax.get_config(spec, ["--config.train.batch_size=64"])
    config.data.root, config.train.steps = "here", 5
sys.exit("jax" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_custom_follows_the_hardware_but_for_the_keys_that_were_set(monkeypatch, model, platform):
    config = hst_jax.get_config(f"custom:{model}", ["--config.data.size=224"])
    config = pickle.loads(pickle.dumps(copy.deepcopy(config)))
    monkeypatch.setattr(hardware, "_devices", lambda: [types.SimpleNamespace(platform=platform)])
    named = hst_jax.get_config(f"custom:{model},{platform}", ["--config.data.size=224"])
    assert config.to_dict() | {"presets": named.presets, "basis": named.basis} == named.to_dict()


def test_pod_scales_for_a_typed_batch_too():
    train = hst_jax.get_config("kvasir:pod", ["--config.train.batch_size=1024"]).train
    assert (train.learning_rate, train.epochs) == (pytest.approx(8e-4), 1600)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config=demo --config.model.name=unet", "Choose a model by its preset"),
        ("--config=kvasr", "Did you mean 'kvasir'"),
        ("--config=nowhere/mine.py:cpu", "no config file nowhere/mine.py"),
        ("--config=kvasir:cpuu", "hst_mrf_imagenet"),
        ("--config=kvasir:cpu,gpu", "each choose the size"),
        ("--config=kvasir:mt_unet,no_ape", "does not fit the model 'mt_unet'"),
        ("--config=kvasir:mt_unet,no_skips,same_scale_skips", "both set model.skips"),
        ("--config=demo --config.train.batchsize=4", "Did you mean 'train.batch_size'"),
        ("--config=demo --config.train.steps=many", "must be a whole number"),
        ("--config=demo --config.train.steps", "needs a value"),
        ("--config=demo --config.train.steps=-1", "train.steps must be 0 or more"),
        ("--config=demo --config.train.learning_rate=nan", "must be above 0"),
        ("--config=demo --config.compute.sharding=model", "one of data, fsdp"),
        ("--config=demo --config.model.heads=3,3,3", "3 does not divide"),
        ("--config=demo --config.train.batch_size=5", "Sizes that do: 4, 6, 8"),
        ("--config=demo --config.model.norm=batch --config.compute.micro_batches=2", "accumulate"),
        ("--config=demo --config.train.level_rates=0,slow", "must be a list of numbers"),
        ("--config=demo --config.train.beta2=1", "must be below 1"),
        ("--config=demo --config.model.norm=instance", "group or batch"),
        ("--config.seed=1", "is not a run folder"),
        ("--config=demo --steps=3", "--config.KEY=VALUE"),
        ("--config=demo --hosts=2", "--coordinator"),
    ],
)
def test_mistakes_end_with_a_message_and_leave_nothing(arguments, message, capsys, tmp_path):
    assert main(["train", f"--workdir={tmp_path / 'run'}", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
