"""report.html: one file, with no script and nothing to fetch."""

import base64
import dataclasses
import io
import urllib.parse
from collections.abc import Sequence
from typing import Any

import cv2
import jinja2
import numpy as np
import PIL.Image
from etils import epath
from jaxtyping import Float

from hst_jax.evaluation.cases import Case, Row, resize_labels
from hst_jax.evaluation.folders import REPORT_FILE, Metrics, subset_folder
from hst_jax.evaluation.report import charts, wording
from hst_jax.io.overlay import GREEN, RED, paint, to_bytes
from hst_jax.labels import IGNORE

_EXAMPLES_OF_A_KIND = 3
_PICTURE_SIDE = 400


@dataclasses.dataclass(frozen=True)
class Example:
    row: Row
    pictures: dict[int, str]  # a data URI for each class that either mask has


def choose_examples(dice: Sequence[float]) -> dict[str, list[int]]:
    """The indices of the worst, median and best images that have a score. None is shown twice."""
    order = [i for i in np.argsort(dice, kind="stable").tolist() if not np.isnan(dice[i])]
    count = min(_EXAMPLES_OF_A_KIND, max(1, len(order) // 3))
    if len(order) < 3:
        return dict(zip(("Worst", "Best"), ([index] for index in order), strict=False))
    middle = (len(order) - count) // 2
    return {
        "Worst": order[:count],
        "Median": order[middle : middle + count],
        "Best": order[::-1][:count],
    }


def draw_example(image: Float[np.ndarray, "H W 3"], case: Case, row: Row) -> Example:
    """Truth in green and prediction in red. A picture for each class, or mix-ups would hide."""
    height, width = (max(1, side * _PICTURE_SIDE // max(case.own_shape)) for side in case.own_shape)
    small = to_bytes(cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA).clip(0, 1))
    scored = np.where(case.truth == IGNORE, 0, case.labels)
    truth, labels = (resize_labels(mask, (height, width)) for mask in (case.truth, scored))
    present = np.setdiff1d(np.union1d(case.truth, scored), [0, IGNORE]).tolist()
    pictures = {}
    for label in present or [1]:
        # The truth's line is wider, so that it still shows where the prediction's lies on it.
        picture = paint(paint(small, truth == label, GREEN, weight=2), labels == label, RED)
        file = io.BytesIO()
        PIL.Image.fromarray(picture).save(file, "JPEG", quality=88, subsampling=0)
        pictures[label] = _data_uri("image/jpeg", file.getvalue())
    return Example(row, pictures)


def render(
    metrics: Metrics,
    rows: Sequence[Row],
    history: Sequence[dict[str, Any]],
    examples: dict[str, list[Example]],
) -> str:
    drawn = {}
    if history:
        drawn["Learning curves"] = charts.learning_curves(history)
    if dice := [row["dice"] for row in rows if not np.isnan(row["dice"])]:
        drawn["Spread of scores"] = charts.spread(dice)
        drawn["Scores by lesion size"] = charts.by_size(metrics["by_size"])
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
        subsets=wording.subset_table(metrics) if links else None,
        links=links,
        method=wording.describe_method(metrics),
        charts={title: _data_uri("image/svg+xml", svg) for title, svg in drawn.items()},
        examples=examples,
    )


def _data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
