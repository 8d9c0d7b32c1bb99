"""The `hst-jax` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Sequence

from hst_jax.console import printable
from hst_jax.errors import UserError

_COMMANDS = {
    "train": "train a model, or resume its run",
    "eval": "score a run, or any tool's predictions",
    "predict": "write masks for new images",
    "accept": "let checked predictions serve as true masks",
    "check": "audit a data set before training",
    "compare": "compare evaluations image by image",
    "reproduce": "run a paper's folds or ablations and print its table",
    "export": "write a model as ONNX or StableHLO",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    chooser = argparse.ArgumentParser(prog="hst-jax", description="Medical image segmentation.")
    commands = chooser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = chooser.parse_args(argv[:1]).command

    command = importlib.import_module(f"hst_jax.cli.{name}")
    parser = argparse.ArgumentParser(
        prog=f"hst-jax {name}", description=_COMMANDS[name], allow_abbrev=False
    )
    command.add_arguments(parser)
    args, extra = parser.parse_known_args(argv[1:])
    # A command that sets a default for `overrides` takes --config.KEY=VALUE.
    if hasattr(args, "overrides"):
        args.overrides = extra
    elif extra:
        parser.error(printable(f"unrecognized arguments: {' '.join(extra)}"))
    try:
        _check_homes(argv)
        return command.run(args) or 0
    except (UserError, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _check_homes(argv: Sequence[str]) -> None:
    """Without a home, pathlib crashes on `~`, and etils makes a folder of that name."""
    for argument in argv:
        found = re.match(r"(?:--[\w.-]+=)?(~[\w.-]*)(/|$)", argument)
        if found and os.path.expanduser(found[1]) == found[1]:
            raise UserError(f"{argument}: {found[1]} has no home folder here. Give the whole path.")
