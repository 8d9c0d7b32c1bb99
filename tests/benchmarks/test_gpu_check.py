import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.gpu_check import pieces, training, wheels
from benchmarks.gpu_check.__main__ import write_table

ROOT = Path(__file__).parents[2]


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 9000)
    for folder in ("source/inner", "bundle"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "source/inner/a").write_bytes(np.random.default_rng(0).bytes(20_000))
    pieces.pack(tmp_path / "source", tmp_path / "bundle", "data")
    return tmp_path / "bundle"


def test_pieces_are_small_and_join_again(bundle, tmp_path):
    assert max(path.stat().st_size for path in bundle.iterdir()) == 9000
    unpacked = pieces.unpack(bundle, "data", tmp_path)
    assert (unpacked / "inner/a").read_bytes() == (tmp_path / "source/inner/a").read_bytes()


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"cut")])
def test_a_lost_or_cut_piece_is_named(bundle, tmp_path, damage):
    damage(bundle / "data.1")
    with pytest.raises(SystemExit, match=r"data\.1"):
        pieces.unpack(bundle, "data", tmp_path)
    assert not list(tmp_path.glob("data-*"))


@pytest.mark.full
def test_the_bundle_has_every_dependency_that_the_node_lacks():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = {canonicalize_name(Requirement(text).name) for text in declared}
    on_node = wheels.names_in("Package Version\n------- -------\nPillow 11.0\nml_collections==1.1")
    missing = wheels.missing(on_node, "3.12")
    with_jax = wheels.closure(wheels.ON_EVERY_NODE, "3.12")
    assert names - missing.keys() - with_jax.keys() == {"pillow", "ml-collections"}
    assert {"promise", "jax2onnx"} <= missing.keys()  # a dependency's own, and an extra's
    assert not {"jax", "jaxlib", "numpy"} & missing.keys()


def test_rates_leave_out_the_first_steps():
    lines = [(2, 3, 90), (50, 100, 1), (100, 120, 2), (150, 400, 6)]
    log = "\n".join(f"step {n}/150  loss 1  {s} images/s  data wait {w}%" for n, s, w in lines)
    assert training.rates(log) == (120, 3)


def test_the_table_never_mixes_two_cards(tmp_path):
    for name, device in (("bench", "Old"), ("paper", "New")):
        part = {"device": device, "seconds": 60, "rows": [[f"of {device}", "1", ""]]}
        (tmp_path / f"{name}.json").write_text(json.dumps(part))
    table = write_table(tmp_path, "New")
    assert "of New" in table
    assert "Old" not in table


@pytest.mark.full
def test_a_part_that_meets_its_deadline_fails_and_a_rehearsal_passes(tmp_path, real_data):
    command = [sys.executable, "-m", "benchmarks.gpu_check", f"--out={tmp_path}", "--parts=paper"]
    command.append(f"--data={real_data / 'Kvasir-SEG'}")

    def run(*arguments):
        done = subprocess.run([*command, *arguments], cwd=ROOT, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    assert run() == (
        1,
        "JAX sees no GPU. Install the `cuda` extra, or rehearse with ARGS=--small.\n",
    )
    status, output = run("--small", "--minutes=0")
    assert (status, "stopped after 0 minutes" in output) == (1, True)
    status, output = run("--small")
    assert (status, "Hours of steps in 200 epochs" in output) == (0, True)
