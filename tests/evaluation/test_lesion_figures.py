"""Lesions found and missed, and false alarms, in every output."""

import json

import numpy as np
import pytest
from PIL import Image

from hst_jax.cli import main
from hst_jax.evaluation.cases import LESION_COUNTS
from hst_jax.evaluation.protocols import LESION_METRICS
from hst_jax.io.spreadsheet import read_csv, write_csv
from tests.evaluation.drawing import bar, folder_flags

TRUTHS = {
    "a": bar(0, 5) | bar(10, 15) | bar(20, 25),
    "b": bar(0, 9),
    "c": bar(0, 0),
    "d": bar(0, 0),
}
MASKS = {"a": bar(0, 5) | bar(30, 35), "b": bar(1, 9), "c": bar(0, 2) | bar(4, 6), "d": bar(0, 0)}


def rows_of(folder):
    return read_csv((folder / "per_image.csv").read_text("utf-8-sig"))


def test_figures_are_of_the_summed_counts(tmp_path, run_eval, capsys):
    found = run_eval(*folder_flags(tmp_path, MASKS, TRUTHS))
    counts = [[int(row[name]) for name in LESION_COUNTS] for row in rows_of(tmp_path / "eval")]
    assert counts == [[1, 2, 1], [1, 0, 0], [0, 0, 2], [0, 0, 0]]
    assert [found[name]["mean"] for name in LESION_METRICS] == pytest.approx([2 / 4, 2 / 5, 3 / 4])
    assert found["lesion_recall"] == pytest.approx({"mean": 1 / 2, "low": 1 / 3, "high": 1})
    for text in (capsys.readouterr().out, (tmp_path / "eval/report.html").read_text()):
        assert "2 found, 2 missed, 3 false alarms" in text
        assert "False alarms a case" in text


def test_a_lesion_of_another_class_is_not_found(tmp_path, run_eval, capsys):
    truth, mask = bar(0, 9) + 2 * bar(20, 29), bar(0, 9) + bar(20, 29)
    flags = folder_flags(tmp_path, {"a": Image.fromarray(mask)}, {"a": Image.fromarray(truth)})
    found = run_eval(*flags, "--class-names=rest,liver,spleen")
    counts = [list(own["lesions"].values()) for own in (found, *found["classes"].values())]
    assert counts == [[1, 1, 1], [1, 0, 1], [0, 1, 0]]
    assert found["classes"]["spleen"]["lesion_precision"]["mean"] is None
    assert "0 of 1" in capsys.readouterr().out.split("\nspleen")[1].splitlines()[0]


def test_compare_gives_the_lesion_figures_that_all_have(tmp_path, run_eval, capsys, refusal):
    def compared(*names):
        capsys.readouterr()
        assert main(["compare", *(f"{tmp_path}/{name}" for name in names), "--format=csv"]) == 0
        return {
            row["metric"]: float(row["difference"]) for row in read_csv(capsys.readouterr().out)
        }

    old = run_eval(*folder_flags(tmp_path / "1", MASKS, TRUTHS), out="old")
    run_eval(*folder_flags(tmp_path / "2", TRUTHS, TRUTHS), out="new")
    both = compared("old", "new")
    np.testing.assert_allclose([both[name] for name in LESION_METRICS], [1 / 2, 3 / 5, -3 / 4])

    kept = {k: v for k, v in old.items() if k not in (*LESION_METRICS, "lesions", "cases")}
    (tmp_path / "old/metrics.json").write_text(json.dumps(kept))
    rows = rows_of(tmp_path / "old")
    columns = [name for name in rows[0] if name not in LESION_COUNTS]
    table = write_csv(columns, [{name: row[name] for name in columns} for row in rows])
    (tmp_path / "old/per_image.csv").write_text(table)
    assert compared("old", "new") == {k: v for k, v in both.items() if k not in LESION_METRICS}
    folders = tmp_path / "new", tmp_path / "old"
    assert "evaluate again" in refusal("compare", *folders, "--metrics=lesion_recall")
