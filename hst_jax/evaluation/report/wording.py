"""metrics.json in words and tables, the same for the terminal and the report."""

from collections.abc import Sequence

from hst_jax.evaluation.folders import Metrics, kind_of_cases, scoring_of
from hst_jax.evaluation.protocols import PROTOCOLS, counted, format_interval, metric_label
from hst_jax.evaluation.report.tables import Table
from hst_jax.metrics.lesions import MATCH_IOU

_HEADLINE_METRICS = ("dice", "iou", "recall", "precision", "hd95")
_CLASS_METRICS = ("dice", "hd95")  # in the terminal; the report has all
_KEPT_EMPTY = "Empty kept empty"


def describe_protocol(metrics: Metrics) -> str:
    size = metrics["scoring"]["size"]
    where = f"at {size}x{size} px" if size else "at each mask's own size"
    rule = PROTOCOLS[metrics["protocol"]]
    if "clean-up" in metrics["about"]:
        rule = rule.replace("threshold 0.5", "the run's threshold and clean-up")
    if kind_of_cases(metrics) == "volumes":
        rule, where = rule.replace("images", "volumes"), "each scored in 3D on its mask's grid"
    return f"Protocol {metrics['protocol']}: {rule}, {where}."


def describe_method(metrics: Metrics) -> list[str]:
    scoring = scoring_of(metrics)
    rule = {"medpy": "MedPy", "monai": "MONAI"}[scoring.hd95_rule]
    lines = [
        describe_protocol(metrics),
        f"{counted(metrics['n'], kind_of_cases(metrics))}. In brackets: {metrics['intervals']}.",
        f"HD95 follows {rule}'s rule. Surface Dice allows {scoring.tolerance:g} {metrics['unit']}.",
    ]
    empty, lesions = metrics["empty"], metrics["lesions"]
    worth = "Dice 1" if scoring.rewards_empty else "left out of the means"
    return [
        *lines,
        f"Lesions: {lesions['found']} found, {lesions['missed']} missed, {lesions['false_alarms']} "
        f"false alarms. They are connected components, paired at an IoU above {MATCH_IOU}.",
        f"Empty masks: the prediction alone in {empty['missed']} and the truth alone in "
        f"{empty['false_alarm']} (Dice 0, the diagonal as distance), both in "
        f"{empty['both_empty']} ({worth}).",
    ]


def score_table(metrics: Metrics) -> Table:
    """A row for each metric."""
    overall = (
        "Average of sets"
        if "subsets" in metrics
        else "All classes"
        if "classes" in metrics
        else "Score"
    )
    rows = [
        [metric_label(name, metrics["unit"]), format_interval(name, metrics[name])]
        for name in scoring_of(metrics).figures
    ]
    if metrics["empty"]["kept_empty"] is not None:
        rows.append([_KEPT_EMPTY, _kept_empty(metrics)])
    return Table(["Metric", overall], rows)


def class_table(metrics: Metrics, names: Sequence[str]) -> Table | None:
    """A row for each of several classes, with the number of cases that it is scored in."""
    if "classes" not in metrics:
        return None
    header = ["Class", kind_of_cases(metrics).capitalize()]
    header += [metric_label(name, metrics["unit"]) for name in names]
    header += ["Lesions found", "False alarms"]
    rows = []
    for title, own in metrics["classes"].items():
        found, missed, alarms = own["lesions"].values()
        scores = [format_interval(name, own[name]) for name in names]
        rows.append([title, own["n_scored"], *scores, f"{found} of {found + missed}", alarms])
    if metrics["empty"]["kept_empty"] is not None:
        header.append(_KEPT_EMPTY)
        for row, own in zip(rows, metrics["classes"].values(), strict=True):
            row.append(_kept_empty(own))
    return Table(header, rows)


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
    return Table(["Test set", kind_of_cases(metrics).capitalize(), *labels], rows)


def _kept_empty(metrics: Metrics) -> str:
    kept, alarms, share = (metrics["empty"][k] for k in ("both_empty", "false_alarm", "kept_empty"))
    return "" if share is None else f"{share:.4f} ({kept} of {kept + alarms})"


def printout(metrics: Metrics) -> str:
    table = subset_table(metrics) if "subsets" in metrics else score_table(metrics)
    about = "; ".join(f"{key}: {value}" for key, value in metrics["about"].items())
    notes = [f"Note: {note}" for note in metrics["notes"]]
    tables = [each.aligned() for each in (table, class_table(metrics, _CLASS_METRICS)) if each]
    return "\n\n".join([about, *tables, "\n".join([*describe_method(metrics), *notes])])
