import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.step_time.__main__ import save_row, take_turns

ROOT = Path(__file__).parents[2]


def test_sides_alternate_and_the_first_call_is_not_a_warm_one(monkeypatch):
    clock, order = [0.0], []
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    monkeypatch.setattr("time.sleep", lambda _: None)

    def side(name, *seconds):
        answers = iter(seconds)

        def ask(_):
            order.append(name)
            clock[0] += 1
            return next(answers)

        return ask

    sides = {"a": side("a", 30, 9, 1, 2, 6), "b": side("b", 3, 9, 4, 4, 5)}
    assert take_turns(sides, "train", 3) == {"a": (2, 28), "b": (4, 0)}
    assert order == list("ab" * 5)


def test_a_partial_run_keeps_the_other_rows(tmp_path):
    path = tmp_path / "step_time.json"
    for model, seconds in (("hst_mrf", 1), ("mt_unet", 2), ("hst_mrf", 3)):
        save_row(path, {"model": model, "size": "cpu", "jax_s": seconds})
    rows = json.loads(path.read_text())
    assert {row["model"]: row["jax_s"] for row in rows} == {"hst_mrf": 3, "mt_unet": 2}
    assert len(rows) == 2


def test_it_needs_neither_grain_nor_tfds():
    code = (
        "import sys, benchmarks.step_time.__main__, benchmarks.step_time.jax_side\n"
        "sys.exit(bool({'grain', 'tensorflow_datasets'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.full
def test_a_tiny_run_writes_its_row(tmp_path):
    options = ("--parts=tiny", "--models=hst_mrf", "--no-compile", "--turns=1", f"--out={tmp_path}")
    command = [sys.executable, "-m", "benchmarks.step_time", *options]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    (row,) = json.loads((tmp_path / "step_time.json").read_text())
    assert (row["model"], row["size"], row["compiled_s"]) == ("hst_mrf", "tiny", None)
    assert f"{row['eager_s'] / row['jax_s']:.2f}" in printed
