"""Checkpoints through the real Orbax, on a disk and at gs:// paths that lead to files."""

import asyncio
import functools
import os
import resource
import shutil
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import tensorstore as ts
from etils import epath
from etils.epath import backend
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from tensorboardX.event_file_writer import EventsWriter

from hst_jax import sharding
from hst_jax.errors import UserError
from hst_jax.runs import lock
from hst_jax.training import journal
from hst_jax.training.checkpoints import Checkpoints
from hst_jax.training.state import TrainState
from tests.training.running import results, train

# state_at(2) and state_at(4), as version 0.1.0 saved them on a disk with Orbax 0.11.36.
RELEASED = Path(__file__).with_name("saved_by_0.1.0")


def state_at(step, size=6):
    kernel = np.random.default_rng(step).random(size, np.float32)
    state = TrainState(np.int32(step), {"kernel": kernel}, {}, (2 * kernel,), np.int32(0))
    return jax.device_put(state, sharding.replicated(sharding.global_mesh()))


def checkpoints_in(place, keep=2):
    return Checkpoints(place.run, keep, sharding.global_mesh())


def save(place, *steps, size=6):
    with checkpoints_in(place) as checkpoints:
        for step in steps:
            checkpoints.save(step, state_at(step, size))


def resume(checkpoints, size=6):
    """The step that a run goes on from, once its state has proved to be that step's."""
    abstract = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state_at(0, size)
    )
    if (state := checkpoints.restore_latest(abstract)) is None:
        return None
    jax.tree.map(np.testing.assert_array_equal, state, state_at(int(state.step), size))
    return int(state.step)


def names(place):
    return sorted(path.name for path in place.files.iterdir())


def contents(place):
    return {path: path.read_bytes() for path in place.files.rglob("*") if path.is_file()}


@pytest.fixture
def disk(tmp_path):
    return SimpleNamespace(run=epath.Path(tmp_path / "run"), files=tmp_path / "run/checkpoints")


@pytest.fixture
def gs(tmp_path, monkeypatch):
    """Orbax sees gs:// and acts as in a bucket. Its three clients are led to files."""

    class Bucket(DirFileSystem):
        def _join(self, path):
            return super()._join(path.removeprefix("gs://"))

        def makedirs(self, *_, **__):
            """A folder appears with its first object."""

        mkdir = makedirs

        def mv(self, *_, **__):
            raise AssertionError("a bucket cannot rename a folder")

    def on_files(spec):
        if not isinstance(spec, dict):
            assert "gs://" not in str(spec)
            return spec
        if "bucket" in spec:
            return {"driver": "file", "path": f"{tmp_path}/{spec['bucket']}/{spec['path']}"}
        return {key: on_files(value) for key, value in spec.items()}

    def led_to_files(open_, kind):
        def opened(spec, **options):
            spec = spec if isinstance(spec, kind) else kind(spec)
            return open_(on_files(spec.to_json()), **options)

        return opened

    bucket = Bucket(str(tmp_path), LocalFileSystem(auto_mkdir=True))
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", lambda name: bucket)
    monkeypatch.setenv("EPATH_USE_TF", "false")
    monkeypatch.setattr(ts, "open", led_to_files(ts.open, ts.Spec))
    monkeypatch.setattr(ts.KvStore, "open", led_to_files(ts.KvStore.open, ts.KvStore.Spec))
    # Google's own client is asked only what kind of bucket this is.
    plain = SimpleNamespace(get_bucket=lambda _: None, get_storage_layout=lambda name: None)
    client = SimpleNamespace(Client=lambda: plain, StorageControlClient=lambda: plain)
    cloud = SimpleNamespace(storage=client, storage_control_v2=client)
    monkeypatch.setitem(sys.modules, "google.cloud", cloud)
    return SimpleNamespace(
        run=epath.Path("gs://bucket/run"), files=tmp_path / "bucket/run/checkpoints"
    )


@pytest.fixture(params=["disk", "gs"])
def place(request):
    return request.getfixturevalue(request.param)


class HeldWrites:
    """Inside the block, no array is written. What is there then is what a kill would leave."""

    def __enter__(self):
        self.released, self.open = threading.Event(), ts.open

        async def held(*arguments, **options):
            assert await asyncio.to_thread(self.released.wait, 60), "the caller waited for a write"
            return await self.open(*arguments, **options)

        ts.open = held

    def __exit__(self, *_):
        ts.open = self.open
        self.released.set()


def kill_while_saving(place, step):
    with checkpoints_in(place) as checkpoints, HeldWrites():
        checkpoints.save(step, state_at(step))
        left = shutil.copytree(place.files, place.files.with_name("left"))
    shutil.rmtree(place.files)
    left.rename(place.files)


def test_released_checkpoints_resume_untouched_and_new_ones_keep_their_layout(place):
    shutil.copytree(RELEASED, place.files)
    before = contents(place)
    with checkpoints_in(place) as checkpoints:
        assert resume(checkpoints) == 4
        assert contents(place) == before
        checkpoints.save(6, state_at(6))
    assert names(place) == ["4", "6"]
    assert set(os.listdir(RELEASED / "4")) <= set(os.listdir(place.files / "6"))
    assert resume(checkpoints_in(place)) == 6


@pytest.mark.parametrize("route", [("disk", "gs"), ("gs", "disk")], ids="-".join)
def test_a_copy_resumes_even_if_it_was_made_during_a_save(request, capsys, route):
    source, target = map(request.getfixturevalue, route)
    save(source, 2, 4)
    kill_while_saving(source, 6)
    shutil.copytree(source.files, target.files)
    assert resume(checkpoints_in(target)) == 4
    assert {"2", "4"} <= set(names(target))
    assert "damaged" not in capsys.readouterr().out


def test_a_run_killed_in_its_first_save_starts_again(place):
    kill_while_saving(place, 2)
    assert names(place) == ["2" if "gs://" in str(place.run) else "2.orbax-checkpoint-tmp"]
    with checkpoints_in(place) as checkpoints:
        assert resume(checkpoints) is None
        checkpoints.save(2, state_at(2))
    assert names(place) == ["2"]
    assert resume(checkpoints_in(place)) == 2


def test_a_run_killed_before_its_first_object_starts_again(gs):
    (gs.files / "2").mkdir(parents=True)
    assert resume(checkpoints_in(gs)) is None


@pytest.mark.parametrize("lost", [["d"], ["d", "_CHECKPOINT_METADATA"]], ids=str)
def test_an_incomplete_copy_is_refused_and_kept(place, lost):
    shutil.copytree(RELEASED / "4", place.files / "4", ignore=shutil.ignore_patterns(*lost))
    before = contents(place)
    with pytest.raises(UserError, match="No checkpoint"):
        resume(checkpoints_in(place))
    assert contents(place) == before


def test_a_damaged_checkpoint_stays_until_passed_and_displaces_no_whole_one(place):
    save(place, 2, 4)
    (place.files / "4/manifest.ocdbt").write_bytes(b"damaged")
    with checkpoints_in(place) as checkpoints:
        assert resume(checkpoints) == 2
        checkpoints.save(3, state_at(3))
        checkpoints.wait()
        assert names(place) == ["2", "3", "4"]
        checkpoints.save(5, state_at(5))
    assert names(place) == ["3", "5"]


@pytest.mark.parametrize("size", [2**18, 2**18 + 1], ids=["cut among devices", "whole"])
def test_steps_that_donate_the_state_go_on_while_it_is_written(place, size):
    step = jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)
    # From a step, as in a run: JAX never writes into memory that came from NumPy.
    state = jax.jit(lambda state: jax.tree.map(lambda x: x * 1, state))(state_at(4, size))
    save(place, 2, size=size)
    with checkpoints_in(place, keep=1) as checkpoints, HeldWrites():
        checkpoints.save(4, state)
        for _ in range(3):
            state = jax.block_until_ready(step(state))
        assert "2" in names(place)
    assert names(place) == ["4"]
    assert resume(checkpoints_in(place), size) == 4


@pytest.mark.parametrize("later", [[], [6]], ids=["at the end", "at the next save"])
@pytest.mark.parametrize("room", [0, 4000], ids=["no room for the record", "none for arrays"])
def test_a_failed_save_is_reported_and_costs_no_checkpoint(disk, later, room):
    save(disk, 1, 2, size=10_000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Could not save step 4 .*\nEarlier checkpoints"):
            save(disk, 4, *later, size=10_000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    if not room:  # else writes that outlast the failure may leave files
        assert names(disk) == ["1", "2"]
    assert {"1", "2"} <= set(names(disk))
    assert resume(checkpoints_in(disk), size=10_000) == 2


def test_a_second_ctrl_c_does_not_wait_for_the_save(disk):
    checkpoints = checkpoints_in(disk)
    with HeldWrites():
        checkpoints.save(2, state_at(2))
        with pytest.raises(KeyboardInterrupt), checkpoints:
            raise KeyboardInterrupt
        assert "2" not in names(disk)
    checkpoints.wait()


@pytest.mark.full
def test_a_run_copied_into_a_bucket_ends_on_the_same_bits(disk, gs, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(journal, "EventsWriter", lambda *_: EventsWriter(f"{tmp_path}/events"))
    monkeypatch.setattr(lock, "heartbeat", functools.partial(lock.heartbeat, period=0.05))
    train(disk.run)
    shutil.copytree(disk.run, gs.files.parent, ignore=shutil.ignore_patterns("6"))
    train(gs.run)
    assert "resumed from step 4" in capsys.readouterr().out
    assert results(gs.run) == results(disk.run)
    assert names(gs) == ["4", "6"]
