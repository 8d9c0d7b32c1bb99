"""Arguments that several commands share."""

import argparse


def add_model_arguments(parser: argparse.ArgumentParser, *, required: bool) -> None:
    parser.add_argument(
        "--workdir",
        nargs="+",
        action="extend",
        required=required,
        metavar="RUN",
        help="a run folder; several make an ensemble",
    )
    parser.add_argument("--flips", action="store_true", help="average over the run's own flips")
    parser.add_argument(
        "--batch-size", type=int, metavar="N", help="images held at once; changes no result"
    )


def millimetres(text: str) -> tuple[float, ...]:
    return tuple(map(float, text.split(",")))


def add_format_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=("markdown", "csv", "latex"), default="markdown")
