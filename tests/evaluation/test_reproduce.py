import csv

import numpy as np
import pytest

import hst_jax
from hst_jax.cli import main
from hst_jax.config.presets import ABLATIONS_OF, MODELS
from hst_jax.evaluation.comparison.published import AVERAGE, PAPER_TABLES
from hst_jax.evaluation.runs import evaluate
from tests.evaluation.stored_runs import labelled, stand_in_for_training

pytestmark = pytest.mark.full


def table_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.fixture
def trained(monkeypatch):
    """The configs that training was asked for. Each run gets a U-Net's random weights."""
    configs = []

    def train(config, workdir):
        configs.append(config)
        stand_in_for_training(config, workdir)

    monkeypatch.setitem(vars(hst_jax), "train", train)
    return configs


def reproduce(root, spec, *flags):
    data = f"--config.data.root={root}/data"
    assert main(["reproduce", f"--config={spec}", data, f"--workdir={root}/runs", *flags]) == 0


def test_ablations_stand_beside_the_papers_figures_at_its_size(tmp_path, trained, capsys):
    labelled(tmp_path / "data", range(12))
    reproduce(tmp_path, "covid_ct:tiny", "--ablations", "--baselines", "--config.train.steps=2")
    rows = table_of(tmp_path / "runs/covid_ct_tiny_ablations_baselines.csv")
    assert [row["Model"] for row in rows] == [
        "mt_unet",
        *ABLATIONS_OF["mt_unet"],
        "unet",
        "swin_unet",
    ]
    assert [row["Dice, paper"] for row in rows] == ["0.8818", *[""] * 6, "0.8710"]
    assert rows[0]["HD95 (px), paper"] == "9.47"
    assert all(config.data.paper_split and config.train.steps == 2 for config in trained)
    assert trained[5].model.skips == "none"

    at_512 = evaluate(tmp_path / "runs/covid_ct_tiny_paper_split", size=512, out=tmp_path / "e")
    assert rows[0]["HD95 (px)"].startswith(f"{at_512['hd95']['mean']:.2f} [")
    (tmp_path / "runs/covid_ct_tiny.md").write_text("my own")
    assert main(["reproduce", "--config=covid_ct:tiny", f"--workdir={tmp_path}/runs"]) == 1
    assert len(trained) == len(rows)
    notes = capsys.readouterr().out.partition("Dice, paper")[2]
    for expected in ("512x512", "train.steps=2", "9:1 split is not published"):
        assert expected in notes


def test_the_cross_study_is_scored_under_both_protocols(tmp_path, trained):
    labelled(tmp_path / "data/TrainDataset", range(10))
    labelled(tmp_path / "data/TestDataset/Kvasir", [50, 51])
    labelled(tmp_path / "data/TestDataset/CVC-300", [52, 53])
    reproduce(tmp_path, "polyp_cross:tiny")
    *rows, unet, swin_unet = table_of(tmp_path / "runs/polyp_cross_tiny.csv")
    assert (unet["Dice"], unet["Dice, paper"], swin_unet["IoU, paper"]) == (
        "not run",
        "0.652",
        "0.737",
    )
    assert [(row["Protocol"], row["Test set"], row["Dice, paper"]) for row in rows] == [
        (protocol, *published)
        for protocol in ("standard", "pranet")
        for published in [("CVC-300", "0.902"), ("Kvasir", "0.935"), (AVERAGE, "")]
    ]


def test_folds_are_trained_once_and_test_each_image_once(tmp_path):
    labelled(tmp_path / "data", range(24))
    reproduce(tmp_path, "isic2018:unet,tiny", "--config.data.folds=2")
    first, second, average, *_ = rows = table_of(tmp_path / "runs/isic2018_unet_tiny.csv")
    assert (average["Images"], average["Dice, paper"], first["Dice, paper"]) == ("24", "0.674", "")
    dice = [float(row["Dice"].split()[0]) for row in (first, second, average)]
    assert dice[2] == pytest.approx(np.mean(dice[:2]), abs=1e-4)
    tested = [row["id"] for path in tmp_path.glob("runs/*/eval/*.csv") for row in table_of(path)]
    assert len(set(tested)) == 24

    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*/*.safetensors")}
    reproduce(tmp_path, "isic2018:unet,tiny", "--config.data.folds=2")
    assert len(written) == 2
    assert all(path.stat().st_mtime_ns == time for path, time in written.items())
    assert table_of(tmp_path / "runs/isic2018_unet_tiny.csv") == rows


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--config=kvasir:unet", "--ablations"], "unet has no ablations"),
        (["--config=kvasir:no_ape"], "--ablations"),
        (["--config=kvasir", "--baselines", "--config.model.window=4"], "model.window"),
    ],
)
def test_mistakes_show_before_any_training(trained, refusal, flags, expected):
    assert expected in refusal("reproduce", *flags)
    assert not trained


@pytest.mark.parametrize("name", PAPER_TABLES)
def test_each_published_row_is_a_model_that_can_be_run(name):
    paper = PAPER_TABLES[name]
    assert hst_jax.get_config(name).model == hst_jax.get_config(f"{name}:{paper.model}").model
    assert set(paper.figures) <= {*MODELS, *ABLATIONS_OF[paper.model]}
    assert {len(row) for sets in paper.figures.values() for row in sets.values()} == {
        len(paper.metrics)
    }
