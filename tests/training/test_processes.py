"""Runs in real processes: kills, other device counts, and two hosts on loopback."""

import csv
import shutil
import signal
import socket

import numpy as np
import pytest

from hst_jax.runs.folder import Run
from tests.training.running import finish, launch, launch_training, losses, results, wait_until

pytestmark = pytest.mark.full

# Wide enough for FSDP to cut kernels, and with 13 test images.
RUN = {"model.width": 16, "train.steps": 12, "data.synthetic_count": 52, "data.test_share": 0.25}
LONG = RUN | {"train.steps": 100_000, "checkpoint.every_steps": 10}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    finish(launch_training(folder, RUN, devices=1))
    return folder


def host_flags():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = (f"--coordinator={address}", "--hosts=2", "--host-timeout=30")
    return [(*shared, f"--host-index={index}") for index in (0, 1)]


def two_hosts(folder, changes):
    return [launch_training(folder, changes, flags) for flags in host_flags()]


def rows(folder):
    with open(folder / "per_image.csv", encoding="utf-8-sig") as file:
        return [(row["id"], row["dice"]) for row in csv.DictReader(file)]


def test_kills_at_any_moment_end_on_the_same_bits(unbroken, tmp_path):
    moments = [
        "config.json",  # before the first step
        "checkpoints/4.orbax-checkpoint-tmp*",  # during a save
        "weights.safetensors",  # weights newer than any checkpoint
    ]
    for pattern in moments:
        process = launch_training(tmp_path, RUN, devices=1)
        wait_until(lambda pattern=pattern: any(tmp_path.glob(pattern)), process)
        process.kill()
        process.communicate()
    assert "resumed from step" in finish(launch_training(tmp_path, RUN, devices=1))
    assert results(tmp_path) == results(unbroken)


def test_eight_devices_resume_and_evaluate_a_run_of_one(unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints/12")
    output = finish(launch_training(folder, RUN | {"compute.sharding": "fsdp"}, devices=8))
    assert "resumed from step 10" in output
    np.testing.assert_allclose(losses(folder), losses(unbroken), rtol=1e-4)
    finish(launch("eval", f"--workdir={folder}", devices=8))
    assert [id_ for id_, _ in rows(folder / "eval")] == Run(folder).splits()["test"]
    assert len(rows(folder / "eval")) == 13


def test_two_hosts_train_stop_resume_and_evaluate_as_one_does(unbroken, tmp_path):
    changes = RUN | {"compute.sharding": "fsdp", "compute.micro_batches": 2}
    leader, other = two_hosts(tmp_path, changes)
    wait_until((tmp_path / "checkpoints/2").exists, other)
    other.terminate()  # a signal to one host stops both, at one step
    assert "Stopped, with step" in finish(leader, 128 + signal.SIGTERM)
    assert "loss" not in finish(other, 128 + signal.SIGTERM)

    leader, other = two_hosts(tmp_path, changes)
    assert "resumed from step" in finish(leader)
    finish(other)
    np.testing.assert_allclose(losses(tmp_path), losses(unbroken), rtol=1e-3)
    assert len(list(tmp_path.glob("events.*"))) == 2  # the leader's, for each start

    for process in [launch("eval", f"--workdir={tmp_path}", *flags) for flags in host_flags()]:
        finish(process)
    finish(launch("eval", f"--workdir={tmp_path}", f"--out={tmp_path / 'alone'}", devices=1))
    assert rows(tmp_path / "eval") == rows(tmp_path / "alone")

    shutil.rmtree(tmp_path / "checkpoints/12")
    assert "resumed from step 10" in finish(launch_training(tmp_path, RUN, devices=1))
    np.testing.assert_allclose(losses(tmp_path), losses(unbroken), rtol=1e-3)


@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_host_is_killed_the_other_ends_with_an_error(tmp_path, victim):
    hosts = two_hosts(tmp_path, LONG)
    try:
        wait_until((tmp_path / "checkpoints/10").exists, hosts[victim])
        hosts[victim].kill()
        output, _ = hosts[1 - victim].communicate(timeout=200)
        assert hosts[1 - victim].returncode != 0, output
    finally:
        for host in hosts:
            host.kill()
            host.communicate()


def test_a_refusal_ends_both_hosts(unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    for process in two_hosts(folder, RUN | {"seed": 1}):
        assert "seed is 0 there and 1 here" in finish(process, 1)
