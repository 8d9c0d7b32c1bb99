"""A class that truth and prediction both lack earns nothing."""

import json

import numpy as np
import pytest
from PIL import Image

from hst_jax import metrics
from hst_jax.cli import main
from hst_jax.io.spreadsheet import read_csv
from hst_jax.metrics import statistics
from tests.evaluation.drawing import bar, folder_flags

NORMAL = {f"normal{n}": bar(0, 0) for n in range(13)}
LESIONS = {f"lesion{n}": bar(0, 20) for n in range(7)}


@pytest.mark.parametrize("protocol", ["standard", "pooled"])
def test_predicting_nothing_scores_zero(tmp_path, run_eval, capsys, protocol):
    truths = NORMAL | LESIONS
    flags = folder_flags(tmp_path, dict.fromkeys(truths, bar(0, 0)), truths)
    found = run_eval(*flags, f"--protocol={protocol}")
    for name in ("dice", "iou", "recall", "precision", "surface_dice"):
        assert found[name] == {"mean": 0, "low": 0, "high": 0}
    assert found["hd95"]["mean"] == pytest.approx(50)
    assert (found["n"], found["n_scored"], found["empty"]["kept_empty"]) == (20, 7, 1)
    assert "13 of 13" in capsys.readouterr().out
    assert "13 of 13" in (tmp_path / "eval/report.html").read_text()


def test_a_set_without_any_foreground_has_no_score(tmp_path, run_eval, refusal):
    flags = folder_flags(tmp_path, NORMAL, NORMAL)
    assert run_eval(*flags, "--classes=binary")["dice"] == dict.fromkeys(("mean", "low", "high"))
    assert "has no score" in refusal("compare", tmp_path / "eval", tmp_path / "eval")


def test_eval_agrees_with_the_public_metrics_and_numpy(tmp_path, run_eval):
    random = np.random.default_rng(0)

    def draw():
        first, second = random.integers(2, size=2) * random.integers(8, 20, size=2)
        return bar(0, first) + 2 * bar(20, 20 + second)

    predictions, truths = ({f"i{n}": draw() for n in range(24)} for _ in range(2))
    pictures = ({n: Image.fromarray(m) for n, m in side.items()} for side in (predictions, truths))
    found = run_eval(*folder_flags(tmp_path, *pictures))
    pairs = np.array([(predictions[name], truths[name]) for name in truths])
    masks = pairs[..., None] == [1, 2]
    sizes = masks.sum(axis=(1, 2, 3))
    table = np.ma.masked_array(2 * masks.all(axis=1).sum(axis=(1, 2)), sizes == 0) / sizes
    assert table.mask.all(axis=1).any()
    assert found["dice"]["mean"] == pytest.approx(table.mean(axis=1).mean())
    by_class = [own["dice"]["mean"] for own in found["classes"].values()]
    assert by_class == pytest.approx(table.mean(axis=0).tolist())
    for name in ("dice", "iou", "recall", "precision", "hd95", "assd", "surface_dice"):
        expected = metrics.mean_over_cases(getattr(metrics, name)(*pair) for pair in pairs)
        assert found[name]["mean"] == pytest.approx(expected)


def test_an_average_leaves_out_a_set_without_a_score():
    sets = [[[0.2], [np.nan]], [[np.nan]], [[0.6]]]
    strata = [
        (statistics.with_weights(np.array(own)), range(len(own)), statistics.weighted_means)
        for own in sets
    ]
    (found,) = statistics.bootstrap_average(strata)
    assert found == pytest.approx({"mean": 0.4, "low": 0.4, "high": 0.4})


def test_compare_rescores_an_evaluation_that_credited_empty_masks(tmp_path, run_eval, capsys):
    flags = folder_flags(tmp_path, NORMAL | dict.fromkeys(LESIONS, bar(10, 30)), NORMAL | LESIONS)
    run_eval(*flags, out="new")
    former = run_eval(*flags, out="former")
    del former["n_scored"]
    former["dice"]["mean"] = (13 + 7 / 2) / 20
    (tmp_path / "former/metrics.json").write_text(json.dumps(former))
    table = tmp_path / "former/per_image.csv"
    table.write_text(table.read_text().replace("nan", "1.0"))

    command = ["compare", f"{tmp_path}/former", f"{tmp_path}/new", "--metrics=dice"]
    capsys.readouterr()
    main([*command, "--format=csv"])
    (row,) = read_csv(capsys.readouterr().out)
    figures = [float(row[key]) for key in ("baseline_score", "score", "low", "high", "p")]
    assert figures == pytest.approx([0.5, 0.5, 0, 0, 1])
    main(command)
    assert "score 1 in the files of" in capsys.readouterr().out
