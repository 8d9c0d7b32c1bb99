"""report.html: one file, with no script and nothing to fetch."""

import base64
import functools
import urllib.parse
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
from etils import epath

from hst_jax.evaluation.cases import Row
from hst_jax.evaluation.folders import (
    REPORT_FILE,
    Metrics,
    kind_of_cases,
    scoring_of,
    subset_folder,
)
from hst_jax.evaluation.report import charts, wording
from hst_jax.evaluation.report.examples import Example
from hst_jax.io.overlay import Colour, class_colours


def render(
    metrics: Metrics,
    rows: Sequence[Row],
    history: Sequence[dict[str, Any]],
    examples: dict[str, list[Example]],
) -> str:
    drawn, kind = {}, kind_of_cases(metrics)
    if history:
        drawn["Learning curves"] = charts.learning_curves(history)
    if dice := [row["dice"] for row in rows if not np.isnan(row["dice"])]:
        drawn["Spread of scores"] = charts.spread(dice, kind)
        drawn["Scores by size"] = charts.by_size(metrics["by_size"], kind)
    if "calibration" in metrics:
        drawn["Calibration"] = charts.reliability(metrics["calibration"])
    links = {
        name: urllib.parse.quote(f"{subset_folder(epath.Path(), name).name}/{REPORT_FILE}")
        for name in metrics.get("subsets", ())
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hst_jax.evaluation.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("report.html.jinja").render(
        metrics=metrics,
        scores=wording.score_table(metrics),
        classes=wording.class_table(metrics, scoring_of(metrics).metrics),
        legend=functools.partial(_legend, metrics["class_names"]),
        subsets=wording.subset_table(metrics) if links else None,
        links=links,
        method=wording.describe_method(metrics),
        charts=drawn,
        data_uri=_data_uri,
        examples=examples,
    )


def _legend(class_names: Sequence[str], row: Row) -> list[tuple[float, str, Colour]]:
    """The Dice and colour of each class that the case has, the worst first."""
    keys = list(zip(class_names, class_colours(len(class_names)), strict=True))[1:]
    scored = [(row[f"dice_{name}"], name, colour) for name, colour in keys]
    return sorted(each for each in scored if not np.isnan(each[0]))


def _data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
