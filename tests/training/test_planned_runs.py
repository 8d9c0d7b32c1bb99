"""Runs of `custom`: volumes, crops, a budget of minutes, and an early stop."""

import shutil

import pytest

import hst_jax
from hst_jax.config.settings import Settings
from hst_jax.errors import UserError
from hst_jax.runs.folder import Run
from hst_jax.runs.weights import load_weights
from hst_jax.training import budget, validation
from tests.data import shapes_to_learn as sets
from tests.training.running import results, train

SMALL = ("model.width=4", "model.levels=2", "checkpoint.every_steps=20")


def custom(root, *keys, spec="custom:unet"):
    return hst_jax.get_config(spec, [f"--config.{key}" for key in (f"data.root={root}", *keys)])


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    return sets.volumes(tmp_path_factory.mktemp("volumes") / "data")


@pytest.mark.full
def test_volumes_are_learnt_scored_whole_and_resumed_exactly(volumes, tmp_path):
    config = custom(volumes, *SMALL, "train.steps=80", "train.learning_rate=0.02")
    hst_jax.train(config, tmp_path / "a")
    stored = load_weights(tmp_path / "a")
    assert (stored.plan.context, stored.plan.crops) == (1, True)
    assert stored.reasons == Run(tmp_path / "a").settings().reasons != ()
    scores = hst_jax.evaluate(tmp_path / "a", split="validation")
    assert scores["dice"]["mean"] == pytest.approx(stored.validation_dice, abs=1e-6)
    assert stored.validation_dice > 0.9

    shutil.copytree(tmp_path / "a", tmp_path / "b")
    shutil.rmtree(tmp_path / "b/checkpoints/80")
    hst_jax.train(config, tmp_path / "b")
    assert results(tmp_path / "b") == results(tmp_path / "a")


@pytest.mark.full
def test_minutes_become_steps_once_and_train_as_those_steps_do(volumes, tmp_path, monkeypatch):
    measure = budget.seconds_a_step
    monkeypatch.setattr(budget, "_TIMED_SECONDS", 0.01)
    monkeypatch.setattr(budget, "seconds_a_step", lambda *parts: measure(*parts) + 1000)
    config = custom(volumes, *SMALL, "train.minutes=500")
    hst_jax.train(config, tmp_path / "a")
    steps = Run(tmp_path / "a").settings().train.steps
    assert 25 <= steps < 30

    shutil.copytree(tmp_path / "a", tmp_path / "b")
    shutil.rmtree(tmp_path / f"b/checkpoints/{steps}")
    monkeypatch.delattr(budget, "seconds_a_step")
    hst_jax.train(config, tmp_path / "b")
    fixed = custom(volumes, *SMALL, f"train.steps={steps}", "train.validations=10")
    hst_jax.train(fixed, tmp_path / "c")
    assert results(tmp_path / "a") == results(tmp_path / "b")
    assert results(tmp_path / "a")[1] == results(tmp_path / "c")[1]


@pytest.mark.parametrize("validation_seconds", [0.1, 8, 500])
def test_steps_and_validations_fit_the_time_that_is_left(monkeypatch, validation_seconds):
    monkeypatch.setattr(budget.time, "monotonic", lambda: 100.0)
    train = budget.Budget(700.0, 1e9).fitted(Settings(), 0.2, validation_seconds, 9999).train
    validating = train.validations * validation_seconds / train.validation_stride
    assert 540 < 0.2 * train.steps + validating < 600
    assert validating < 60
    assert train.validations >= 3


def test_slow_validation_never_leaves_a_run_untrained(monkeypatch):
    monkeypatch.setattr(budget.time, "monotonic", lambda: 0.0)
    settings = Settings().with_keys({"train.minutes": 10})
    assert budget.Budget(600.0, 1e9).fitted(settings, 0.2, 300, 2).train.steps > 1000


def test_slow_preparation_never_leaves_a_run_untrained(monkeypatch, capsys):
    monkeypatch.setattr(budget.time, "monotonic", lambda: 5000.0)
    settings = Settings().with_keys({"train.minutes": 10})
    assert budget.Budget(600.0, 1e9).fitted(settings, 0.2, 0.1, 50).train.steps > 1000
    assert "will take longer" in " ".join(capsys.readouterr().out.split())


def test_two_lengths_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"train\.minutes and train\.steps"):
        train(tmp_path, {"train.minutes": 1})


def test_a_flat_run_ends_at_the_same_step_after_a_resume_and_can_be_extended(tmp_path, monkeypatch):
    scores = {2: 0.0, 4: 0.0, 6: 0.0, 8: 0.6, 10: 0.6005, 12: 0.59}
    validate = validation.Validator.validate

    def scripted(self, step, state):
        self._mean_dice = lambda _: scores.get(step, 0.9)
        return validate(self, step, state)

    monkeypatch.setattr(validation.Validator, "validate", scripted)
    keys = {"train.steps": 16, "train.validations": 8, "train.patience": 0.25}
    train(tmp_path, keys)
    run, unbroken = Run(tmp_path), results(tmp_path)
    assert (run.history()[-1]["step"], run.finished()) == (12, True)
    train(tmp_path, keys)
    assert results(tmp_path) == unbroken
    shutil.rmtree(tmp_path / "checkpoints/12")
    train(tmp_path, keys)
    assert results(tmp_path) == unbroken
    hst_jax.resume(tmp_path, ["--config.train.steps=17"])
    assert (run.history()[-1]["step"], run.finished()) == (17, True)


def test_a_run_that_starts_at_half_size_is_not_flat_before_full_size_and_resumes_exactly(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(validation.Validator, "_mean_dice", lambda *_: 0.6)
    keys = {"train.steps": 16, "train.validations": 8, "train.patience": 0.25}
    keys |= {"train.half_size": 0.5, "checkpoint.keep": 9}
    train(tmp_path, keys)
    unbroken = results(tmp_path)
    assert Run(tmp_path).history()[-1]["step"] == 12
    for step in (8, 10, 12):
        shutil.rmtree(tmp_path / f"checkpoints/{step}")
    train(tmp_path, keys)
    assert results(tmp_path) == unbroken


@pytest.mark.full
def test_minutes_allow_for_the_cost_of_either_size(volumes, tmp_path, monkeypatch):
    def by_rows(step, state, batches):
        return 100.0 * next(batches)["mask"].shape[1]

    monkeypatch.setattr(budget, "seconds_a_step", by_rows)
    keys = ("train.minutes=600", "train.half_size=0.8", "plan.shape=16,16")
    hst_jax.train(custom(volumes, *SMALL, *keys), tmp_path)
    steps = Run(tmp_path).settings().train.steps
    assert 0.88 * 36000 < steps * (0.8 * 800 + 0.2 * 1600) < 36000


@pytest.mark.full
def test_flips_never_swap_left_and_right(tmp_path):
    root = sets.lungs(tmp_path / "data", side=32)
    keys = ("model.width=8", "train.steps=150", "train.learning_rate=0.02")
    hst_jax.train(custom(root, *keys), tmp_path / "run")
    assert hst_jax.evaluate(tmp_path / "run", flips=True)["dice"]["mean"] > 0.9


@pytest.mark.full
def test_fine_tuning_takes_the_earlier_model_and_its_input(volumes, tmp_path):
    hst_jax.train(custom(volumes, *SMALL, "train.steps=2", "plan.context=2"), tmp_path / "a")
    again = custom(volumes, f"init_from={tmp_path / 'a'}", "train.steps=2", spec="custom")
    hst_jax.train(again, tmp_path / "b")
    first, second = (load_weights(tmp_path / name) for name in "ab")
    assert (second.model, second.plan) == (first.model, first.plan)
    assert Run(tmp_path / "b").settings().train.loss == "batch_dice_ce"
