"""Intervals and paired tests that treat a group of images, such as a patient's, as one draw."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize, special

Table = Float[np.ndarray, "images columns"]
Seeds = Sequence[Table] | Float[np.ndarray, "seeds images columns"]
# A figure is a function of the columns' means. That covers means over images and pooled ratios.
Statistic = Callable[[Float[np.ndarray, "draws columns"]], Float[np.ndarray, "draws figures"]]

DRAWS = 10_000
_DRAWS_AT_ONCE = 250  # keeps memory linear in the number of groups
_NO_VARIANCE = 1e-18  # keeps rounding from making equal results differ
_LEAST_P = 1e-10


def with_weights(scores: Float[np.ndarray, "images figures"]) -> Table:
    """The scores with 0 for NaN, and beside them whether each counts: `weighted_means` reads it."""
    return np.hstack([np.nan_to_num(scores), ~np.isnan(scores)])


def weighted_means(means: Float[np.ndarray, "draws columns"]) -> Float[np.ndarray, "draws figures"]:
    """Means over the images that have a score. A draw without one gives NaN, and is left out."""
    totals, weights = np.split(means, 2, axis=1)
    return np.divide(totals, weights, out=np.full_like(totals, np.nan), where=weights > 0)


def resampling_units(ids: Sequence[str], groups: Sequence[str]) -> list[int]:
    """A number for each image, shared within a group. An image with no group stands alone.

    One group alone has no spread to resample, so then its images are the units.
    """
    keys = [(group, "" if group else id_) for id_, group in zip(ids, groups, strict=True)]
    numbers = {key: number for number, key in enumerate(sorted(set(keys)))}
    return [numbers[key] for key in keys] if len(numbers) > 1 else list(range(len(keys)))


def bootstrap(table: Table, units: Sequence[int], statistic: Statistic) -> list[dict[str, float]]:
    """Each figure with its 95% percentile interval. The seed is fixed, so a rerun agrees."""
    return bootstrap_average([(table, units, statistic)])


def bootstrap_average(
    strata: Sequence[tuple[Table, Sequence[int], Statistic]],
) -> list[dict[str, float]]:
    """The same for the average over several test sets, each resampled on its own."""
    random = np.random.default_rng(0)
    observed, draws = [], []
    for table, units, statistic in strata:
        observed.append(statistic(table.mean(axis=0, keepdims=True))[0])
        draws.append(np.concatenate(list(map(statistic, _resampled_means(table, units, random)))))
    by_figure = zip(np.transpose(observed), np.transpose(draws, (2, 0, 1)), strict=True)
    return [_interval(*own) for own in by_figure]


def _interval(
    observed: Float[np.ndarray, " sets"], draws: Float[np.ndarray, "sets draws"]
) -> dict[str, float]:
    """A set in which no image has this score is left out of the average."""
    scored = np.flatnonzero(~np.isnan(observed)).tolist() or [0]
    mean, averages = observed[scored].mean(), draws[scored].mean(axis=0)
    usable = averages[~np.isnan(averages)]
    low, high = np.percentile(usable if len(usable) else [mean], [2.5, 97.5])
    # Rounding must not leave a figure outside an interval of no width.
    return {"mean": float(mean), "low": float(min(low, mean)), "high": float(max(high, mean))}


def paired_difference(
    first: Table, second: Table, units: Sequence[int], statistic: Statistic
) -> list[dict[str, float]]:
    """Second minus first for each figure: its interval, and `p` of a permutation test."""

    def difference(means: Float[np.ndarray, "draws both"]) -> Float[np.ndarray, "draws figures"]:
        before, after = np.split(means, 2, axis=1)
        return statistic(after) - statistic(before)

    intervals = bootstrap(np.hstack([first, second]), units, difference)
    observed = np.abs([interval["mean"] for interval in intervals])
    gaps = _unit_sums(second - first, units)
    as_extreme = []
    for swaps in _swaps(len(gaps)):
        moved = swaps @ gaps
        means = np.hstack([first.sum(axis=0) + moved, second.sum(axis=0) - moved]) / len(first)
        # A swap that leaves one side without a score errs on the side of a larger p.
        as_extreme.append(~(np.abs(difference(means)) < observed - 1e-9))
    p_values = np.concatenate(as_extreme).mean(axis=0)
    return [{**each, "p": float(p)} for each, p in zip(intervals, p_values, strict=True)]


def difference_over_seeds(
    first: Seeds, second: Seeds, units: Sequence[int], statistic: Statistic
) -> list[dict[str, float]]:
    """Second minus first, as the mean over seeds, where both seeds and units count as drawn.

    The variance is Obuchowski and Rockette's, with seeds for readers. A bootstrap over a few
    seeds would be far too narrow.
    """
    seeds, count = len(first), max(units) + 1

    def gaps(means: Float[np.ndarray, "draws all"]) -> Float[np.ndarray, "seeds draws figures"]:
        figures = np.stack([statistic(each) for each in np.split(means, 2 * seeds, axis=1)])
        return figures[seeds:] - figures[:seeds]

    table = np.hstack([*first, *second])
    observed = gaps(table.mean(axis=0, keepdims=True))[:, 0]
    resampled = _resampled_means(table, units, np.random.default_rng(0))
    draws = np.concatenate(list(map(gaps, resampled)), axis=1)
    freedoms = np.array([seeds - 1, max(count - 1, 1)])
    tests = []
    for own, drawn in zip(observed.T, np.moveaxis(draws, 2, 0), strict=True):
        drawn = drawn[:, ~np.isnan(drawn).any(axis=0)]
        # The seeds' spread holds all of the test set's chance but for the part that they share.
        covariance = (drawn.sum(axis=0).var() - drawn.var(axis=1).sum()) / (seeds**2 - seeds)
        variances = own.var(ddof=1) / seeds, max(covariance * count / freedoms[1], _NO_VARIANCE)
        tests.append(_banerjee_test(float(own.mean()), np.sqrt(variances), freedoms))
    return tests


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction for several tests of one question."""
    order = np.argsort(p_values)
    raised = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.minimum(np.maximum.accumulate(raised), 1)[np.argsort(order)].tolist()


def _banerjee_test(
    mean: float, errors: Float[np.ndarray, " sources"], freedoms: Int[np.ndarray, " sources"]
) -> dict[str, float]:
    """Each source of error gets its own t (Banerjee's interval).

    With three seeds, Satterthwaite's one t calls up to a tenth of chance differences real.
    """

    def margin(level: float) -> float:
        return float(np.linalg.norm(special.stdtrit(freedoms, level / 2) * errors))

    size = np.clip(abs(mean), margin(1), margin(_LEAST_P))
    p = optimize.brentq(lambda level: margin(level) - size, _LEAST_P, 1)
    return {"mean": mean, "low": mean - margin(0.05), "high": mean + margin(0.05), "p": p}


def _unit_sums(table: Table, units: Sequence[int]) -> Float[np.ndarray, "units columns"]:
    sums = np.zeros((max(units) + 1, table.shape[1]))
    np.add.at(sums, units, table)
    return sums


def _resampled_means(
    table: Table, units: Sequence[int], random: np.random.Generator
) -> Iterator[Float[np.ndarray, "draws columns"]]:
    sums, sizes = _unit_sums(table, units), np.bincount(units)
    for _ in range(DRAWS // _DRAWS_AT_ONCE):
        times = random.multinomial(len(sums), np.full(len(sums), 1 / len(sums)), _DRAWS_AT_ONCE)
        yield times @ sums / (times @ sizes)[:, None]


def _swaps(count: int) -> Iterator[Float[np.ndarray, "draws units"]]:
    """Which units exchange their two results: every way if there are few, else random ways."""
    if 2**count <= DRAWS:
        yield (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(float)
        return
    yield np.zeros((1, count))  # the observed arrangement counts, so p is never 0
    random = np.random.default_rng(0)
    for _ in range(DRAWS // _DRAWS_AT_ONCE):
        yield random.integers(2, size=(_DRAWS_AT_ONCE, count)).astype(float)
