"""Which images belong to one patient or video, for splits and for intervals alike."""

import collections
import itertools
import os
import re
from collections.abc import Iterable, Mapping

from hst_jax.config.data import DataSettings
from hst_jax.data.audit.duplicates import components
from hst_jax.data.listing import Listing
from hst_jax.io.names import some, stem

# Subfolders of these names sort images by finding, not by patient.
_FINDINGS = {"benign", "malignant", "normal", "abnormal", "healthy", "positive", "negative"}

BY_NAME = "file name"
_BREAK = r"[ _.-]"
NAMED_PATIENT = rf"(?i)(?<![a-z])((?:patient|subject|subj|sub|pat|pt){_BREAK}?(?:id{_BREAK}?)?\d+)"
_SCAN = rf"(?i)(?<![a-z\d])((?:case|video|vid|volume|vol|scan|p){_BREAK}?\d+)"
_PART = "(?i:slice|frame|tile|patch)"


def assign_groups(listing: Listing, settings: DataSettings) -> None:
    """By the pattern, else as the listing already knows them, else by subfolder or by name."""
    if settings.group_pattern:
        _group_by_pattern(listing, settings.group_pattern)
    elif not settings.use_groups:
        for entry in listing.entries:
            entry.group = None
    elif not any(entry.group for entry in listing.entries):
        _group_by_folder(listing)
        _group_by_name(listing)
        if count := len({entry.group for entry in listing.entries} - {None}):
            listing.remarks.append(
                f"{count} patients or videos are told apart by {listing.group_kind}. If that is "
                "wrong, set data.group_pattern, or data.use_groups=False to split by "
                f"{listing.noun}."
            )


def name_pattern(ids: Iterable[str]) -> str:
    """A regular expression for the part of the names that tells a patient or scan, if one does.

    That part is shared by some names but not by all. It is a numbered patient, else a numbered
    scan, else the first number that varies, else whatever comes before the slice's number.
    """
    names = sorted({stem(name) for name in ids})
    lead = re.sub(r"[^ _.-]*$", "", os.path.commonprefix(names))  # noqa: RUF071
    # L and R are one patient's eyes.
    first_number = rf"^({re.escape(lead)}(?!\D*{_PART})\D*\d[^ _.-]*?)(?:{_BREAK}|[LR]?$)"
    for pattern in (NAMED_PATIENT, _SCAN, first_number, rf"^(.+?){_BREAK}*{_PART}{_BREAK}?\d"):
        counts = collections.Counter(filter(None, (group_in(name, pattern) for name in names)))
        if counts.total() < len(names) / 2:  # as random names may match by chance
            continue
        if len(counts) > 1 and max(counts.values()) > 1:
            return pattern
        if pattern == NAMED_PATIENT and len(counts) == len(names):  # each is a patient of its own
            break
    return ""


def are_guessed(listing: Listing) -> bool:
    """Whether the groups rest on a number in the names that might be a class, a year or a site."""
    ids = (entry.id for entry in listing.entries)
    return listing.group_kind == BY_NAME and name_pattern(ids) not in (NAMED_PATIENT, _SCAN)


def group_in(name: str, pattern: str) -> str | None:
    match = re.search(pattern, name) if pattern else None
    return match[1 if match.re.groups else 0] if match else None


def public_names(groups: Mapping[str, str | None]) -> dict[str, str]:
    """Each id's group as outputs may show it: numbered, unless the ids spell it out anyway.

    A manifest's cell, a folder's name or a hash may give away a patient's ID.
    """
    members = collections.defaultdict(list)
    for name in sorted(groups):
        members[groups[name] or ""].append(name)
    shown = dict.fromkeys(members.pop("", []), "")
    for number, (group, names) in enumerate(members.items(), 1):
        is_open = all(group in name for name in names) or re.fullmatch(r"video \d\d?", group)
        shown |= dict.fromkeys(names, group if is_open else f"group #{number}")
    return shown


def link_patients(listing: Listing, patients: Mapping[str, str | None]) -> None:
    """Join the images, and the groups, that share a PatientID. `patients` has each id's hash."""
    entries = listing.entries
    known = set(patients.values())
    if listing.group_kind == BY_NAME and len(known) > 1 and None not in known:
        for entry in entries:  # Scanners number their files afresh for each patient.
            entry.group = None
    has_groups = any(entry.group for entry in entries)
    # Anonymisers may give everyone the same PatientID, and then the groups know better.
    if len(known - {None}) <= (has_groups or listing.noun == "volume"):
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
        entry.group = group_in(stem(entry.alias or entry.image), pattern) or group_in(path, pattern)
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
        own = folders[depth] if len(folders) > depth else None
        # Each of a patient's scans may have a folder of its own.
        entry.group = (own and listing.noun == "volume" and group_in(own, NAMED_PATIENT)) or own
    listing.group_kind = "subfolder"


def _group_by_name(listing: Listing) -> None:
    """Subfolders come first, unless each holds one case, or they part a named patient's files."""
    entries = listing.entries
    pattern = name_pattern(entry.id for entry in entries)
    groups = [group_in(stem(entry.id), pattern) for entry in entries]
    counts = collections.Counter(groups)
    places = {(group, entry.group) for group, entry in zip(groups, entries, strict=True)}
    is_parted = pattern == NAMED_PATIENT and None not in counts and len(places) > len(counts)
    folders = [entry.group for entry in entries if entry.group]
    if pattern and (is_parted or len(set(folders)) == len(folders)):
        listing.group_kind = BY_NAME
        for entry, group in zip(entries, groups, strict=True):
            # A number that no other name has may as well count images.
            entry.group = group if counts[group] > 1 or pattern == NAMED_PATIENT else None
