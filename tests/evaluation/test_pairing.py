"""`eval` finds its pairs as training does."""

import shlex
import shutil

import pytest

import hst_jax
from tests.evaluation.drawing import bar, folder_flags
from tests.evaluation.stored_runs import labelled, stand_in_for_training

TRUTHS, PREDICTIONS = (bar(0, 20), bar(0, 2)), (bar(10, 30), bar(0, 2))  # Dice 0.5 and 1


def named(pattern, masks):
    return {pattern.format(number): mask for number, mask in enumerate(masks)}


@pytest.mark.parametrize(
    ("truth", "prediction"),
    [("x{}_lesion", "x{}"), ("imgy{}", "imgx{}"), ("0{}_manual1", "0{}_test"), ("{}", "{}_unet")],
)
def test_names_may_differ_by_any_affix(tmp_path, run_eval, truth, prediction):
    flags = folder_flags(tmp_path, named(prediction, PREDICTIONS), named(truth, TRUTHS))
    assert run_eval(*flags)["dice"]["mean"] == 0.75


def test_two_observers_are_asked_about(tmp_path, run_eval, refusal):
    truths = named("a{}_1stHO", TRUTHS) | named("a{}_2ndHO", PREDICTIONS)
    flags = folder_flags(tmp_path, named("a{}", PREDICTIONS), truths)
    message = refusal("eval", *flags, "--only-predicted", f"--out={tmp_path}/eval")
    lines = [shlex.split(line, comments=True) for line in message.splitlines() if "  --" in line]
    assert [run_eval(*flags, *line)["dice"]["mean"] for line in lines] == [0.75, 1]


def test_one_observer_against_another_in_one_folder(tmp_path, run_eval):
    folder_flags(tmp_path, {}, named("a{}", TRUTHS) | named("a{}_b", PREDICTIONS))
    flags = f"--truth={tmp_path}/truth/{{id}}_b.png", f"--predictions={tmp_path}/truth"
    assert run_eval(*flags)["dice"]["mean"] == 0.75


def test_a_mask_never_borrows_anothers_prediction(tmp_path, run_eval):
    truths = named("a{}", TRUTHS) | named("a{}_later", TRUTHS[::-1])
    metrics = run_eval(
        *folder_flags(tmp_path, named("a{}", PREDICTIONS), truths), "--only-predicted"
    )
    assert (metrics["n"], metrics["dice"]["mean"]) == (2, 0.75)


@pytest.mark.full
def test_a_run_finds_its_masks_again_and_takes_a_pasted_line(tmp_path, run_eval, refusal):
    data, run = labelled(tmp_path / "data", range(8)), tmp_path / "run"
    (data / "masks").rename(data / "first")
    keys = [f"--config.data.root={data}", f"--config.data.cache_dir={tmp_path}/cache"]
    config = hst_jax.get_config("custom:unet,tiny", [*keys, "--config.data.masks=f*/{id}*.png"])
    stand_in_for_training(config, run)
    before = run_eval(f"--workdir={run}")["dice"]
    shutil.copytree(data / "first", data / "second")
    shutil.rmtree(tmp_path / "cache")
    assert run_eval(f"--workdir={run}")["dice"] == before
    flags = f"--workdir={run}", f"--data={data}"
    (line,) = [line for line in refusal("eval", *flags).splitlines() if "='second/" in line]
    assert run_eval(*flags, *shlex.split(line, comments=True))["n"] == 8
