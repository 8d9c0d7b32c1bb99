import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hst_jax.metrics import statistics


def means(columns):
    return columns


def interval(values, units=None):
    return statistics.bootstrap(np.array(values)[:, None], units or range(len(values)), means)[0]


def difference(first, second, units=None):
    units = list(units or range(len(first)))
    return statistics.paired_difference(first[:, None], second[:, None], units, means)[0]


def test_interval_matches_scipy():
    values = np.random.default_rng(1).beta(5, 2, 120)
    expected = stats.bootstrap([values], np.mean, method="percentile", rng=2).confidence_interval
    ours = interval(values)
    assert ours["mean"] == pytest.approx(values.mean())
    assert (ours["low"], ours["high"]) == pytest.approx(tuple(expected), abs=0.002)


def test_copies_within_a_group_do_not_narrow_the_interval():
    values = np.random.default_rng(1).random(12)
    copies = np.repeat(values, 10)
    assert interval(copies, np.repeat(range(12), 10).tolist()) == pytest.approx(interval(values))
    assert interval(copies)["low"] > interval(values)["low"] + 0.05


def test_images_without_a_group_stand_alone():
    units = statistics.resampling_units(["a", "b", "c", "p"], ["p", "p", "", ""])
    assert units[0] == units[1]
    assert len(set(units)) == 3


def test_exact_paired_test_matches_scipy():
    first, second = np.random.default_rng(3).random((2, 9)) + np.array([[0], [0.2]])
    expected = stats.permutation_test([second - first], np.mean, permutation_type="samples")
    assert difference(first, second)["p"] == pytest.approx(expected.pvalue)


def test_sampled_paired_test_is_close_to_the_t_test():
    first = np.random.default_rng(4).normal(size=200)
    second = first + np.random.default_rng(5).normal(0.01, 0.1, 200)
    expected = stats.ttest_rel(second, first)
    ours = difference(first, second)
    assert ours["p"] == pytest.approx(expected.pvalue, abs=0.02)
    assert (ours["low"], ours["high"]) == pytest.approx(expected.confidence_interval(), abs=0.001)


def test_three_patients_cannot_give_a_small_p_however_many_slices():
    first = np.zeros(60)
    assert difference(first, first + 0.1, np.repeat(range(3), 20).tolist())["p"] == 2 / 8


@given(st.lists(st.floats(0, 1), min_size=1, max_size=20))
def test_an_evaluation_does_not_differ_from_itself(values):
    values = np.array(values)
    assert difference(values, values) == pytest.approx({"mean": 0, "low": 0, "high": 0, "p": 1})


def test_holm_by_hand():
    assert statistics.holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])


def over_seeds(gaps, units=None):
    """From the second method's lead, by seed and image."""
    first = np.random.default_rng(0).random(gaps.shape)[..., None]
    units = list(units or range(gaps.shape[1]))
    return statistics.difference_over_seeds(first, first + gaps[..., None], units, means)[0]


def test_difference_over_seeds_matches_a_two_way_analysis_of_variance():
    random = np.random.default_rng(3)
    seeds, images = 4, 60
    gaps = 0.03 + random.normal(0, 0.02, (seeds, 1)) + random.normal(0, 0.1, images)
    gaps += random.normal(0, 0.1, gaps.shape)
    by_seed, by_image = gaps.mean(1, keepdims=True), gaps.mean(0)
    residual = ((gaps - by_seed - by_image + gaps.mean()) ** 2).sum() / (seeds - 1) / (images - 1)
    seed_square, shared = images * by_seed.var(ddof=1), seeds * by_image.var(ddof=1) - residual

    def margin(level):
        of_seeds, of_images = stats.t.isf(level / 2, [seeds - 1, images - 1])
        return np.sqrt((of_seeds**2 * seed_square + of_images**2 * shared) / gaps.size)

    found = over_seeds(gaps)
    expected = gaps.mean() - margin(0.05), gaps.mean() + margin(0.05)
    assert (found["low"], found["high"]) == pytest.approx(expected, abs=6e-4)
    assert margin(found["p"]) == pytest.approx(abs(gaps.mean()), rel=0.02)


def test_one_source_of_chance_gives_its_t_test():
    values = np.array([0.01, 0.05, -0.02, 0.04, 0.03])
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    of_seeds = over_seeds(np.tile(values[:, None], 30))
    of_patients = over_seeds(np.tile(values.repeat(6), (3, 1)), np.arange(5).repeat(6).tolist())
    for found in (of_seeds, of_patients):
        assert (found["low"], found["high"]) == pytest.approx(expected, abs=1e-3)


def test_luck_among_seeds_is_seldom_called_real(monkeypatch):
    monkeypatch.setattr(statistics, "DRAWS", 250)
    random = np.random.default_rng(0)
    over_both, over_images = [], []
    for _ in range(300):
        gaps = random.normal(0, 0.03, (3, 1)) + random.normal(0, 0.05, 40)
        gaps += random.normal(0, 0.1, gaps.shape)
        over_both.append(over_seeds(gaps)["p"] < 0.05)
        over_images.append(stats.ttest_1samp(gaps.mean(0), 0).pvalue < 0.05)
    assert np.mean(over_both) <= 0.05
    assert np.mean(over_images) > 0.15


@given(st.integers(2, 4), st.integers(1, 6), st.sampled_from([0, 1e-16]))
def test_equal_results_over_seeds_do_not_differ(seeds, images, rounding):
    found = over_seeds(np.full((seeds, images), rounding))
    assert found == pytest.approx({"mean": 0, "low": 0, "high": 0, "p": 1}, abs=1e-6)
