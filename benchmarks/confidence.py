"""How well each way to rank a run's masks follows their Dice: Spearman's rho, with 95% intervals.

python benchmarks/confidence.py RUN... [--split=validation]
"""

import argparse

import numpy as np
from scipy import stats

import hst_jax
from hst_jax import metrics
from hst_jax.data.dataset import load_stored
from hst_jax.inference.prediction import Prediction
from hst_jax.labels import IGNORE
from hst_jax.runs.folder import Run


def entropy_a_pixel(prediction: Prediction) -> float:
    """All the case's entropy over its mask's size, negated so that more is better."""
    return -float(prediction.uncertainty.sum(dtype=float) / max(prediction.class_pixels.sum(), 1))


CANDIDATES = {
    "mean probability": lambda prediction: prediction.mean_probability,
    "expected Dice": lambda prediction: prediction.expected_dice,
    "entropy a mask pixel": entropy_a_pixel,
    "mask size": lambda prediction: prediction.class_pixels.sum(),  # what any of them must beat
}


def row(run: Run, split: str) -> list[str]:
    """Empty masks are left out: `confidence` has a rule of its own for them."""
    model = hst_jax.load(run.path)
    data = load_stored(run.settings().data, model.classes, run.splits(), run.data()["fingerprint"])
    samples, classes, cases = data.splits[split], range(1, model.classes.count), []
    for sample, seen in zip(samples, model.stream_decoded(s.scan() for s in samples), strict=True):
        if seen.class_pixels.any():
            dice = metrics.dice(seen.labels, sample.mask(), classes=classes, ignore=IGNORE)
            cases.append([dice, *(candidate(seen) for candidate in CANDIDATES.values())])
    cells, (dice, *columns) = [run.path.name, f"{len(cases)} of {len(samples)}"], np.array(cases).T
    draws = np.random.default_rng(0).integers(len(dice), size=(1000, len(dice)))
    for values in columns:
        ranks = (stats.rankdata(each[draws], axis=1) for each in (dice, values))
        low, high = np.nanpercentile(stats.pearsonr(*ranks, axis=1).statistic, (2.5, 97.5))
        cells.append(f"{stats.spearmanr(dice, values).statistic:.2f} ({low:.2f} to {high:.2f})")
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Run)
    parser.add_argument("--split", choices=("validation", "test"), default="validation")
    args = parser.parse_args()
    rows = [row(run, args.split) for run in args.runs]
    header = ["Run", "Cases", *CANDIDATES]
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
