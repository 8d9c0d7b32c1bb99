import errno
import shutil
import threading
import zipfile

import pytest

from hst_jax.errors import UserError
from hst_jax.runs import mirror
from hst_jax.runs.mirror import mirrored


@pytest.fixture
def run(tmp_path):
    return tmp_path / "runs/run"


@pytest.fixture
def drive(tmp_path):
    return tmp_path / "drive"


def save(run, step):
    for name in ("config.json", f"checkpoints/{step}/d/arrays", "weights.safetensors"):
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text(f"step {step}")


def train(run, drive, *steps):
    for step in steps:
        with mirrored(run, drive):
            save(run, step)


def after_a_lost_runtime(run, drive):
    shutil.rmtree(run)
    with mirrored(run, drive):
        return [path.read_text() for path in run.glob("checkpoints/*/d/arrays")]


def test_the_newest_checkpoint_comes_back_and_no_file_in_drive_is_replaced(run, drive, tmp_path):
    train(run, drive, 8, 9)
    for path in drive.iterdir():
        (tmp_path / path.name).hardlink_to(path)
    (run / "checkpoints/12.orbax-checkpoint-tmp").mkdir()
    train(run, drive, 10, 11)
    assert after_a_lost_runtime(run, drive) == ["step 11"]
    assert [path.samefile(tmp_path / path.name) for path in drive.iterdir()] == [True, True]


def test_a_run_is_copied_while_it_trains(run, drive, monkeypatch):
    copied, copy = threading.Event(), mirror._copy
    monkeypatch.setattr(mirror, "_copy", lambda *paths: (copy(*paths), copied.set()))
    save(run, 1)
    with mirrored(run, drive, minutes=1e-4):
        assert copied.wait(200)
    assert after_a_lost_runtime(run, drive) == ["step 1"]


@pytest.mark.parametrize(
    "damage", [lambda whole: whole[:-40], lambda whole: whole.replace(b"step 2", b"step 7")]
)
def test_a_damaged_copy_gives_way_to_the_one_before_and_is_overwritten_first(run, drive, damage):
    train(run, drive, 1, 2)
    older, newer = drive / "copy-1.zip", drive / "copy-0.zip"
    newer.write_bytes(damage(newer.read_bytes()))
    before = older.read_bytes()
    assert after_a_lost_runtime(run, drive) == ["step 1"]
    assert older.read_bytes() == before


def test_a_full_drive_ends_nothing_and_keeps_the_last_copy(run, drive, monkeypatch, capsys):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    train(run, drive, 1)
    with monkeypatch.context() as patch:
        patch.setattr(zipfile.ZipFile, "write", full)
        train(run, drive, 2, 3)
    assert "No space left" in capsys.readouterr().out
    assert after_a_lost_runtime(run, drive) == ["step 1"]


def test_another_run_does_not_overwrite_the_copy(run, drive):
    train(run, drive, 9)
    shutil.rmtree(run)
    train(run, None, 1)
    with pytest.raises(UserError, match="would be overwritten"):
        train(run, drive, 2)
    assert after_a_lost_runtime(run, drive) == ["step 9"]
