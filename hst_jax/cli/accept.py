"""`hst-jax accept`: let predicted masks that someone has checked serve as true masks."""

import argparse
from pathlib import Path

from hst_jax.console import say
from hst_jax.errors import UserError
from hst_jax.io.names import find_images, holds_arrays, walk
from hst_jax.io.png_marks import accept


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("masks", nargs="+", type=Path, metavar="FILE_OR_FOLDER")
    parser.epilog = "It removes the marks of `hst-jax predict`, and changes no pixel."


def run(args: argparse.Namespace) -> None:
    files: list[Path] = []
    for path in map(Path.expanduser, args.masks):
        if not path.exists():
            raise UserError(f"{path} does not exist.\nGive a mask or a folder of masks.")
        files += (
            [*find_images(path), *filter(holds_arrays, walk(path))] if path.is_dir() else [path]
        )
    say(f"Predicted masks accepted as true masks: {sum(map(accept, files))}")
