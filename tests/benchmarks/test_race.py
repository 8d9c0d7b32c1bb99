import dataclasses
import json

import nibabel
import numpy as np
import PIL.Image
import pytest
from scipy import stats

from benchmarks.race import nnunet_files
from benchmarks.race.jobs import Job
from benchmarks.race.sets import Set, root_of
from benchmarks.race.settings import chosen
from benchmarks.race.table import render

SCORES = np.linspace(0.4, 0.8, 20)


def record(side, scores, validation=0.9, **changes):
    dice = {"validation": {"a": validation}, "test": {f"image{i}": s for i, s in enumerate(scores)}}
    run = {"set": "S", "fingerprint": "f", "hardware": "2 cores", "side": side, "settings": {}}
    run |= {"minutes": 16, "seed": 0, "steps": 600, "dice": dice} | changes
    groups = {"test": dict.fromkeys(dice["test"], "")}
    return {"seconds": 60 * run["minutes"], "groups": groups} | run


def seeds(side, rows):
    return [record(side, scores, seed=seed) for seed, scores in enumerate(rows)]


def rows_under(heading, records):
    tables = [block for block in render(records).split("\n\n") if heading in block]
    lines = [line for table in tables for line in table.splitlines()[2:]]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def test_the_lead_is_the_paired_mean_over_seeds_with_its_interval():
    random = np.random.default_rng(0)
    peer = random.uniform(0.4, 0.8, 200) + random.normal(0, 0.02, (3, 200))
    ours = peer + random.normal(0.05, 0.1, (3, 200))
    peer_records = seeds("unet", peer)
    for each in peer_records:  # images pair by id, and not by order
        each["dice"]["test"] = dict(reversed(each["dice"]["test"].items()))

    ((*_, cell, _),) = rows_under("Equal budget", seeds("ours", ours) + peer_records)
    numbers = cell.partition(", p")[0].translate(str.maketrans("[,]", "   "))
    lead, low, high = map(float, numbers.split())

    gaps = (ours - peer).mean(0)
    assert lead == pytest.approx(gaps.mean(), abs=6e-4)
    assert (low, high) == pytest.approx(stats.ttest_1samp(gaps, 0).confidence_interval(), abs=1e-3)


def test_the_seeds_spread_is_over_the_seeds_that_both_have():
    leads = [0.01, 0.08, 0.03]
    ours = seeds("ours", [SCORES + lead for lead in (*leads, -0.3)])
    (row,) = rows_under("Equal budget", ours + seeds("nnunet", [SCORES] * 3))
    low, high = stats.ttest_1samp(leads, 0).confidence_interval()
    assert f"+0.0400 [{low:+.4f}, {high:+.4f}]" in row[-1]


def test_a_rightly_empty_image_counts_for_neither_side():
    ours = seeds("ours", [[0.5, 0.7, np.nan], [0.6, 0.8, np.nan]])
    text = render(ours + seeds("unet", [[0.5, 0.7, 0.0], [0.6, 0.8, np.nan]]))
    assert "nan" not in text
    assert all(cell in text for cell in ("0.6000, 0.7000", "0.4000, 0.7000", "+0.1000 ["))


@pytest.mark.parametrize("other", [{"hardware": "1 core"}, {"fingerprint": "g"}, {"minutes": 4}])
def test_unequal_runs_are_shown_but_not_compared(other):
    records = [record("ours", SCORES), record("unet", SCORES, **other)]
    assert len(rows_under("Minutes taken", records)) == 2
    assert not rows_under("Equal budget", records)


def test_validation_chooses_the_budget_that_matches_a_peer():
    ours = [
        record("ours", SCORES + 0.10, 0.79, minutes=2),
        record("ours", SCORES - 0.02, 0.81, minutes=4, seconds=288),
        record("ours", SCORES + 0.05, 0.85),
    ]
    peers = [record("unet", SCORES, 0.8), record("nnunet", SCORES, 0.86)]
    matched, unmatched = rows_under("least budget", ours + peers)
    assert matched[3:5] == ["4", "0.30"]
    assert matched[5].startswith("-0.0200 [")
    assert unmatched[3] == "none, up to 16"


def test_prediction_is_timed_with_its_start_and_without():
    dice = dict.fromkeys("abcde", 0.5)
    speed = {"ours": {"all": 2.5, "one": 2.1}, "nnunet": {"all": 5, "one": 3}}
    speed = {side: times | {"dice": dice} for side, times in speed.items()}
    (row,) = rows_under("ms a case", [record("ours", SCORES, speed={"run": speed})])
    assert row[3:5] == ["500.0 against 1000.0: 2.0 times", "100.0 against 500.0: 5.0 times"]


def test_settings_are_chosen_on_validation_in_the_longest_whole_trial():
    first, second = candidates = [{"shape": (8, 8)}, {"shape": (16, 16)}]

    def trial(settings, validation, minutes):
        stored = json.loads(json.dumps(settings))
        return record("unet", [1 - validation], validation, settings=stored, minutes=minutes)

    short = [trial(first, 0.7, 1), trial(second, 0.6, 1)]
    long = [trial(first, 0.7, 4), trial(second, 0.8, 4)]
    assert chosen(candidates, long[1:]) == first
    assert chosen(candidates, short) == first
    assert chosen(candidates, [*short, *long, trial(first, 0.9, 15)]) == second


@pytest.fixture
def volumes(tmp_path):
    """Stored with the axes to the head, the right and the front; label 9 is to be ignored."""
    random = np.random.default_rng(0)
    affine = np.array([[0, 0.5, 0, 0], [0, 0, 0.75, 0], [3, 0, 0, 0], [0, 0, 0, 1]])
    for kind in ("images", "labels"):
        (tmp_path / "data" / kind).mkdir(parents=True)
    for name in "abcdef":
        labels = np.zeros((6, 14, 12), np.uint8)
        labels[1:3, 2:6, 1:4], labels[3:5, 7:9, 4:9], labels[0, 0] = 1, 2, 9
        image = (random.integers(99, size=labels.shape) + 100.0 * labels).astype(np.int16)
        for kind, values in (("images", image), ("labels", labels)):
            nibabel.Nifti1Image(values, affine).to_filename(tmp_path / f"data/{kind}/{name}.nii")
    return Set(tmp_path / "race", "custom", tmp_path / "data", ["--config.data.ignore=9"])


def test_nnunet_gets_the_training_volumes_alone_with_their_spacing(volumes):
    folder = nnunet_files.training_folder(volumes) / nnunet_files.NAME
    training = volumes.dataset.splits["train"]
    assert len(list((folder / "imagesTr").iterdir())) == len(training) < 6
    labels = json.loads((folder / "dataset.json").read_text())["labels"]
    assert labels == {"background": 0, "1": 1, "2": 2, "ignore": 3}

    def canonical(path):
        return nibabel.as_closest_canonical(nibabel.load(path))

    image = canonical(folder / "imagesTr/case000001_0000.nii.gz")
    assert image.header.get_zooms() == (0.5, 0.75, 3)
    np.testing.assert_array_equal(image.dataobj, canonical(training[1].image_path).dataobj)
    written = canonical(folder / "labelsTr/case000001.nii.gz").dataobj
    np.testing.assert_array_equal(written, np.minimum(canonical(training[1].mask_path).dataobj, 3))


def test_a_job_keeps_its_training_when_scoring_fails(volumes):
    calls = []

    class Failing(Job):
        def train(self):
            calls.append("train")
            return {"seconds": 60, "steps": 1}

        def score(self, part):
            calls.append(part)
            if len(calls) == 3:
                raise KeyboardInterrupt
            return {case.id: 0.5 for case in self.data.scored[part]}

    job = Failing(volumes, "1 core", "unet", {"rate": 1}, 1, 0)
    with pytest.raises(KeyboardInterrupt):
        job.finish(["validation", "test"])
    job.finish(["validation", "test"])
    assert calls == ["train", "validation", "test", "test"]
    assert "0.5000 [0.5000, 0.5000]" in render([job.record()])
    for change in ({"settings": {"rate": 2}}, {"hardware": "2 cores"}, {"minutes": 2}, {"seed": 1}):
        assert not dataclasses.replace(job, **change).record()


@pytest.mark.full
def test_chase_is_split_as_papers_split_it(real_data, tmp_path):
    data = Set(tmp_path, "custom", root_of(real_data / "CHASE_DB1", tmp_path), [])
    tested = data.scored["test"]
    assert [case.id for case in tested] == [
        f"Image_{n}{eye}" for n in range(11, 15) for eye in "LR"
    ]
    assert sum(map(len, data.dataset.splits.values())) == 28
    assert tested[0].mask_path.name == "Image_11L_1stHO.png"
    written = sorted(nnunet_files.images_folder(data, "test").iterdir())
    np.testing.assert_array_equal(PIL.Image.open(written[3]), tested[3].scan().values[0])
