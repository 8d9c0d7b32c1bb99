"""Which images belong to one patient or video, for splits and for intervals alike."""

import itertools
import os
import re
from collections.abc import Mapping

from hst_jax.config.data import DataSettings
from hst_jax.data.audit.duplicates import components
from hst_jax.data.listing import Listing
from hst_jax.io.names import some, stem

# Subfolders of these names sort images by finding, not by patient.
_FINDINGS = {"benign", "malignant", "normal", "abnormal", "healthy", "positive", "negative"}


def assign_groups(listing: Listing, settings: DataSettings) -> None:
    """By the pattern, else as the listing already knows them, else by subfolder."""
    if settings.group_pattern:
        _group_by_pattern(listing, settings.group_pattern)
    elif not settings.use_groups:
        for entry in listing.entries:
            entry.group = None
    elif not any(entry.group for entry in listing.entries):
        _group_by_folder(listing)


def link_patients(listing: Listing, patients: Mapping[str, str | None]) -> None:
    """Join the images, and the groups, that share a PatientID. `patients` has each id's hash."""
    entries = listing.entries
    has_groups = any(entry.group for entry in entries)
    # Anonymisers may give everyone the same PatientID, and then the groups know better.
    if len(set(patients.values()) - {None}) <= has_groups:
        return
    firsts: dict[str, int] = {}
    links = [
        (firsts.setdefault(key, place), place)
        for place, entry in enumerate(entries)
        for key in (patients[entry.id], entry.group)
        if key
    ]
    for members in components(len(entries), links):
        hashes = sorted(filter(None, (patients[entries[place].id] for place in members)))
        for place in members:
            entries[place].group = f"patient {hashes[0]}" if hashes else entries[place].group
    listing.group_kind = f"{listing.group_kind} and " * has_groups + "DICOM PatientID"


def _group_by_pattern(listing: Listing, pattern: str) -> None:
    listing.group_kind = f"the pattern {pattern}"
    top = os.path.commonpath([entry.image.parent for entry in listing.entries])
    unmatched = []
    for entry in listing.entries:
        path = entry.image.relative_to(top).as_posix()
        match = re.search(pattern, stem(entry.image)) or re.search(pattern, path)
        entry.group = match and match[1 if match.re.groups else 0]
        if not entry.group:
            unmatched.append(entry.id)
    if unmatched:
        listing.problems.append(
            f"data.group_pattern {pattern} does not match {some(unmatched)}. It is searched in "
            r"each name: ^(patient\d+)_ puts patient7_01 and patient7_02 in one group."
        )


def _group_by_folder(listing: Listing) -> None:
    """The group is the first folder in which the images differ."""
    paths = [
        [folder for folder in entry.folders if folder.casefold() not in _FINDINGS]
        for entry in listing.entries
    ]
    levels = zip(*paths, strict=False)
    depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    for entry, folders in zip(listing.entries, paths, strict=True):
        entry.group = folders[depth] if len(folders) > depth else None
    listing.group_kind = "subfolder"
    if groups := sorted({entry.group for entry in listing.entries if entry.group}):
        listing.remarks.append(
            f"The subfolders {some(groups, 3)} are taken as patients or videos. If they are not, "
            "set data.use_groups=False or data.group_pattern."
        )
