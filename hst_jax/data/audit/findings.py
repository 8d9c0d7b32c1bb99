"""An audit in words and as JSON."""

import collections
from typing import Any

import numpy as np

from hst_jax.data.audit.checks import Audit
from hst_jax.data.splits import Splits, crossing, groups_of
from hst_jax.io.mask_values import COLOUR, MaskSummary
from hst_jax.io.names import dimensions, some


def leaks(found: Audit, splits: Splits) -> dict[str, Splits]:
    """The held-out ids that have a relative on the other side, by the kind of relation."""
    twin_of = {name: names for names in found.duplicates for name in names}
    near = [
        [twin for name in pair for twin in twin_of.get(name, [name])] for pair in found.near_pairs
    ]
    return {
        "duplicates": crossing(splits, found.duplicates + near),
        "groups": crossing(splits, groups_of(found.listing.entries).values()),
    }


def leak_notes(found: Audit, splits: Splits) -> list[str]:
    """What crosses the split, and what cannot be known not to."""
    entries = found.listing.entries
    alone = sum(entry.group is None for entry in entries)
    notes = [note for kind in ("duplicates", "groups") for note in leaks_of(kind, found, splits)]
    if not notes:
        kinds = "exact duplicate" if found.threshold == 1 else "duplicate or near duplicate"
        groups = "" if alone else f", and no group ({found.listing.group_kind}) does"
        notes.append(f"No {kinds} was found to cross the split{groups}.")
    if found.threshold == 1:
        notes.append("Near duplicates were not searched for (data.duplicate_threshold=1).")
    if alone:
        which = "the" if alone == len(entries) else f"{alone} of {len(entries)}"
        which += f" {found.listing.noun}s"
        notes.append(f"The patients of {which} are not known, so one may be on both sides.")
    return notes


def leaks_of(kind: str, found: Audit, splits: Splits) -> list[str]:
    subset_of = {entry.id: entry.subset for entry in found.listing.entries}
    relation = {
        "duplicates": "have a duplicate or near duplicate among",
        "groups": f"share a group ({found.listing.group_kind}) with",
    }[kind]
    leaked, notes, noun = leaks(found, splits)[kind], [], found.listing.noun
    for split, others in (("test", "training or validation"), ("validation", "training")):
        totals = collections.Counter(subset_of[name] for name in splits.get(split, []))
        counts = collections.Counter(subset_of[name] for name in leaked[split])
        notes += [
            f"Leak: {count} of {totals[subset]} {f'{subset} {split}'.strip()} {noun}s "
            f"{relation} the {others} {noun}s."
            for subset, count in sorted(counts.items())
        ]
    return notes


def report(found: Audit, splits: Splits | None) -> dict[str, Any]:
    """The content of check.json."""
    listing, classes = found.listing, found.classes
    sizes = collections.Counter(dimensions(fact.shape) for fact in found.facts.values())
    encodings = collections.Counter(_encoding(fact.mask) for fact in found.facts.values())
    return {
        "pairs": found.pairs,
        "channels": max((fact.channels for fact in found.facts.values()), default=0),
        "problems": listing.problems,
        "file_problems": found.file_problems,
        "unpaired": listing.unpaired,
        "sizes": dict(sizes.most_common()),
        "class_map": classes.to_json() if classes else None,
        "classes": _class_shares(found),
        "mask_encodings": dict(encodings.most_common()),
        "empty_masks": _empty(found),
        "groups": len(groups_of(listing.entries)),
        "duplicates": found.duplicates,
        "near_duplicates": found.near_duplicates,
        "duplicate_threshold": found.threshold,
        "splits": splits,
        "crossing": leaks(found, splits) if splits else None,
        "notes": listing.remarks + listing.notes,
    }


def summary(found: Audit) -> list[str]:
    """The findings, a line each, up to the split."""
    listing, lines, nouns = found.listing, [], f"{found.listing.noun}s"
    pairs, pixels = ("pairs", "pixels") if listing.noun == "image" else (nouns, "voxels")
    if found.facts:
        shapes = sorted({tuple(fact.shape) for fact in found.facts.values()}, key=np.prod)
        first, last = dimensions(shapes[0]), dimensions(shapes[-1])
        sizes = f"{len(shapes)} sizes, {first} to {last}" if len(shapes) > 1 else first
        lines.append(f"Data: {found.pairs} {pairs} ({sizes}).")
    if found.classes and found.pixels:
        kinds = collections.Counter(_encoding(fact.mask) for fact in found.facts.values())
        stored = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        lines.append(f"Masks: {stored}; read as: {found.classes.describe()}.")
        shares = _class_shares(found)
        parts = [f"{name} {row['share']:.1%} in {row['images']}" for name, row in shares.items()]
        lines.append(f"Classes (share of {pixels}, in how many {nouns}): {', '.join(parts)}.")
    for kind, names in (
        ("empty masks", _empty(found)),
        (f"{nouns} without masks", listing.unpaired),
    ):
        if names:
            lines.append(f"{len(names)} {kind}: {some(names)}.")
    for kind, sets in (("exact", found.duplicates), ("near", found.near_duplicates)):
        if sets:
            examples = some([f"[{some(names, 3)}]" for names in sets], 2)
            count = sum(map(len, sets))
            lines.append(f"{count} {nouns} are {kind} duplicates, in {len(sets)} sets: {examples}.")
    return lines + listing.remarks


def split_sizes(splits: Splits, noun: str) -> str:
    return ", ".join(f"{len(ids)} {split}" for split, ids in splits.items()) + f" {noun}s."


def _empty(found: Audit) -> list[str]:
    return [name for name, pixels in found.pixels.items() if not any(pixels[1:])]


def _class_shares(found: Audit) -> dict[str, dict[str, Any]]:
    if not found.classes or not found.pixels:
        return {}
    pixels = np.array(list(found.pixels.values()))
    return {
        name: {
            "share": float(column.sum() / max(pixels.sum(), 1)),
            "images": int(np.count_nonzero(column)),
        }
        for name, column in zip(found.classes.names, pixels.T, strict=True)
    }


def _encoding(mask: MaskSummary) -> str:
    if mask.lossy:
        return "compressed with loss"
    if mask.indices:
        return "palette"
    kind = "colour" if max(mask.values) >= COLOUR else "grey"
    is_blurred = len(mask.values) > max(len(mask.solid), 2) and max(mask.values) > len(mask.values)
    return f"{kind} with soft edges" if is_blurred else kind
