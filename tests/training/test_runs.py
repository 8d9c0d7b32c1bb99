"""Whole runs, in this process."""

import errno
import functools
import json
import os
import resource
import shutil
import signal

import numpy as np
import pytest
import safetensors.numpy
from etils import epath
from PIL import Image
from tensorboardX.event_file_writer import EventsWriter

import hst_jax
from hst_jax.config.settings import Settings
from hst_jax.errors import UserError
from hst_jax.runs import lock
from hst_jax.runs.folder import Run
from hst_jax.runs.weights import load_weights
from hst_jax.training import fitting, journal, progress
from hst_jax.training.checkpoints import Checkpoints
from hst_jax.training.progress import Progress
from tests.training.running import losses, results, train, write_data


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder)
    return folder


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "moved")


def at_step(monkeypatch, when, action):
    """Call `action` once, when the loop records that step."""
    update, pending = Progress.update, [action]

    def spied(self, step, *rest):
        if step == when and pending:
            pending.pop()()
        return update(self, step, *rest)

    monkeypatch.setattr(Progress, "update", spied)


def test_a_run_folder_holds_what_the_docs_say(unbroken):
    config = json.loads((unbroken / "config.json").read_text())
    assert (config["format_version"], config["train"]["steps"]) == (2, 6)
    assert "jax" in config["versions"]
    ids = [id_ for split in Run(unbroken).splits().values() for id_ in split]
    assert len(ids) == len(set(ids)) == 24
    history = Run(unbroken).history()
    assert [row["step"] for row in history] == [1, 2, 3, 4, 5, 6]
    assert sorted(path.name for path in (unbroken / "checkpoints").iterdir()) == ["4", "6"]
    (events,) = unbroken.glob("events.out.tfevents.*")
    assert b"validation_dice" in events.read_bytes()

    best = max((row["validation_dice"], row["step"]) for row in history if "validation_dice" in row)
    stored = load_weights(unbroken)
    assert (stored.validation_dice, stored.step) == best


def test_validation_scores_what_evaluation_scores(copy):
    scores = hst_jax.evaluate(copy, split="validation")
    assert scores["dice"]["mean"] == pytest.approx(load_weights(copy).validation_dice, abs=1e-3)


@pytest.mark.parametrize(
    ("number", "stop"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_saves_and_the_run_ends_on_the_same_bits(
    unbroken, tmp_path, monkeypatch, capsys, number, stop
):
    handler = signal.getsignal(number)
    at_step(monkeypatch, 1, lambda: signal.raise_signal(number))
    with pytest.raises(stop):
        train(tmp_path, {"checkpoint.every_steps": 100})
    assert signal.getsignal(number) is handler
    stopped = len(losses(tmp_path))
    train(tmp_path)
    assert stopped < 6
    assert f"resumed from step {stopped}" in capsys.readouterr().out
    assert results(tmp_path) == results(unbroken)


def flip_bits(folder):
    for path in folder.glob("**/d/*"):
        content = np.frombuffer(path.read_bytes(), np.uint8).copy()
        content[len(content) // 2] ^= 1
        path.write_bytes(content.tobytes())


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: [os.truncate(path, 9) for path in folder.rglob("*") if path.is_file()],
        lambda folder: (shutil.rmtree(folder), folder.mkdir()),
        flip_bits,
    ],
    ids=["truncated", "emptied", "flipped bits"],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(unbroken, copy, capsys, damage):
    damage(copy / "checkpoints/6")
    train(copy)
    output = capsys.readouterr().out
    assert "Checkpoint 6 is damaged" in output
    assert "resumed from step 4" in output
    assert results(copy) == results(unbroken)


def test_a_run_with_no_readable_checkpoint_is_not_restarted(unbroken, copy):
    for step in (4, 6):
        flip_bits(copy / f"checkpoints/{step}")
    with pytest.raises(UserError, match="No checkpoint"):
        train(copy)
    assert results(copy) == results(unbroken)


def test_a_full_disk_leaves_the_last_checkpoint_and_weights_whole(
    unbroken, tmp_path, monkeypatch, caplog
):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    save = Checkpoints.save

    def fill_the_disk_at_step_4(self, step, state):
        self.wait()
        if step == 4:  # the history still fits under the limit, a checkpoint does not
            resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
        save(self, step, state)

    monkeypatch.setattr(Checkpoints, "save", fill_the_disk_at_step_4)
    try:
        with pytest.raises(UserError, match="Could not save step 4"):
            train(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        monkeypatch.undo()
    assert [path.name for path in tmp_path.glob("checkpoints/?")] == ["2"]
    assert "Traceback" not in caplog.text
    assert load_weights(tmp_path).step == 3
    train(tmp_path)
    assert results(tmp_path) == results(unbroken)


def test_a_stop_claims_no_save_that_fails(tmp_path, monkeypatch, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def stop_on_a_full_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
        signal.raise_signal(signal.SIGTERM)

    at_step(monkeypatch, 1, stop_on_a_full_disk)
    try:
        with pytest.raises(UserError, match="Could not save step"):
            train(tmp_path, {"checkpoint.every_steps": 100, "train.validations": 1})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Stopped" not in capsys.readouterr().out


def test_a_failed_write_keeps_the_old_file(copy, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = sorted(copy.iterdir()), results(copy)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        Run(copy).write_history([])
    assert (sorted(copy.iterdir()), results(copy)) == before


def test_repeated_non_finite_steps_stop_the_run_with_the_cause(tmp_path):
    with pytest.raises(UserError, match=r"non-finite.*the loss is nan"):
        train(tmp_path, {"train.learning_rate": 1e30, "train.steps": 30})
    assert not Run(tmp_path).finished()


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"model.width": 8}, "model.width is 4 there and 8 here"),
        ({"seed": 1}, "seed is 0 there and 1 here"),
        ({"train.steps": 5}, "train.steps is 6 there and 5 here"),
        ({"data.synthetic_count": 25}, "data.synthetic_count is 24 there"),
    ],
)
def test_another_run_is_refused_with_the_difference(unbroken, copy, changes, difference):
    with pytest.raises(UserError, match=difference):
        train(copy, changes)
    assert results(copy) == results(unbroken)


def test_how_a_run_executes_may_change(unbroken, copy):
    shutil.rmtree(copy / "checkpoints/6")
    train(copy, {"compute.micro_batches": 2, "compute.remat": "on", "log.every_steps": 1})
    np.testing.assert_allclose(losses(copy), losses(unbroken), rtol=1e-4)


def test_data_is_known_by_content_not_place(tmp_path, capsys):
    changes = write_data(tmp_path / "here")
    train(tmp_path / "run", changes)
    changes["data.root"] = (tmp_path / "here").rename(tmp_path / "there")
    train(tmp_path / "run", changes)
    assert "resumed from step 6" in capsys.readouterr().out
    assert hst_jax.evaluate(tmp_path / "run")["n"] == len(Run(tmp_path / "run").splits()["test"])

    Image.new("L", (40, 32)).save(tmp_path / "there/masks/3.png")
    with pytest.raises(UserError, match="an image or a mask is not"):
        train(tmp_path / "run", changes)


def test_test_images_never_affect_the_weights(tmp_path):
    changes = write_data(tmp_path / "data")
    (tmp_path / "data/train.txt").write_text("\n".join(map(str, range(10))))
    (tmp_path / "data/test.txt").write_text("10\n11")
    train(tmp_path / "first", changes)
    Image.new("RGB", (40, 32), "white").save(tmp_path / "data/images/10.png")
    Image.new("L", (40, 32)).save(tmp_path / "data/masks/11.png")
    train(tmp_path / "second", changes)
    assert results(tmp_path / "first") == results(tmp_path / "second")


def test_results_without_a_config_are_not_overwritten(copy):
    (copy / "config.json").unlink()
    with pytest.raises(UserError, match="cannot be resumed"):
        train(copy)


def test_a_folder_in_use_is_refused(copy):
    with lock.exclusive(epath.Path(copy)), pytest.raises(UserError, match="in use by a live run"):
        train(copy)


def test_a_heartbeat_tells_a_live_run_from_a_dead_one(tmp_path):
    folder = epath.Path(tmp_path)
    (folder / lock.LOCK_NAME).write_bytes(b"left by a killed run")
    with (
        lock.heartbeat(folder, period=0.01),
        pytest.raises(UserError, match="in use"),
        lock.heartbeat(folder, period=0.5),
    ):
        pass
    assert not list(tmp_path.iterdir())


def test_fine_tuning_takes_all_but_the_heads_for_another_class_count(unbroken, tmp_path, capsys):
    changes = write_data(tmp_path / "data", classes=3)
    train(tmp_path / "run", changes | {"init_from": unbroken, "train.learning_rate": 1e-9})
    assert "heads start at random" in capsys.readouterr().out
    old, new = (
        safetensors.numpy.load_file(f / "weights.safetensors") for f in (unbroken, tmp_path / "run")
    )
    assert new["params/head/bias"].shape == (3,)
    for name in old.keys() - {"params/head/bias", "params/head/kernel"}:
        np.testing.assert_allclose(new[name], old[name], atol=1e-6)


def test_fine_tuning_states_a_leak_and_resumes_without_its_source(copy, tmp_path, capsys):
    changes = {"init_from": copy, "data.split_seed": 5}
    train(tmp_path / "run", changes)
    assert any("fine-tuned" in note for note in hst_jax.evaluate(tmp_path / "run")["notes"])
    shutil.rmtree(copy)
    train(tmp_path / "run", changes)
    assert "resumed from step 6" in capsys.readouterr().out


def test_fine_tuning_another_model_names_the_difference(unbroken, tmp_path):
    with pytest.raises(UserError, match=r"add:\s+--config\.model\.width=4$"):
        train(tmp_path, {"init_from": unbroken, "model.width": 8})


def test_the_time_left_allows_for_the_steps_at_full_size(monkeypatch, capsys):
    keys = {"train.steps": 20, "train.half_size": 0.5, "log.every_steps": 1}
    clock = iter(np.cumsum([0] + [1.0] * 10 + [4.0] * 10))
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": clock.__next__}))
    with Progress(Settings().with_keys(keys), start=0) as shown:
        for step in range(1, 12):
            shown.update(step, 0.5, waited=0)
    lines = capsys.readouterr().out.splitlines()
    assert "0:00:45 left" in lines[4]
    assert "0:00:36 left" in lines[10]


@pytest.mark.parametrize(("seconds", "advised"), [(60, True), (0.5, False)])
def test_a_run_of_days_names_the_cpu_preset(monkeypatch, capsys, seconds, advised):
    settings = Settings().with_keys({"train.steps": 10000})
    clock = iter(np.arange(100) * seconds)
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": clock.__next__}))
    with Progress(settings, start=0) as shown:
        for step in range(1, 30):
            shown.update(step, 0.5, waited=0)
    output = capsys.readouterr().out
    assert output.count("6.9 days") == output.count("`cpu` preset") == advised
    assert f"loss 0.5000  {16 / seconds:.3g} images/s" in output


def test_a_finished_run_without_checkpoints_is_not_trained_again(unbroken, copy, capsys):
    shutil.rmtree(copy / "checkpoints")
    train(copy)
    assert "has finished already" in capsys.readouterr().out
    assert results(copy) == results(unbroken)


def test_a_start_that_saved_nothing_takes_a_mended_config(unbroken, tmp_path, monkeypatch):
    at_step(monkeypatch, 1, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, {"train.steps": 7})
    train(tmp_path)
    assert results(tmp_path) == results(unbroken)


def test_another_programs_config_is_not_overwritten(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(UserError, match="not hst-jax's"):
        train(tmp_path)


def test_a_signal_in_the_last_step_is_not_lost(unbroken, tmp_path, monkeypatch):
    at_step(monkeypatch, 6, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(tmp_path)
    assert results(tmp_path) == results(unbroken)


def test_a_run_and_its_prepared_data_may_be_in_a_bucket(unbroken, tmp_path, bucket, monkeypatch):
    # Orbax and tensorboardX have bucket clients of their own, so they write to the disk here.
    monkeypatch.setattr(
        fitting, "Checkpoints", lambda _, *rest: Checkpoints(epath.Path(tmp_path), *rest)
    )
    monkeypatch.setattr(journal, "EventsWriter", lambda *_: EventsWriter(f"{tmp_path}/events"))
    monkeypatch.setattr(lock, "heartbeat", functools.partial(lock.heartbeat, period=0.05))
    changes = {"data.cache_dir": "gs://bucket/cache"}
    train("gs://bucket/run", changes)
    assert results(epath.Path("gs://bucket/run")) == results(unbroken)
    assert not bucket.exists(f"gs://bucket/run/{lock.LOCK_NAME}")
    with pytest.raises(UserError, match="seed is 0 there"):
        train("gs://bucket/run", changes | {"seed": 1})
