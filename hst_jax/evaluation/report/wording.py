"""metrics.json in words and tables, the same for the terminal and the report."""

from hst_jax.evaluation.folders import Metrics, scoring_of
from hst_jax.evaluation.protocols import PROTOCOLS, format_interval, metric_label
from hst_jax.evaluation.report.tables import Table

_HEADLINE_METRICS = ("dice", "iou", "recall", "precision", "hd95")
_KEPT_EMPTY = "Empty kept empty"


def describe_protocol(metrics: Metrics) -> str:
    size = metrics["scoring"]["size"]
    where = f"at {size}x{size} px" if size else "at each mask's own size"
    return f"Protocol {metrics['protocol']}: {PROTOCOLS[metrics['protocol']]}, {where}."


def describe_method(metrics: Metrics) -> list[str]:
    scoring = scoring_of(metrics)
    rule = {"medpy": "MedPy", "monai": "MONAI"}[scoring.hd95_rule]
    lines = [
        describe_protocol(metrics),
        f"{metrics['n']} images. In brackets: {metrics['intervals']}.",
        f"HD95 follows {rule}'s rule. Surface Dice allows {scoring.tolerance:g} {metrics['unit']}.",
    ]
    empty = metrics["empty"]
    worth = "Dice 1" if scoring.rewards_empty else "left out of the means"
    lines.append(
        f"Empty masks: {empty['missed']} missed and {empty['false_alarm']} false alarms "
        f"(Dice 0, the diagonal as distance), {empty['both_empty']} rightly empty ({worth})."
    )
    return lines


def score_table(metrics: Metrics) -> Table:
    """A row for each metric, and a column for each of several classes."""
    classes = metrics.get("classes", {})
    overall = "Average of sets" if "subsets" in metrics else "Mean" if classes else "Score"
    columns = [metrics, *classes.values()]
    rows = [
        [metric_label(name, metrics["unit"]), *(format_interval(name, c[name]) for c in columns)]
        for name in scoring_of(metrics).metrics
    ]
    if metrics["empty"]["kept_empty"] is not None:
        rows.append([_KEPT_EMPTY, *map(_kept_empty, columns)])
    return Table(["Metric", overall, *classes], rows)


def subset_table(metrics: Metrics) -> Table:
    """A row for each test set, and their average."""
    labels = [metric_label(name, metrics["unit"]) for name in _HEADLINE_METRICS]
    sets = [*metrics["subsets"].items(), ("Average of sets", metrics)]
    rows = [
        [title, own["n"], *(format_interval(name, own[name]) for name in _HEADLINE_METRICS)]
        for title, own in sets
    ]
    if metrics["empty"]["kept_empty"] is not None:
        labels.append(_KEPT_EMPTY)
        rows = [[*row, _kept_empty(own)] for row, (_, own) in zip(rows, sets, strict=True)]
    return Table(["Test set", "Images", *labels], rows)


def _kept_empty(metrics: Metrics) -> str:
    kept, alarms, share = (metrics["empty"][k] for k in ("both_empty", "false_alarm", "kept_empty"))
    return "" if share is None else f"{share:.4f} ({kept} of {kept + alarms})"


def printout(metrics: Metrics) -> str:
    table = subset_table(metrics) if "subsets" in metrics else score_table(metrics)
    about = "; ".join(f"{key}: {value}" for key, value in metrics["about"].items())
    notes = [f"Note: {note}" for note in metrics["notes"]]
    return "\n".join([about, "", table.aligned(), "", *describe_method(metrics), *notes])
