import numpy as np
import pytest
from scipy import stats

from benchmarks.race.table import render


def record(scores):
    dice = {f"image{i}": score for i, score in enumerate(scores)}
    run = {"size": 224, "steps": 600, "seconds": 90, "validation_dice": 0.9}
    return run | {"dice": {"test": dice}, "groups": {"test": dict.fromkeys(dice, "")}}


def test_the_lead_is_the_paired_mean_over_seeds_with_its_interval():
    random = np.random.default_rng(0)
    peer = random.uniform(0.4, 0.8, 200) + random.normal(0, 0.02, (3, 200))
    ours = peer + random.normal(0.05, 0.1, (3, 200))
    peer_records = [record(scores) for scores in peer]
    for each in peer_records:  # images pair by id, and not by order
        each["dice"]["test"] = dict(reversed(each["dice"]["test"].items()))

    lines = render([record(scores) for scores in ours], peer_records).splitlines()
    cell = next(line for line in lines if "p =" in line).split("|")[-2].partition(", p")[0]
    lead, low, high = map(float, cell.translate(str.maketrans("[,]", "   ")).split())

    gaps = (ours - peer).mean(0)
    assert lead == pytest.approx(gaps.mean(), abs=6e-4)
    assert (low, high) == pytest.approx(stats.ttest_1samp(gaps, 0).confidence_interval(), abs=1e-3)


def test_the_seeds_spread_has_a_row_of_its_own():
    peer = np.linspace(0.4, 0.8, 20)
    leads = [0.01, 0.08, 0.03]
    text = render([record(peer + lead) for lead in leads], [record(peer)] * 3)
    low, high = stats.ttest_1samp(leads, 0).confidence_interval()
    row = next(line for line in text.splitlines() if "spread" in line)
    assert f"+0.0400 [{low:+.4f}, {high:+.4f}]" in row


def test_a_rightly_empty_image_counts_for_neither_side():
    ours = [record([0.5, 0.7, np.nan]), record([0.6, 0.8, np.nan])]
    peer = [record([0.5, 0.7, 0.0]), record([0.6, 0.8, np.nan])]
    text = render(ours, peer)
    assert "nan" not in text
    assert all(cell in text for cell in ("0.600, 0.700", "0.400, 0.700", "+0.1000 ["))
