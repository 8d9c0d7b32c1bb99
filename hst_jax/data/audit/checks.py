"""The checks that `hst-jax check` reports and that every training run passes first."""

import collections
import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from hst_jax.config.data import DataSettings
from hst_jax.console import track
from hst_jax.data.audit import duplicates
from hst_jax.data.audit.class_checks import settle_classes
from hst_jax.data.audit.questions import once_each
from hst_jax.data.audit.survey import PairSummary, origin, survey
from hst_jax.data.class_map import ClassMap
from hst_jax.data.groups import link_patients
from hst_jax.data.listing import Entry, Listing
from hst_jax.data.masks import read_mask
from hst_jax.data.nnunet import with_labels
from hst_jax.data.store import key_of, local_cache, recall, remember
from hst_jax.errors import UserError
from hst_jax.io.mask_values import MaskPixels, count_codes
from hst_jax.io.names import dimensions, some
from hst_jax.io.png_marks import untouched_predictions
from hst_jax.io.volumes.nrrd import segments
from hst_jax.parallel import in_parallel

_AS_SHOWN = {2: "them as red and green", 4: "the fourth in grey over the others"}


@dataclasses.dataclass
class Audit:
    listing: Listing  # its entries are the readable pairs
    pairs: int  # readable or not
    facts: dict[str, PairSummary]
    classes: ClassMap | None = None  # None where the masks leave it open
    mask_turns: dict[str, int] = dataclasses.field(default_factory=dict)  # EXIF orientations
    pixels: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # of each class
    duplicates: list[list[str]] = dataclasses.field(default_factory=list)
    near_pairs: list[list[str]] = dataclasses.field(default_factory=list)
    threshold: float = 1.0
    file_problems: dict[str, str] = dataclasses.field(default_factory=dict)  # by path, in full

    def report(self, problems: Mapping[str, str]) -> None:
        """Take note of what is wrong with these files, and say each kind of problem once."""
        self.file_problems |= problems
        self.listing.problems += once_each(problems)

    @property
    def near_duplicates(self) -> list[list[str]]:
        """Chains of near duplicates, with the exact copies of their members."""
        exact = {tuple(names) for names in self.duplicates}
        return [names for names in self.copies if tuple(names) not in exact]

    @property
    def copies(self) -> list[list[str]]:
        ids = sorted(self.facts)
        places = {name: place for place, name in enumerate(ids)}
        sets = self.duplicates + self.near_pairs
        links = [(places[names[0]], places[name]) for names in sets for name in names[1:]]
        joined = duplicates.components(len(ids), links)
        return [[ids[place] for place in members] for members in joined if len(members) > 1]


def audit(
    listing: Listing, settings: DataSettings, classes: ClassMap | None = None, *, ask: bool = True
) -> Audit:
    """Examine every pair. What is wrong goes to `listing.problems`, so that all is told at once.

    `classes` is a trained model's mapping. A run's own data passes `ask=False`: what its masks mean
    was settled when it began.
    """
    facts, problems = survey(listing.entries, settings)
    listing.problems += untouched_predictions(entry.mask for entry in listing.entries)
    found = Audit(listing, len(listing.entries), facts, classes)
    found.report(problems)
    listing.entries = [entry for entry in listing.entries if entry.id in facts]
    if not facts:
        return found
    _align_masks(found)
    _check_kinds(found, settings, is_training=ask and not classes)
    if ask and not settings.mask_rule:
        listing.problems += _renumbered_segments(listing.entries)
    if settings.use_groups:
        link_patients(listing, {name: fact.patient for name, fact in facts.items()})
    try:
        summaries = {str(entry.mask): facts[entry.id].mask for entry in listing.entries}
        if ask or not classes:
            known = with_labels(settings, listing.labels, has_model=bool(classes))
            if listing.is_binary and not settings.classes and (not classes or classes.count == 2):
                known = dataclasses.replace(settings, classes=("binary",))
            found.classes = settle_classes(summaries, known, classes, ask=ask)
    except UserError as error:
        listing.problems.append(str(error))
    else:
        assert found.classes
        _count_pixels(found, found.classes, is_training=classes is None)
    _find_duplicates(found, settings)
    if settings.window and (count := sum(fact.is_8_bit for fact in facts.values())):
        listing.remarks.append(f"data.window does not apply to the {count} 8-bit {listing.noun}s.")
    return found


def _check_kinds(found: Audit, settings: DataSettings, is_training: bool) -> None:
    """One model takes pictures or volumes, and one count of channels. Grey stands for RGB."""
    listing, kinds = found.listing, collections.defaultdict(list)
    for name, fact in found.facts.items():
        kinds[len(fact.shape) == 3, fact.channels].append(name)
    pictures = {channels for is_volume, channels in kinds if not is_volume}
    is_mixed = len({is_volume for is_volume, _ in kinds}) > 1
    if is_mixed or (is_training and len(kinds) > 1 and pictures != {1, 3}):
        told = [
            f"{len(names)} {'volume' if is_volume else 'picture'}(s) of {count} channel(s) "
            f"({some(names, 2)})"
            for (is_volume, count), names in sorted(kinds.items())
        ]
        listing.problems.append(
            f"The data holds {' and '.join(told)}, but one model takes one kind. Add the channels "
            "that are missing, or give each kind a folder of its own."
        )
        return
    for (is_volume, count), names in kinds.items():
        if not is_volume and (way := _AS_SHOWN.get(count)):
            listing.remarks.append(
                f"{len(names)} {listing.noun}s have {count} channels. Under `custom` each reaches "
                f"the model; a plan without plan.intensity, such as a paper's, reads {way}."
            )
        if is_volume and count < len(listing.modalities) and not settings.images:
            listing.problems.append(
                f"The channels are named {some(listing.modalities)}, but {some(names, 2)} have "
                f"{count}. Add the missing files, or mend the names in dataset.json."
            )


def _renumbered_segments(entries: list[Entry]) -> list[str]:
    """3D Slicer numbers each file's segments in the order in which they were drawn."""
    places: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for entry in entries:
        for name, label in segments(entry.mask).items():
            places[name].setdefault(label, f"{label} in {entry.mask}")
    return [
        f"The segment {name} is {some(list(own.values()), 2)}. Export all masks with one colour "
        "table, or take all segments as one class with --config.data.classes=nonzero."
        for name, own in places.items()
        if len(own) > 1
    ]


def _align_masks(found: Audit) -> None:
    """A mask without an EXIF tag was drawn either on the upright image or on the stored one."""
    turned = {
        name: fact
        for name, fact in found.facts.items()
        if fact.orientation in range(2, 9) and fact.mask_orientation == 1
    }
    # Only an oblong image that is turned by a quarter tells which. The others follow those.
    telling = {
        name: fact.mask_shape == fact.shape[::-1]
        for name, fact in turned.items()
        if fact.orientation >= 5 and fact.shape[0] != fact.shape[1]
    }
    all_as_stored = bool(telling) and all(telling.values())
    for name, fact in turned.items():
        if telling.get(name, all_as_stored):
            found.mask_turns[name] = fact.orientation
    if turned:
        found.listing.remarks.append(
            f"{len(turned)} images have an EXIF rotation that their masks lack: "
            f"{len(found.mask_turns)} of those masks were turned with them, and the others are "
            f"taken as drawn upright ({some(sorted(turned), 4)})."
        )
    misfits = {}
    for entry in found.listing.entries:
        fact = found.facts[entry.id]
        if fact.mask_shape != fact.shape and not telling.get(entry.id):
            misfits[str(entry.mask)] = (
                f"{entry.mask} is {dimensions(fact.mask_shape)}, but its image is "
                f"{dimensions(fact.shape)}. Export the mask at the image's size."
            )
    found.report(misfits)


def _count_pixels(found: Audit, classes: ClassMap, is_training: bool) -> None:
    def count(entry: Entry) -> list[int] | str:
        summary = found.facts[entry.id].mask
        values, counts = np.array(summary.values), np.array(summary.counts)
        indices = dict(zip(summary.values, summary.indices, strict=False))
        try:
            # The survey's counts serve, unless it takes a pixel's neighbours to settle its class.
            is_named = classes.codes >= set(summary.values) or (
                bool(indices) and classes.codes >= set(summary.indices)
            )
            if classes.rule != "values" or is_named:
                row = MaskPixels(values[None], values, counts, indices, summary.lossy)
                pixels = np.bincount(classes.labels(row, entry.mask)[0], counts, 256)
            else:
                pixels = np.bincount(*count_codes(read_mask(entry.mask, classes)), 256)
        except UserError as error:
            return str(error)
        return pixels[: classes.count].astype(int).tolist()

    listing = found.listing
    largest = max(math.prod(fact.shape) for fact in found.facts.values())
    results = in_parallel(count, listing.entries, largest)
    if len(listing.entries) > 2000:
        results = track(results, "Counting classes", len(listing.entries))
    problems = {}
    for result, entry in zip(results, listing.entries, strict=True):
        if isinstance(result, str):
            problems[str(entry.mask)] = result
        else:
            found.pixels[entry.id] = result
    found.report(problems)
    if is_training and found.pixels and not any(any(each[1:]) for each in found.pixels.values()):
        listing.problems.append("Every mask is empty, so there is nothing to learn.")


def _find_duplicates(found: Audit, settings: DataSettings) -> None:
    by_digest = collections.defaultdict(list)
    for name in sorted(found.facts):
        by_digest[found.facts[name].signature.partition(":")[0]].append(name)
    for names in (names for names in by_digest.values() if len(names) > 1):
        signature = duplicates.Signature.from_text(found.facts[names[0]].signature)
        if signature.is_featureless:  # Blank slices are alike without being related.
            names = [name for name in names if any(found.pixels.get(name, [])[1:])]
        found.duplicates += [names] * (len(names) > 1)
    if settings.duplicate_threshold == 1:
        return
    digests = sorted(by_digest)
    store = local_cache(settings) / "similarities" / f"{key_of(origin(settings))}.json"
    key, stored = key_of(digests, settings.duplicate_threshold, found.listing.noun), recall(store)
    if stored.get("key") != key:
        texts = (found.facts[by_digest[digest][0]].signature for digest in digests)
        signatures = [duplicates.Signature.from_text(text) for text in texts]
        usual = duplicates.threshold_for(len(signatures), found.listing.noun == "volume")
        threshold = settings.duplicate_threshold or usual
        pairs = list(duplicates.matches(signatures, signatures, threshold).items())
        stored = {"key": key, "threshold": threshold, "pairs": pairs}
        remember(store, stored)
    found.threshold = stored["threshold"]
    group_of = {entry.id: entry.group for entry in found.listing.entries}
    for places, similarity in stored["pairs"]:
        sides = [by_digest[digests[place]] for place in places]
        groups = {group_of[name] for names in sides for name in names}
        if similarity >= duplicates.COPY or len(groups) == 1:
            found.near_pairs.append(sorted(names[0] for names in sides))
    found.near_pairs.sort()
