"""The race's records as Markdown."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from hst_jax.evaluation.protocols import format_interval
from hst_jax.evaluation.report.tables import Table
from hst_jax.metrics import statistics

Record = dict[str, Any]  # of one run; "dice" is {set: {image id: Dice}}


def render(ours: Sequence[Record], peer: Sequence[Record]) -> str:
    """Scores are means over the seeds. Intervals resample images, or their groups."""
    rows = {"": ["hst-jax", "U-Net", "Difference"]}
    for label, key, unit, digits in (
        ("Size, px", "size", 1, 0),
        ("Steps", "steps", 1, 0),
        ("Minutes", "seconds", 60, 1),
        ("Validation Dice", "validation_dice", 1, 3),
    ):
        cells = (_listed([run[key] / unit for run in side], digits) for side in (ours, peer))
        rows[label] = [*cells, ""]

    for name, groups in ours[0]["groups"].items():
        units = statistics.resampling_units(list(groups), list(groups.values()))
        by_seed = [
            np.array([[run["dice"][name][id_] for run in side] for id_ in groups])
            for side in (ours, peer)
        ]
        # Each side is a table for each seed; a rightly empty image has no score.
        tables = [list(map(statistics.with_weights, np.hsplit(s, len(ours)))) for s in by_seed]
        joined = [np.hstack(side) for side in tables]

        def over_seeds(means: Float[np.ndarray, "draws columns"]) -> Float[np.ndarray, "draws 1"]:
            return np.mean([*map(statistics.weighted_means, np.hsplit(means, len(ours)))], axis=0)

        (lead,) = statistics.paired_difference(joined[1], joined[0], units, over_seeds)
        title = f"{name.capitalize()} Dice"
        rows[f"{title} by seed"] = [*(_listed(np.nanmean(s, axis=0), 3) for s in by_seed), ""]
        intervals = (statistics.bootstrap(side, units, over_seeds)[0] for side in joined)
        rows[title] = [*(format_interval("dice", each) for each in intervals), _described(lead)]
        if len(ours) > 1:
            (lead,) = statistics.difference_over_seeds(
                tables[1], tables[0], units, statistics.weighted_means
            )
            rows[f"{title}, with the seeds' spread"] = ["", "", _described(lead)]
    header, *body = ([label, *cells] for label, cells in rows.items())
    return Table(header, body).render("markdown")


def _described(lead: dict[str, float]) -> str:
    return f"{format_interval('dice', lead, sign='+')}, p = {lead['p']:.4f}"


def _listed(values: Sequence[float], digits: int) -> str:
    return ", ".join(f"{value:.{digits}f}" for value in values)
