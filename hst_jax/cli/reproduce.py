"""`hst-jax reproduce`: train a paper's folds or ablations, and print its table."""

import argparse
import posixpath
import re
from collections.abc import Sequence

from etils import epath
from ml_collections import ConfigDict

import hst_jax
from hst_jax import hosts
from hst_jax.cli.arguments import add_format_argument
from hst_jax.config.presets import ABLATIONS, ABLATIONS_OF, MODELS
from hst_jax.config.settings import Settings, flatten
from hst_jax.console import say
from hst_jax.errors import UserError
from hst_jax.evaluation.comparison.paper_table import Result, paper_table
from hst_jax.evaluation.comparison.published import NO_PAPER, PAPER_TABLES, PaperTable
from hst_jax.evaluation.report.tables import FORMATS
from hst_jax.io.output_folder import OutputFolder
from hst_jax.io.privacy import without_folders
from hst_jax.runs.folder import default_workdir

_BASELINES = ("unet", "swin_unet")
# Keys that say where or how a run executes, and not what it learns.
_NOT_RECIPE = (
    "presets",
    "basis",
    "data.root",
    "data.cache_dir",
    "data.fold",
    "data.synthetic_count",
    "compute",
    "checkpoint",
    "log",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", required=True, metavar="NAME[:PRESET,...]", help="as for `train`")
    add("--ablations", action="store_true", help="also each of the model's ablations")
    add("--baselines", action="store_true", help="also U-Net and Swin-Unet")
    add("--workdir", default="runs/reproduce", help="gets a run each, and the table")
    add_format_argument(parser)
    hosts.add_arguments(parser)
    parser.epilog = "Keys are set for all runs as --config.KEY=VALUE."
    parser.set_defaults(overrides=[])


def run(args: argparse.Namespace) -> None:
    hosts.start(args)
    base = hst_jax.get_config(args.config, args.overrides)
    paper = PAPER_TABLES.get(base.name, NO_PAPER)
    root = epath.Path(args.workdir).expanduser()
    # All configs are built first, so that a mistake shows before days of training.
    plan = {
        variant: _folds(_spec(args.config, base, presets), args.overrides, root)
        for variant, presets in _variants(base, paper, args.ablations, args.baselines).items()
    }
    runs = {workdir: config for folds in plan.values() for workdir, config in folds.items()}
    options = [option for option in ("ablations", "baselines") if getattr(args, option)]
    name = "_".join([base.name, *base.presets, *options])
    files = {format: f"{name}.{suffix}" for format, suffix in FORMATS.items()}
    tables = OutputFolder(root, _looks_like_a_table, instead="")
    tables.check(files.values())
    for number, (workdir, config) in enumerate(runs.items(), start=1):
        say(f"\nRun {number} of {len(runs)}: {workdir}")
        hst_jax.train(config, workdir)

    results = [
        Result(variant, [_evaluate(workdir, protocol, paper) for workdir in folds])
        for variant, folds in plan.items()
        for protocol in paper.protocols
    ]
    if not hosts.is_leader():
        return
    notes = _notes(next(iter(runs.values())), paper, args.baselines)
    table = paper_table(results, paper, without_folders(notes))
    with tables:
        for format, file in files.items():
            tables.write(file, table.render(format))
    say(f"\n{table.render(args.format)}\nSaved as {root / name}.md, .csv and .tex.")


def _looks_like_a_table(file: epath.Path) -> bool:
    return bool(re.search(rb"Model\W+Protocol\W+Test set", file.read_bytes()))


def _variants(
    base: ConfigDict, paper: PaperTable, ablations: bool, baselines: bool
) -> dict[str, list[str]]:
    """The presets of each row of the table."""
    if given := [preset for preset in base.presets if preset in ABLATIONS]:
        raise UserError(f"Leave out '{given[0]}': --ablations runs it beside the full model.")
    named = [preset for preset in base.presets if preset in MODELS]
    shared = [preset for preset in base.presets if preset not in MODELS]
    if paper.figures:
        shared.append("paper_split")
    model = named[0] if named else paper.model or base.model.name
    variants = {model if named or paper.model else base.name: [*named, *shared]}
    if ablations:
        if model not in ABLATIONS_OF:
            raise UserError(f"{model} has no ablations. These have: {', '.join(ABLATIONS_OF)}.")
        for ablation in ABLATIONS_OF[model]:
            # The paper's figures are those of its own model's ablations.
            variant = ablation if model == paper.model else f"{model}, {ablation}"
            variants[variant] = [*named, ablation, *shared]
    if baselines:
        variants |= {name: [name, *shared] for name in _BASELINES if name not in variants}
    return variants


def _spec(given: str, base: ConfigDict, presets: Sequence[str]) -> str:
    source = given.rpartition(":")[0] if base.presets else given.removesuffix(":")
    return f"{source}:{','.join(presets)}"


def _folds(spec: str, overrides: Sequence[str], root: epath.Path) -> dict[epath.Path, ConfigDict]:
    """A run folder and a config for each fold, or for the one split."""
    folds = hst_jax.get_config(spec, overrides).data.folds
    configs = [
        hst_jax.get_config(spec, [*overrides, f"--config.data.fold={fold}"])
        for fold in range(max(folds, 1))
    ]
    return {
        root / posixpath.basename(default_workdir(Settings.from_dict(config.to_dict()))): config
        for config in configs
    }


def _evaluate(workdir: epath.Path, protocol: str, paper: PaperTable) -> epath.Path:
    out = workdir / ("eval" if protocol == "standard" else f"eval-{protocol}")
    say("")
    hst_jax.evaluate(workdir, protocol=protocol, size=paper.size, out=out)
    return out


def _notes(config: ConfigDict, paper: PaperTable, baselines: bool) -> list[str]:
    """The source of the published figures, and each way in which the runs depart from it."""
    if not paper.figures:
        return [f"No paper has figures for the config {config.name}."]
    notes = [f"Published figures: {paper.source}."]
    ours = flatten(config.to_dict())
    theirs = flatten(hst_jax.get_config(f"{config.name}:paper_split").to_dict())
    changes = [
        f"{key}={value!r}"
        for key, value in ours.items()
        if theirs.get(key, value) != value and not {key, key.partition(".")[0]} & set(_NOT_RECIPE)
    ]
    if changes:
        notes.append(f"These keys depart from the paper's model and recipe: {'; '.join(changes)}.")
    if baselines:
        notes.append("The paper gives no recipe for its baselines; ours use their own presets'.")
    return notes
