"""`hst-jax train`."""

import argparse

import hst_jax
from hst_jax import hosts
from hst_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        metavar="NAME_OR_FILE[:PRESET,...]",
        help="such as kvasir:mt_unet,cpu or configs/demo.py; without it, --workdir resumes",
    )
    parser.add_argument("--workdir", help="the run's folder (default runs/<config and presets>)")
    parser.epilog = "Set any key of the config with --config.KEY=VALUE."
    parser.set_defaults(overrides=[])
    hosts.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if not (args.config or args.workdir):
        raise UserError("Give --config=NAME to train, or --workdir=RUN to resume a run.")
    hosts.start(args)
    if args.config:
        hst_jax.train(hst_jax.get_config(args.config, args.overrides), args.workdir)
    else:
        hst_jax.resume(args.workdir, args.overrides)
