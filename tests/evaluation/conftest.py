import json

import pytest

from hst_jax.cli import main


@pytest.fixture
def run_eval(tmp_path):
    """Run `hst-jax eval` with the flags, and return what it wrote to metrics.json."""

    def run(*flags, out="eval"):
        assert main(["eval", *flags, f"--out={tmp_path / out}"]) == 0
        return json.loads((tmp_path / out / "metrics.json").read_text())

    return run


@pytest.fixture
def refusal(capsys):
    """Run a command that must fail, and return its message."""

    def run(*arguments):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == 1
        return capsys.readouterr().err

    return run
