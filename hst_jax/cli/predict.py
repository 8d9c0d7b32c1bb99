"""`hst-jax predict`: write masks for new pictures, volumes and videos."""

import argparse
from pathlib import Path

from hst_jax.cli.arguments import add_model_arguments, millimetres
from hst_jax.console import say
from hst_jax.errors import UserError

_SPACING = "between (slices,) rows and columns, in place of each file's own"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, required=True)
    add = parser.add_argument
    add("--images", nargs="+", action="extend", required=True, metavar="FILE_OR_FOLDER")
    add("--out", required=True, metavar="DIR", help="gets the masks and their tables")
    add("--probabilities", action="store_true", help="also write grey probability maps")
    add("--overlays", action="store_true", help="also draw each mask over its image")
    add("--uncertainty", action="store_true", help="also write maps of each pixel's entropy")
    add("--spacing", type=millimetres, default=(), metavar="MM,...", help=_SPACING)
    add("--no-cleanup", action="store_true", help="keep all components, and threshold at 0.5")


def run(args: argparse.Namespace) -> None:
    from hst_jax.inference.outputs import EXTRAS, predict_files
    from hst_jax.inference.review_table import FILE_NAME, LESIONS
    from hst_jax.inference.segmenter import load

    outcome = predict_files(
        load(args.workdir, flips=args.flips, cleanup=not args.no_cleanup),
        args.images,
        args.out,
        extras=[extra for extra in EXTRAS if getattr(args, extra)],
        spacing=args.spacing,
        batch_size=args.batch_size,
    )
    if outcome.rows:
        say(f"Masks written to {args.out}: {len(outcome.rows)}")
        say(f"{Path(args.out) / FILE_NAME} lists the least confident first.")
        say(f"Lesions measured in {Path(args.out) / LESIONS}: {len(outcome.lesions)}")
    if outcome.problems:
        heading = f"{len(outcome.problems)} of {outcome.inputs} files could not be read:"
        raise UserError("\n".join([heading, *outcome.problems]))
