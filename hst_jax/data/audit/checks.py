"""The checks that `hst-jax check` reports and that every training run passes first."""

import collections
import dataclasses
from typing import Any

import numpy as np

from hst_jax.config.data import DataSettings
from hst_jax.console import track
from hst_jax.data.audit import duplicates
from hst_jax.data.audit.class_inference import choose_classes, is_binary
from hst_jax.data.audit.survey import Facts, origin, survey
from hst_jax.data.class_map import ClassMap
from hst_jax.data.groups import link_patients
from hst_jax.data.listing import Entry, Listing
from hst_jax.data.masks import read_mask
from hst_jax.data.store import key_of, local_cache, recall, remember
from hst_jax.errors import UserError
from hst_jax.io.mask_values import NOISE, MaskPixels
from hst_jax.io.names import some
from hst_jax.io.png_marks import untouched_predictions
from hst_jax.parallel import in_parallel


@dataclasses.dataclass
class Audit:
    listing: Listing  # its entries are the readable pairs
    pairs: int  # readable or not
    facts: dict[str, Facts]
    classes: ClassMap | None = None  # None where the masks leave it open
    mask_turns: dict[str, int] = dataclasses.field(default_factory=dict)  # EXIF orientations
    pixels: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # of each class
    duplicates: list[list[str]] = dataclasses.field(default_factory=list)
    near_pairs: list[list[str]] = dataclasses.field(default_factory=list)
    threshold: float = 1.0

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


def audit(listing: Listing, settings: DataSettings, classes: ClassMap | None = None) -> Audit:
    """Examine every pair. What is wrong goes to `listing.problems`, so that all is told at once."""
    facts, problems = survey(listing.entries, settings)
    listing.problems += problems + untouched_predictions(entry.mask for entry in listing.entries)
    found = Audit(listing, len(listing.entries), facts, classes)
    listing.entries = [entry for entry in listing.entries if entry.id in facts]
    if not facts:
        return found
    _align_masks(found)
    if settings.use_groups:
        link_patients(listing, {name: fact.patient for name, fact in facts.items()})
    try:
        summaries = {str(entry.mask): facts[entry.id].mask for entry in listing.entries}
        found.classes = classes or choose_classes(summaries, _with_known_classes(settings, found))
    except UserError as error:
        listing.problems.append(str(error))
    else:
        _count_pixels(found, found.classes, is_training=classes is None)
        is_assumed = classes and classes.rule == "binary" and not classes.ignore
        if is_assumed and not (settings.classes or listing.is_binary or is_binary(summaries)):
            listing.problems.append(
                f"The model has one foreground class, but the masks under {settings.root} seem to "
                "hold several. Save them with one value for the foreground."
            )
    _find_duplicates(found, settings)
    if settings.window and (count := sum(fact.is_8_bit for fact in facts.values())):
        listing.remarks.append(f"data.window does not apply to the {count} 8-bit images.")
    return found


def _with_known_classes(settings: DataSettings, found: Audit) -> DataSettings:
    labels = dict(sorted(found.listing.labels.items(), key=lambda item: item[1]))
    changes: dict[str, Any] = {}
    if settings.classes:
        return settings
    if found.listing.is_binary:
        changes["classes"] = ("binary",)
    elif len(set(labels.values())) == len(labels) > 1:
        if "ignore" in labels:
            changes["ignore"] = (labels.pop("ignore"),)
        is_plain = list(labels.values()) == [0, 1] and not changes
        changes["classes"] = ("binary",) if is_plain else tuple(labels.values())
        changes["class_names"] = settings.class_names or tuple(labels)
    return dataclasses.replace(settings, **changes)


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
    for entry in found.listing.entries:
        fact = found.facts[entry.id]
        if fact.mask_shape != fact.shape and not telling.get(entry.id):
            found.listing.problems.append(
                f"{entry.mask} is {fact.mask_shape[1]}x{fact.mask_shape[0]}, but its image is "
                f"{fact.shape[1]}x{fact.shape[0]}. Export the mask at the image's size."
            )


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
                pixels = np.bincount(read_mask(entry.mask, classes).ravel(), minlength=256)
        except UserError as error:
            return str(error)
        return pixels[: classes.count].astype(int).tolist()

    listing = found.listing
    results = in_parallel(count, listing.entries)
    if len(listing.entries) > 2000:
        results = track(results, "Counting classes", len(listing.entries))
    for result, entry in zip(results, listing.entries, strict=True):
        if isinstance(result, str):
            listing.problems.append(result)
        else:
            found.pixels[entry.id] = result
    faint = [
        entry.mask
        for entry in listing.entries
        if (mask := found.facts[entry.id].mask).lossy and 0 < max(mask.values) <= NOISE
    ]
    if found.pixels and not any(any(pixels[1:]) for pixels in found.pixels.values()):
        if faint:
            listing.problems.append(
                f"The masks, such as {faint[0]}, hold class indices that JPEG has garbled. "
                "Export them as PNG."
            )
        elif is_training:
            listing.problems.append("Every mask is empty, so there is nothing to learn.")


def _find_duplicates(found: Audit, settings: DataSettings) -> None:
    by_digest = collections.defaultdict(list)
    for name in sorted(found.facts):
        by_digest[found.facts[name].signature.partition(":")[0]].append(name)
    found.duplicates = [names for names in by_digest.values() if len(names) > 1]
    if settings.duplicate_threshold == 1:
        return
    digests = sorted(by_digest)
    store = local_cache(settings) / "near-duplicates" / f"{key_of(origin(settings))}.json"
    key, stored = key_of(digests, settings.duplicate_threshold), recall(store)
    if stored.get("key") != key:
        texts = (found.facts[by_digest[digest][0]].signature for digest in digests)
        signatures = [duplicates.Signature.from_text(text) for text in texts]
        threshold = settings.duplicate_threshold or duplicates.threshold_for(signatures)
        pairs = duplicates.matches(signatures, signatures, threshold)
        stored = {"key": key, "threshold": threshold, "pairs": pairs}
        remember(store, stored)
    found.threshold = stored["threshold"]
    found.near_pairs = sorted(
        sorted(by_digest[digests[place]][0] for place in pair) for pair in stored["pairs"]
    )
