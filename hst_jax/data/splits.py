"""Seeded splits that keep related images together, and the leak of any split."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

from hst_jax.config.data import DataSettings
from hst_jax.data.audit.duplicates import components
from hst_jax.data.groups import are_guessed, public_names
from hst_jax.data.listing import SPLITS, Entry, Listing
from hst_jax.errors import UserError
from hst_jax.io.names import some

MIN_IMAGES = 6
_FEW_TESTS = 10
_ROUNDING = 5  # images
Unit = list[str]  # ids that must stay on one side
Splits = dict[str, list[str]]


def make_splits(
    listing: Listing, copies: Sequence[Sequence[str]], settings: DataSettings
) -> tuple[Splits, list[str]]:
    """The ids of each split, and sentences that say how they were chosen.

    `copies` are the sets of duplicates and near duplicates.
    """
    try:
        return _draw(listing, copies, settings)
    except _Lopsided as error:
        remedies = [_shares_that_fit(listing, copies, settings), _remedy(listing, copies)]
        raise UserError("\n".join([str(error), *filter(None, remedies)])) from None


class _Lopsided(UserError):
    """A part that is far from the share asked for."""


def _draw(
    listing: Listing, copies: Sequence[Sequence[str]], settings: DataSettings
) -> tuple[Splits, list[str]]:
    entries = listing.entries
    related = [*copies, *groups_of(entries).values()]
    given = {split: [entry.id for entry in entries if entry.split == split] for split in SPLITS}
    pool = [entry.id for entry in entries if entry.split in ("", "train")]
    test, validation = given["test"], given["validation"]
    notes = []
    nouns = f"{listing.noun}s"
    require_near = functools.partial(_require_near, are_sure=not are_guessed(listing), nouns=nouns)
    if (test or validation) and (settings.folds or not pool):
        notes.append(f"The split given by {listing.split_origin} is set aside: all are split anew.")
        pool, test, validation = [entry.id for entry in entries], [], []
    how = f"{_by_what(listing)}, with seed {settings.split_seed}"
    if test or validation:
        notes.append(f"The split is kept as given by {listing.split_origin}.")
        if not test and settings.test_share:
            test, validation = validation, []
            notes.append(f"Its validation {nouns} are the test set, and play no part in training.")
        if not validation:
            notes.append(f"Validation is carved from the training {nouns} {how}.")
    else:
        units = _units(pool, [] if settings.paper_split else related, settings.split_seed)
        _require_enough(units, listing, copies, settings)
        if settings.folds:
            folds = _folds(units, settings.folds)
            for fold in folds:  # All are checked, before the first has been trained.
                require_near("A fold", len(fold), len(pool) / settings.folds, units)
            test = folds[settings.fold]
        elif settings.test_share:
            test = _take(units, settings.test_share * len(pool), leave=2)
            require_near("The test set", len(test), settings.test_share * len(pool), units)
        how = "by image, as in the papers (paper_split)" if settings.paper_split else how
        what = f"Fold {settings.fold} of {settings.folds}, split" if settings.folds else "Split"
        notes.append(f"{what} {how}.")
    share = settings.validation_share * len(pool)
    pool = sorted(set(pool) - set(test))
    if not validation:
        units = _units(pool, related, settings.split_seed + 1)
        if len(units) < 2:
            raise _too_few(units, 2, listing, copies)
        validation = _take(units, share, leave=1)
        require_near("The validation set", len(validation), share, units)
    if 0 < len(test) < _FEW_TESTS:
        notes.append(
            f"The test set has only {len(test)} {listing.noun}(s), so its score is very uncertain."
        )
    train = sorted(set(pool) - set(validation))
    return {"train": train, "validation": sorted(validation), "test": sorted(test)}, notes


def groups_of(entries: Iterable[Entry]) -> dict[str, list[str]]:
    members = collections.defaultdict(list)
    for entry in entries:
        if entry.group is not None:
            members[entry.group].append(entry.id)
    return members


def crossing(splits: Splits, related: Iterable[Sequence[str]]) -> Splits:
    """The test and validation ids that have a relative among the images that shaped the model."""
    split_of = {name: split for split, names in splits.items() for name in names}
    leaked: dict[str, set[str]] = {"test": set(), "validation": set()}
    for names in related:
        sides = {split_of.get(name) for name in names}
        for split, seen in (("test", {"train", "validation"}), ("validation", {"train"})):
            if sides & seen:
                leaked[split].update(name for name in names if split_of.get(name) == split)
    return {split: sorted(names) for split, names in leaked.items()}


def _by_what(listing: Listing) -> str:
    alone = sum(entry.group is None for entry in listing.entries)
    if alone == len(listing.entries):
        return f"by {listing.noun} (no patient or video is known; duplicates stay together)"
    rest = f"; {alone} {listing.noun}s have none and go by {listing.noun}" if alone else ""
    return f"by {listing.group_kind} ({len(groups_of(listing.entries))} groups{rest})"


def _units(ids: Sequence[str], related: Iterable[Sequence[str]], seed: int) -> list[Unit]:
    """The ids in sets of relatives, shuffled by their names so that file order cannot matter."""
    places = {name: place for place, name in enumerate(ids)}
    links = []
    for names in related:
        present = [places[name] for name in names if name in places]
        links += [(present[0], place) for place in present[1:]]
    units = [sorted(ids[place] for place in unit) for unit in components(len(ids), links)]

    def rank(unit: Unit) -> bytes:
        return hashlib.sha256(f"{seed}/{unit[0]}".encode(errors="surrogateescape")).digest()

    return sorted(units, key=rank)


def _take(units: list[Unit], target: float, leave: int) -> list[str]:
    """Whole units that add up to about `target` images: at least one, and never the last few."""
    taken: list[str] = []
    left = []
    spare = len(units) - leave
    for unit in units:
        if spare and len(taken) + len(unit) / 2 <= target:
            taken += unit
            spare -= 1
        else:
            left.append(unit)
    if not taken or (spare and len(taken) < _tolerated(target, units)[0]):
        return taken + min(left, key=len)
    return taken


def _tolerated(target: float, units: list[Unit], are_sure: bool = True) -> tuple[float, float]:
    """From half to twice the images asked for, with room for a small set's rounding."""
    images = sum(map(len, units))
    # A part holds at least one whole unit. But so few may be classes, if they are only guessed.
    least_part = max(target, images / len(units)) if are_sure else target
    most = min(2 * least_part, least_part + images / 5)
    return min(target / 2, target - _ROUNDING), max(most, target + _ROUNDING)


def _require_near(
    part: str, size: int, target: float, units: list[Unit], are_sure: bool, nouns: str
) -> None:
    least, most = _tolerated(target, units, are_sure)
    if not least <= size <= most:
        largest = max(units, key=len)
        raise _Lopsided(
            f"{part} would hold {size} of {sum(map(len, units))} {nouns}, where {target:.0f} were "
            f"asked for, because related {nouns} stay together and {len(largest)} of them are "
            f"related: {some(largest, 3)}."
        )


def _shares_that_fit(
    listing: Listing, copies: Sequence[Sequence[str]], settings: DataSettings
) -> str:
    options: list[dict[str, Any]] = [{"folds": count} for count in range(2, settings.folds)[:9]]
    options.reverse()
    for share in (0.1, 0.2, 0.3, 0.05, 0.02, 0.01):
        tested = {"test_share": share} if settings.test_share else {}
        options.append({"validation_share": share, **tested})
    for option in options:
        keys = {"folds": 0, "fold": 0} | option if settings.folds else option
        with contextlib.suppress(UserError):
            _draw(listing, copies, dataclasses.replace(settings, **keys))
            flags = " ".join(f"--config.data.{key}={value}" for key, value in keys.items())
            return f"This split can be drawn, and keeps them together: {flags}"
    return ""


def _folds(units: list[Unit], count: int) -> list[list[str]]:
    folds: list[list[str]] = [[] for _ in range(count)]
    for unit in sorted(units, key=len, reverse=True):
        min(folds, key=len).extend(unit)
    return folds


def _require_enough(
    units: list[Unit], listing: Listing, copies: Sequence[Sequence[str]], settings: DataSettings
) -> None:
    images = sum(map(len, units))
    if images < MIN_IMAGES:
        raise UserError(
            f"{images} {listing.noun}s are too few to split into training, validation and test "
            f"sets. At least {MIN_IMAGES} are needed, and a score worth reporting needs dozens."
        )
    needed = max(3 if settings.test_share else 2, settings.folds, 4 if settings.folds == 2 else 0)
    if len(units) < needed:
        raise _too_few(units, needed, listing, copies)


def _too_few(
    units: list[Unit], needed: int, listing: Listing, copies: Sequence[Sequence[str]]
) -> UserError:
    shown = public_names({entry.id: entry.group for entry in listing.entries})
    groups = sorted(set(shown.values()) - {""})
    cause = f"by {listing.group_kind} ({some(groups, 4)}) and " if groups else ""
    return UserError(
        f"The {sum(map(len, units))} {listing.noun}s to split form only {len(units)} group(s), "
        f"{cause}by duplicates, and a split without leakage needs {needed}. Add {listing.noun}s of "
        f"other patients or videos.\n{_remedy(listing, copies)}"
    )


def _remedy(listing: Listing, copies: Sequence[Sequence[str]]) -> str:
    """For each way in which images may have been related wrongly."""
    lines = []
    if any(entry.group for entry in listing.entries):
        lines.append(
            f"If the groups (by {listing.group_kind}) are not patients or videos, set "
            "data.group_pattern, or split by image with --config.data.use_groups=False"
        )
    if copies:
        lines.append(
            "If the duplicates that `hst-jax check` shows are unrelated, join exact ones only with "
            "--config.data.duplicate_threshold=1"
        )
    return "\n".join(lines)
