"""`hst-jax eval`: score a run, or any tool's predictions."""

import argparse

from hst_jax import hosts
from hst_jax.cli.arguments import add_model_arguments, millimetres
from hst_jax.config.overrides import data_settings
from hst_jax.errors import UserError
from hst_jax.evaluation.protocols import PROTOCOLS, Scoring
from hst_jax.metrics.surface import HD95_RULES

_LAYOUT_OPTIONS = ("image_folder", "mask_folder", "image_pattern", "mask_pattern")
_RUN_OPTIONS = ("data", "data_root", *_LAYOUT_OPTIONS, "split", "flips", "no_cleanup", "batch_size")
_MASK_KEYS = ("classes", "class_names", "ignore")
_FOLDER_OPTIONS = ("images", "only_predicted", "resize", "class_names")
_SHARED_OPTIONS: tuple[str, ...] = (
    "out",
    "group_pattern",
    "protocol",
    "hd95_rule",
    "tolerance",
    "size",
    "spacing",
)
_SHARED_OPTIONS += ("classes", "ignore")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, required=False)
    parser.add_argument("--out", metavar="DIR", help="the evaluation folder (default: RUN/eval)")

    add = parser.add_argument_group("a run's images").add_argument
    add("--split", choices=("test", "validation"), help="validation goes to RUN/eval-validation")
    add("--no-cleanup", action="store_true", help="keep all components, and threshold at 0.5")
    add("--data-root", "--config.data.root", metavar="FOLDER", help="the run's data, if it moved")
    add("--data", metavar="FOLDER", help="other labelled images; goes to RUN/eval-FOLDER")
    for kind in ("image", "mask"):
        flags = f"--{kind}-folder", f"--config.data.{kind}_folder"
        add(*flags, metavar="NAME", help=f"with --data: its {kind} folder, if oddly named")
        flags = f"--{kind}-pattern", f"--config.data.{kind}s"
        add(*flags, metavar="PATH", help=f"its {kind}s, such as '{kind}s/{{id}}.png'")

    add = parser.add_argument_group("any tool's predictions, in place of a run").add_argument
    add("--predictions", metavar="DIR", help="masks or grey probability maps; or 'DIR/{id}_a.png'")
    add("--truth", metavar="DIR", help="the true masks, under matching names; or such a pattern")
    add("--images", metavar="DIR", help="the images, for the report and their pixel spacing")
    add("--only-predicted", action="store_true", help="leave out masks that have no prediction")
    add("--resize", action="store_true", help="bring each prediction to its mask's size")
    for key in _MASK_KEYS:
        flag = f"--{key.replace('_', '-')}"
        add(flag, f"--config.data.{key}", metavar="A,B,...", help=f"as a config's data.{key}")

    add = parser.add_argument_group("scoring").add_argument
    add("--protocol", help=f"{', '.join(PROTOCOLS)} (default: {Scoring.protocol})")
    add("--hd95-rule", choices=HD95_RULES, help=f"default: {Scoring.hd95_rule}")
    add("--tolerance", type=float, help=f"of surface Dice, px or mm (default: {Scoring.tolerance})")
    add("--size", type=int, metavar="N", help="score at NxN px, not at each mask's own size")
    add("--spacing", type=millimetres, metavar="MM,...", help="between (slices,) rows and columns")
    flags = "--group-pattern", "--config.data.group_pattern"
    add(*flags, metavar="REGEX", help="finds the patient or video in a file's name")
    hosts.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    given = {
        k: value for k, value in vars(args).items() if value is not None and value is not False
    }
    own: tuple[str, ...]
    foreign: tuple[str, ...]
    if args.workdir:
        mode, own, foreign = "--workdir", _RUN_OPTIONS, ("predictions", "truth", *_FOLDER_OPTIONS)
    elif args.predictions and args.truth and args.out:
        mode, own, foreign = "--predictions", _FOLDER_OPTIONS, _RUN_OPTIONS
    else:
        raise UserError("Give --workdir=RUN, or --predictions=DIR --truth=DIR --out=DIR.")
    if misplaced := [f"--{name.replace('_', '-')}" for name in foreign if name in given]:
        raise UserError(f"{', '.join(misplaced)} cannot be used with {mode}.")
    options = {name: given[name] for name in (*own, *_SHARED_OPTIONS) if name in given}
    typed = {key: options[key] for key in _MASK_KEYS if key in options}
    settings = data_settings([f"--config.data.{key}={text}" for key, text in typed.items()])
    options |= {key: getattr(settings, key) for key in typed}

    hosts.start(args)
    if args.workdir:
        from hst_jax.evaluation.runs import evaluate

        evaluate(args.workdir, cleanup=not options.pop("no_cleanup", False), **options)
    else:
        from hst_jax.evaluation.predictions import evaluate_predictions

        evaluate_predictions(args.predictions, args.truth, **options)
