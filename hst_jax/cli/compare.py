"""`hst-jax compare`: compare evaluations image by image."""

import argparse
import sys

from hst_jax.cli.arguments import add_format_argument
from hst_jax.console import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="EVAL_DIR", help="the first is the baseline")
    parser.add_argument("--metrics", default="", metavar="dice,hd95", help="default: all")
    parser.add_argument(
        "--seeds",
        default="",
        metavar="0,1,2",
        help="of repeated runs; they fill each path's {seed}",
    )
    add_format_argument(parser)


def run(args: argparse.Namespace) -> None:
    from hst_jax.evaluation.comparison.compare import compare

    metrics, seeds = (listed.replace(",", " ").split() for listed in (args.metrics, args.seeds))
    sys.stdout.write(printable(compare(args.folders, metrics, args.format, seeds)))
