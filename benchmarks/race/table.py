"""The race's records as Markdown: for each set on each hardware, whatever has been run."""

import collections
import itertools
import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from hst_jax.evaluation.protocols import format_interval
from hst_jax.evaluation.report.tables import Table
from hst_jax.metrics import mean_over_cases, statistics

Record = dict[str, Any]  # of one run; "dice" and "groups" are {part: {case id: value}}
Entry = list[Record]  # the seeds of one side, with the same settings and budget

NAMES = {"ours": "hst-jax", "unet": "U-Net", "nnunet": "nnU-Net"}
_LEAD = ("Our time over its time", "Our lead in Dice", "With the seeds' spread")


def render(records: Sequence[Record]) -> str:
    sections = []
    for runs in _grouped(records, lambda run: (run["set"], run["hardware"], run["fingerprint"])):
        runs.sort(key=lambda run: (list(NAMES).index(run["side"]), -run["minutes"], run["seed"]))
        recipes = _grouped(runs, lambda run: (run["side"], json.dumps(run["settings"])))
        entries, legend = [], []
        for number, recipe in enumerate(recipes, 1):
            name = f"{NAMES[recipe[0]['side']]} ({number})"
            entries += _grouped((run | {"name": name} for run in recipe), lambda r: r["minutes"])
            legend.append(f"- {name}: `{json.dumps(recipe[0]['settings'])}`")
        tables = _scores(entries), _leads(entries), _times_to_match(entries), _speeds(entries)
        sections.append(f"## {runs[0]['set']}, on {runs[0]['hardware']}")
        sections += [each.render("markdown").strip() for each in tables if each.rows]
        sections.append("\n".join(legend))
    return "\n\n".join(sections)


def _scores(entries: Sequence[Entry]) -> Table:
    parts = _tested(itertools.chain(*entries))
    header = ["Side", "Budget", "Seeds", "Minutes taken", "Steps", "Validation Dice"]
    rows = []
    for entry in entries:
        row = [entry[0]["name"], f"{entry[0]['minutes']:g}", _listed(entry, "seed", 0)]
        row += [_listed(entry, "seconds", 1, 60), _listed(entry, "steps", 0)]
        rows.append([*row, _by_seed(entry, "validation"), *(_dice(entry, part) for part in parts)])
    return Table([*header, *(f"Dice, {part}" for part in parts)], rows)


def _leads(entries: Sequence[Entry]) -> Table:
    rows = [
        [ours[0]["name"], peer[0]["name"], f"{peer[0]['minutes']:g}", part, *_lead(*pair, part)]
        for ours, peer in itertools.product(*_sides(entries))
        if ours[0]["minutes"] == peer[0]["minutes"]
        for part in _tested(peer)
        if all(pair := _paired(ours, peer, part))
    ]
    return Table(["Ours", "Peer", "Equal budget", "Cases", *_LEAD], rows)


def _times_to_match(entries: Sequence[Entry]) -> Table:
    """Validation chooses the budget. The test set then says whether it was enough."""
    our_entries, peers = _sides(entries)
    rows = []
    for recipe, peer in itertools.product(_grouped(our_entries, lambda e: e[0]["name"]), peers):
        pairs = [pair for ours in recipe if all(pair := _paired(ours, peer, "test"))]
        if not pairs:
            continue
        row = [recipe[0][0]["name"], peer[0]["name"], f"{peer[0]['minutes']:g}"]
        enough = [(a, b) for a, b in pairs if _mean(a, "validation") >= _mean(b, "validation")]
        if not enough:
            rows.append([*row, f"none, up to {pairs[0][0][0]['minutes']:g}", *[""] * len(_LEAD)])
            continue
        ours, theirs = min(enough, key=lambda pair: pair[0][0]["minutes"])
        rows.append([*row, f"{ours[0]['minutes']:g}", *_lead(ours, theirs, "test")])
    header = ["Ours", "Peer", "Its budget", "Our least budget that matches it on validation"]
    return Table([*header, *_LEAD], rows)


def _speeds(entries: Sequence[Entry]) -> Table:
    rows = []
    for run in itertools.chain(*entries):
        for speed in run.get("speed", {}).values():
            sides, count = (speed["ours"], speed["nnunet"]), len(speed["ours"]["dice"])
            whole = [1000 * side["all"] / count for side in sides]
            further = [1000 * (side["all"] - side["one"]) / max(count - 1, 1) for side in sides]
            times = [f"{a:.1f} against {b:.1f}: {b / a:.1f} times" for a, b in (whole, further)]
            dice = " against ".join(f"{mean_over_cases(s['dice'].values()):.4f}" for s in sides)
            rows.append([run["name"], f"{run['minutes']:g}", str(count), *times, dice])
    header = ["Prediction, against nnU-Net unmirrored", "Budget", "Cases"]
    return Table([*header, "ms a case, whole command", "ms a further case", "Dice, test"], rows)


def _dice(entry: Entry, part: str) -> str:
    """The mean over the seeds. Its interval resamples cases, or their groups."""
    if not (runs := [run for run in entry if part in run["dice"]]):
        return ""
    table, units = np.hstack(_tables(runs, part)), _units(runs, part)
    (score,) = statistics.bootstrap(table, units, _over_seeds)
    return format_interval("dice", score) + f"; by seed {_by_seed(runs, part)}" * (len(runs) > 1)


def _lead(ours: Entry, peer: Entry, part: str) -> list[str]:
    """Of runs with the same seeds, paired by case. The times taken show any overrun."""
    share = sum(run["seconds"] for run in ours) / sum(run["seconds"] for run in peer)
    first, second, units = _tables(peer, part), _tables(ours, part), _units(ours, part)
    leads = statistics.paired_difference(np.hstack(first), np.hstack(second), units, _over_seeds)
    if len(ours) > 1:
        leads += statistics.difference_over_seeds(first, second, units, statistics.weighted_means)
    cells = [f"{format_interval('dice', lead, sign='+')}, p = {lead['p']:.4f}" for lead in leads]
    return [f"{share:.2f}", *cells, "one seed"][: len(_LEAD)]


def _paired(ours: Entry, peer: Entry, part: str) -> tuple[Entry, Entry]:
    pairs = [
        (a, b)
        for a, b in itertools.product(ours, peer)
        if a["seed"] == b["seed"] and part in a["dice"] and part in b["dice"]
    ]
    return [a for a, _ in pairs], [b for _, b in pairs]


def _tables(runs: Entry, part: str) -> list[statistics.Table]:
    """One for each seed, in the order of the ids. A rightly empty case has no weight."""
    columns = (np.array([[v] for _, v in sorted(run["dice"][part].items())]) for run in runs)
    return list(map(statistics.with_weights, columns))


def _units(runs: Entry, part: str) -> list[int]:
    return statistics.resampling_units(*zip(*sorted(runs[0]["groups"][part].items()), strict=True))


def _over_seeds(means: Float[np.ndarray, "draws columns"]) -> Float[np.ndarray, "draws 1"]:
    return np.mean([*map(statistics.weighted_means, np.hsplit(means, means.shape[1] // 2))], axis=0)


def _means(entry: Entry, part: str) -> Iterator[float]:
    return (mean_over_cases(run["dice"][part].values()) for run in entry if part in run["dice"])


def _mean(entry: Entry, part: str) -> float:
    return mean_over_cases(_means(entry, part))


def _by_seed(entry: Entry, part: str) -> str:
    return ", ".join(f"{mean:.4f}" for mean in _means(entry, part))


def _listed(entry: Entry, key: str, digits: int, unit: float = 1) -> str:
    return ", ".join(f"{run[key] / unit:.{digits}f}" for run in entry)


def _tested(runs: Iterable[Record]) -> list[str]:
    return sorted({part for run in runs for part in run["dice"]} - {"validation"})


def _sides(entries: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
    ours = [entry for entry in entries if entry[0]["side"] == "ours"]
    return ours, [entry for entry in entries if entry[0]["side"] != "ours"]


def _grouped(items: Iterable[Any], key: Callable[[Any], Hashable]) -> list[list[Any]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
