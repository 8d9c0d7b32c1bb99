"""A run needs nothing but its folder, whatever the presets have become."""

import json
import shlex
import shutil

import pytest

import hst_jax
from hst_jax.cli import main
from hst_jax.config import hardware, sizes
from hst_jax.config.loading import shipped_configs
from hst_jax.errors import UserError
from hst_jax.runs.folder import Run
from tests.training.running import SPEC, losses, overrides, results, train


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder, {"seed": 3})
    return folder


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "a run")


@pytest.fixture
def stopped(finished):
    shutil.rmtree(finished / "checkpoints/6")
    return finished


@pytest.fixture
def retuned(monkeypatch):
    changes = {"model.width": 8, "data.size": 48, "train.beta2": 0.9, "train.batch_size": 4}
    monkeypatch.setitem(sizes._BY_MODEL["tiny"], "unet", changes)


def test_the_folder_alone_resumes(unbroken, stopped, retuned):
    assert main(["train", f"--workdir={stopped}", "--config.checkpoint.keep=3"]) == 0
    assert results(stopped) == results(unbroken)


def test_the_command_that_began_it_resumes_and_names_what_it_keeps(
    unbroken, stopped, retuned, capsys
):
    train(stopped, {"seed": 3})
    assert results(stopped) == results(unbroken)
    assert "--config.model.width=4" in capsys.readouterr().out


def test_a_run_that_is_older_than_a_key_resumes(unbroken, stopped, retuned):
    stored = json.loads((stopped / "config.json").read_text())
    for key in ("level_rates", "beta1", "beta2", "schedule"):
        del stored["train"][key]
    del stored["command"]
    (stopped / "config.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match="seed is 3 there and 0 here"):
        train(stopped)
    train(stopped, {"seed": 3})
    assert results(stopped) == results(unbroken)


@pytest.mark.parametrize(
    ("changes", "difference"),
    [({}, "seed is 3 there and 0"), ({"seed": 3, "model.width": 6}, "width is 4 there and 6")],
)
def test_a_key_that_either_command_set_must_agree(unbroken, stopped, retuned, changes, difference):
    with pytest.raises(UserError, match=difference) as refusal:
        train(stopped, changes)
    _, *advised = shlex.split(str(refusal.value).splitlines()[-1])
    assert main(advised) == 0
    assert results(stopped) == results(unbroken)


def test_a_change_in_python_is_no_change_of_a_preset(finished):
    config = hst_jax.get_config(SPEC, overrides({"seed": 3}))
    config.train.learning_rate /= 2
    with pytest.raises(UserError, match="learning_rate is"):
        hst_jax.train(config, finished)


@pytest.mark.parametrize("length", ["steps=10", "epochs=4"])
def test_a_finished_run_is_extended_and_its_score_says_so(unbroken, finished, length):
    hst_jax.resume(finished, [f"--config.train.{length}"])
    assert (len(Run(finished).splits()["train"]), len(losses(finished))) == (20, 10)
    assert losses(finished)[:6] == losses(unbroken)
    assert "Training was extended from 6 to 10 steps." in Run(finished).data()["notes"]
    extended = results(finished)
    train(finished, {"seed": 3})  # the first command still finds its run
    assert results(finished) == extended
    assert Run(finished).finished()


def test_a_mistyped_extension_can_be_corrected(finished):
    run = Run(finished)
    run.update(run.settings().with_keys({"train.steps": 80_000}))
    with pytest.raises(UserError, match="80000 there and 6 here"):
        hst_jax.resume(finished, ["--config.train.steps=6"])
    hst_jax.resume(finished, ["--config.train.steps=8"])
    assert len(losses(finished)) == 8
    assert [note for note in run.data()["notes"] if "extended" in note] == [
        "Training was extended from 6 to 8 steps."
    ]


def test_an_edited_config_file_is_no_change_of_a_preset(finished, tmp_path):
    source = shipped_configs()["demo"].read_text()
    (tmp_path / "demo.py").write_text(
        source.replace('"synthetic"}', '"synthetic", "augment.hue": 0.0}')
    )
    config = hst_jax.get_config(f"{tmp_path}/demo.py:unet,tiny", overrides({"seed": 3}))
    with pytest.raises(UserError, match=r"augment\.hue is 0\.02 there"):
        hst_jax.train(config, finished)


def test_without_checkpoints_it_cannot_be_extended(unbroken, finished):
    shutil.rmtree(finished / "checkpoints")
    with pytest.raises(UserError, match="init_from"):
        hst_jax.resume(finished, ["--config.train.steps=9"])
    assert results(finished) == results(unbroken)


def test_a_pod_run_keeps_its_recipe_on_another_device_count(tmp_path, monkeypatch):
    keys = {"model.width": 2, "model.levels": 1, "data.size": 8, "data.synthetic_count": 24}
    keys |= {"train.steps": 2, "train.validations": 1}
    for devices in (16, 2):
        monkeypatch.setattr(hardware, "_devices", lambda count=devices: range(count))
        arguments = [f"--config.{key}={value}" for key, value in keys.items()]
        hst_jax.train(hst_jax.get_config("demo:unet,pod", arguments), tmp_path)
    assert Run(tmp_path).settings().train.batch_size == 32
