"""`hst-jax check`: audit a data set, show its plan, and write check.json and a contact sheet."""

import argparse
import json
from pathlib import Path

from etils import epath

from hst_jax.cache import cache_folder
from hst_jax.config.checks import checked_settings
from hst_jax.config.hardware import open_keys
from hst_jax.config.loading import get_config
from hst_jax.console import say
from hst_jax.data.audit import findings
from hst_jax.data.audit.checks import audit
from hst_jax.data.audit.contact_sheet import contact_sheet_png
from hst_jax.data.dataset import assemble, problems_error, split_audited
from hst_jax.data.sources.pairs import list_pairs
from hst_jax.errors import UserError
from hst_jax.io.names import CONTACT_SHEET
from hst_jax.io.output_folder import OutputFolder
from hst_jax.io.privacy import without_folders
from hst_jax.training.planning import planned

_REPORT = "check.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", required=True, help="a folder or a CSV manifest")
    parser.add_argument("--out", help="default: runs/check-<the folder's name>")
    parser.epilog = (
        "Any key of `custom` can follow, such as --config.data.group_pattern='^(p\\d+)_'."
    )
    parser.set_defaults(overrides=[])


def run(args: argparse.Namespace) -> None:
    config = get_config("custom", [f"--config.data.root={args.data}", *args.overrides])
    run_settings = checked_settings(config.to_dict())
    settings = run_settings.data
    data = Path(args.data).expanduser().resolve()
    top = data if data.is_dir() else data.parent
    out = OutputFolder(args.out or _default_out(top), _looks_ours)
    out.check([_REPORT, CONTACT_SHEET])
    found = audit(list_pairs(settings), settings)
    for line in findings.summary(found):
        say(line)
    problems, splits = found.listing.problems, None
    if not problems:
        try:
            splits = split_audited(found, settings)
            say(findings.split_sizes(splits, found.listing.noun))
        except UserError as error:  # The files are sound, and may be meant as a test set.
            found.listing.notes.append(f"These pairs cannot be trained on alone. {error}")
    for note in found.listing.notes:
        say(note)
    plan = None
    if splits:
        plan = planned(run_settings, open_keys(config), assemble(found, splits, settings)).decisions

    with out:
        out.remove(CONTACT_SHEET)
        if found.pixels:
            samples = assemble(found, {"test": list(found.pixels)}, settings).splits["test"]
            out.write(CONTACT_SHEET, contact_sheet_png(found, samples))
        report = without_folders(findings.report(found, splits) | {"plan": plan}, below=top)
        out.write(_REPORT, json.dumps(report, indent=1) + "\n")
    say(f"Wrote {_REPORT}{f' and {CONTACT_SHEET}' if found.pixels else ''} to {out.path}")
    if problems:
        raise problems_error(problems)


def _looks_ours(path: epath.Path) -> bool:
    report = path.with_name(_REPORT)
    return report.exists() and b'"mask_encodings"' in report.read_bytes()


def _default_out(folder: Path) -> Path:
    out = Path("runs", f"check-{folder.name}")
    return cache_folder() / out if out.resolve().is_relative_to(folder) else out
