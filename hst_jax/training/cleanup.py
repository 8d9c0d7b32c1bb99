"""Choosing a threshold, and components to remove, on the validation cases."""

import dataclasses
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath
from jaxtyping import Bool, Float, UInt8

from hst_jax import hosts
from hst_jax.console import say
from hst_jax.inference.prediction import Prediction, contest
from hst_jax.labels import IGNORE
from hst_jax.metrics.lesions import label_components
from hst_jax.metrics.overlap import overlap_scores
from hst_jax.runs.cleanup import Cleanup
from hst_jax.runs.weights import load_weights, save_weights

Labelled = tuple[Prediction, np.ndarray]  # a whole case, and its truth

THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
SIZES = (0, 4, 16, 64, 256, 1024, 4096)  # in working pixels; then comes "the largest alone"

_CHANCE = 0.05  # of keeping a useless threshold, and a useless removal for each class
_FEWEST_CASES = 5  # four that all gain are luck once in sixteen times
_LEAST_GAIN = 0.001
_DRAWS = 4000


def add_cleanup(
    path: epath.Path, cases: range, predict: Callable[[Any, range], Iterable[Labelled]]
) -> None:
    """Store one with the weights, unless they have one. All hosts must call this together."""
    with hosts.together():
        stored = load_weights(path)
    if hosts.gather(stored.cleanup is not None)[0]:
        return
    names = stored.classes["names"]
    if len(cases) < _FEWEST_CASES:
        cleanup, outcome = Cleanup(), "none, as they are too few to choose on"
    else:
        share = cases[jax.process_index() :: jax.process_count()]
        cleanup, gain = choose_cleanup(predict(stored.variables, share), len(names))
        steps = [f"threshold {cleanup.threshold}"] * (cleanup.threshold != Cleanup().threshold)
        steps += cleanup.removals(names)
        outcome = "none helps by more than chance would"
        outcome = f"{'; '.join(steps)} (their Dice {gain:+.4f})" if steps else outcome
    say(f"Clean-up, from {len(cases)} validation cases: {outcome}.")
    with hosts.together():
        if hosts.is_leader():
            save_weights(path, dataclasses.replace(stored, cleanup=cleanup))


def choose_cleanup(cases: Iterable[Labelled], classes: int) -> tuple[Cleanup, float]:
    """The threshold, then each class's removal under it; and what they add to the mean Dice."""
    packed = [_Packed.of(*case) for case in cases]
    dice = _gathered([_by_threshold(case, classes) for case in packed])
    level, gain = _best(dice, plain=THRESHOLDS.index(Cleanup().threshold))
    removals = _gathered([list(_by_removal(case, classes, level)) for case in packed])
    chosen = []
    for dice, lost in np.moveaxis(removals, 0, 2):
        # A small lesion counts little towards Dice, but must not be given up for it.
        best, own_gain = _best(np.where(lost.any(0), dice[:, :1], dice), plain=0)
        chosen.append(best)
        gain += own_gain / (classes - 1)
    smallest = tuple((*SIZES, 0)[best] for best in chosen)
    single = tuple(label for label, best in enumerate(chosen, 1) if best == len(SIZES))
    return Cleanup(THRESHOLDS[level], smallest if any(smallest) else (), single), gain


def _best(dice: Float[np.ndarray, "cases options"], plain: int) -> tuple[int, float]:
    """The option that gains most, of those that chance does not explain; and its gain.

    If no option helped, each case's gains would as likely have the other sign. An option must beat
    the luckiest one under nearly all such signs, which allows for having tried several.
    """
    gains = dice - dice[:, [plain]]
    scaled = gains / np.maximum(np.linalg.norm(gains, axis=0), 1e-12)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_DRAWS, len(gains)))
    luck = (signs @ scaled).max(1, keepdims=True)
    is_real = (luck >= scaled.sum(0) - 1e-9).mean(0) <= _CHANCE
    means = gains.mean(0) * is_real
    best = int(means.argmax())
    return (best, float(means[best])) if means[best] >= _LEAST_GAIN else (plain, 0.0)


def _gathered(own: Sequence[Any]) -> Float[np.ndarray, "cases ..."]:
    """In an order that does not depend on the number of hosts."""
    return np.array(sorted(case for share in hosts.gather(own) for case in share), float)


class _Packed(NamedTuple):
    """A case between the two choices, compressed, so that the model runs only once."""

    content: bytes
    shape: tuple[int, ...]
    working_pixel: float

    @classmethod
    def of(cls, prediction: Prediction, truth: UInt8[np.ndarray, "*shape"]) -> "_Packed":
        maps = np.zeros((3, *truth.shape), np.uint8)
        labels, passed, maps[2] = maps[0], maps[1], truth
        for place, planes in prediction.bands():
            label, chance, background = contest(planes)
            for threshold in THRESHOLDS:
                passed[place] += chance > threshold / (1 - threshold) * background
            labels[place] = label * (passed[place] > 0)
        pixel = prediction.working_pixel(prediction.views[0])
        return cls(zlib.compress(maps.data, 1), truth.shape, pixel)

    def maps(self) -> UInt8[np.ndarray, "3 *shape"]:
        """The likeliest class, the number of thresholds that it passes, and the truth."""
        maps = np.frombuffer(zlib.decompress(self.content), np.uint8).reshape(3, *self.shape)
        return maps[:, 0] if self.shape[:-2] == (1,) else maps  # 2D components are found faster


def _by_threshold(case: _Packed, classes: int) -> list[float]:
    """The case's Dice under each. A class that is rightly absent scores 1."""
    labels, passed, truth = case.maps()
    dice = []
    for label in range(1, classes):
        own = (labels == label) & (truth != IGNORE)
        levels, is_true = passed[own], truth[own] == label
        found, wrong = (
            np.array([np.count_nonzero(part > level) for level in range(len(THRESHOLDS))])
            for part in (levels[is_true], levels[~is_true])
        )
        dice.append(overlap_scores(found, wrong, np.count_nonzero(truth == label) - found)["dice"])
    return np.mean(dice, axis=0).tolist()


def _by_removal(case: _Packed, classes: int, level: int) -> Iterator[list[list[float]]]:
    """For each class, under each removal: the Dice, and the true lesions that are lost."""
    labels, passed, truth = case.maps()
    labels = labels * (passed > level)
    for label in range(1, classes):
        predicted, true = labels == label, truth == label
        both = predicted & true
        (ignored, ours), sizes = _components_at(predicted, predicted & (truth == IGNORE), both)
        (theirs,), true_sizes = _components_at(true, both)
        right = np.bincount(ours, minlength=len(sizes))
        false = sizes - right - np.bincount(ignored, minlength=len(sizes))
        # A true lesion stays found for as long as the largest component that touches it stays.
        finders = np.zeros(len(true_sizes), int)
        np.maximum.at(finders, theirs, sizes[ours])

        least = np.append(np.multiply(SIZES, case.working_pixel), sizes.max())[:, None]
        found, wrong = (sizes >= least) @ right, (sizes >= least) @ false
        dice = overlap_scores(found, wrong, true_sizes.sum() - found)["dice"]
        yield [dice.tolist(), (finders[finders > 0] < least).sum(1, float).tolist()]


def _components_at(
    mask: Bool[np.ndarray, "*shape"], *pixels: Bool[np.ndarray, "*shape"]
) -> tuple[list[np.ndarray], np.ndarray]:
    """The mask's components at each of these sets of its pixels, and all components' sizes."""
    box, numbers, sizes = label_components(mask)
    return [numbers[each[box]] for each in pixels], sizes
