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
    """An image's score is its mean over the seeds. Intervals resample images, or their groups."""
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
        means = [scores.mean(1, keepdims=True) for scores in by_seed]
        (lead,) = statistics.paired_difference(means[1], means[0], units, _itself)
        rows[f"{name.capitalize()} Dice by seed"] = [*(_listed(s.mean(0), 3) for s in by_seed), ""]
        rows[f"{name.capitalize()} Dice"] = [
            *(format_interval("dice", statistics.bootstrap(m, units, _itself)[0]) for m in means),
            _described(lead),
        ]
        if len(ours) > 1:
            our_tables, peer_tables = (np.hsplit(scores, len(ours)) for scores in by_seed)
            (lead,) = statistics.difference_over_seeds(peer_tables, our_tables, units, _itself)
            rows[f"{name.capitalize()} Dice, with the seeds' spread"] = ["", "", _described(lead)]
    header, *body = ([label, *cells] for label, cells in rows.items())
    return Table(header, body).render("markdown")


def _described(lead: dict[str, float]) -> str:
    return f"{format_interval('dice', lead, sign='+')}, p = {lead['p']:.4f}"


def _listed(values: Sequence[float], digits: int) -> str:
    return ", ".join(f"{value:.{digits}f}" for value in values)


def _itself(means: Float[np.ndarray, "draws 1"]) -> Float[np.ndarray, "draws 1"]:
    return means
