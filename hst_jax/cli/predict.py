"""`hst-jax predict`: write masks for new images."""

import argparse
from pathlib import Path

from hst_jax.cli.arguments import add_model_arguments
from hst_jax.console import say
from hst_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, required=True)
    add = parser.add_argument
    add("--images", nargs="+", action="extend", required=True, metavar="FILE_OR_FOLDER")
    add("--out", required=True, metavar="DIR", help="gets <stem>.png and predictions.csv")
    add("--probabilities", action="store_true", help="also write grey probability maps")
    add("--overlays", action="store_true", help="also draw each mask over its image")
    add("--uncertainty", action="store_true", help="also write maps of each pixel's entropy")


def run(args: argparse.Namespace) -> None:
    from hst_jax.inference.outputs import EXTRAS, predict_files
    from hst_jax.inference.review_table import FILE_NAME
    from hst_jax.inference.segmenter import load

    outcome = predict_files(
        load(args.workdir, flips=args.flips),
        args.images,
        args.out,
        extras=[extra for extra in EXTRAS if getattr(args, extra)],
        batch_size=args.batch_size,
    )
    if outcome.rows:
        say(f"Masks written to {args.out}: {len(outcome.rows)}")
        say(f"{Path(args.out) / FILE_NAME} lists the least confident first.")
    if outcome.problems:
        total = len(outcome.problems) + len(outcome.rows)
        heading = f"{len(outcome.problems)} of {total} files could not be read:"
        raise UserError("\n".join([heading, *outcome.problems]))
