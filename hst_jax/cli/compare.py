"""`hst-jax compare`: compare evaluations image by image."""

import argparse
import sys

from hst_jax.cli.arguments import add_format_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="EVAL_DIR", help="the first is the baseline")
    parser.add_argument("--metrics", default="", metavar="dice,hd95", help="default: all")
    add_format_argument(parser)


def run(args: argparse.Namespace) -> None:
    from hst_jax.evaluation.compare import compare

    sys.stdout.write(compare(args.folders, args.metrics.replace(",", " ").split(), args.format))
