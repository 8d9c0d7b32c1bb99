"""What is known of the public data sets: their videos, scans and published splits."""

import bisect
import re
from pathlib import Path

from hst_jax.config.data import DataSettings
from hst_jax.data.listing import Entry, Listing
from hst_jax.errors import UserError
from hst_jax.io.decoding import decode
from hst_jax.io.names import some, stem

# CVC-ClinicDB (Bernal et al., CMIG 2015): the first frame of each of its 29 video sequences.
CLINICDB_VIDEO_STARTS = (
    *(1, 26, 51, 68, 79, 104, 127, 152, 178, 200, 206, 228, 253, 278, 298),
    *(318, 343, 364, 384, 409, 429, 448, 467, 479, 504, 529, 547, 572, 592),
)
CLINICDB_FRAMES = 612
# The frames that papers test on, as chosen for PraNet (Fan et al., MICCAI 2020).
CLINICDB_TEST_FRAMES = (
    *(14, 21, 25, 31, 42, 50, 52, 61, 65, 66, 73, 80, 89, 100, 106, 119, 134, 148, 154, 163, 166),
    *(171, 179, 181, 185, 191, 205, 240, 251, 266, 279, 287, 300, 307, 349, 353, 374, 381, 388),
    *(397, 400, 404, 425, 429, 431, 442, 453, 459, 464, 474, 481, 483, 492, 526, 529, 545, 555),
    *(559, 561, 569, 571, 575),
)
POLYP_TEST_SETS = ("Kvasir", "CVC-ClinicDB", "CVC-ColonDB", "CVC-300", "ETIS-LaribPolypDB")

WHERE_TO_GET = {
    "clinicdb": "CVC-ClinicDB from polyp.grand-challenge.org, or Kaggle's balraj98/cvcclinicdb",
    "polyp_cross": "TrainDataset and TestDataset by the links in PraNet's README",
    "isic2018": "ISIC2018_Task1-2_Training_Input.zip and ISIC2018_Task1_Training_GroundTruth.zip "
    "from https://isic-challenge-data.s3.amazonaws.com/2018/",
    "covid_ct": "Kaggle's maedemaftouni/covid19-ct-scan-lesion-segmentation-dataset",
    "chest_xray": "Kaggle's nikhilpandey360/chest-xray-masks-and-labels",
}
OFFICIAL_PAIRS = {
    "kvasir": 1000,
    "clinicdb": CLINICDB_FRAMES,
    "polyp_cross": 2248,
    "isic2018": 2594,
    "covid_ct": 2729,
    "chest_xray": 704,
}
_COVID_SCAN = re.compile(r"((?:Jun_coronacases|Jun_radiopaedia|Morozov_study)_.+)_\d+")


def recognise(listing: Listing) -> str:
    """The public set whose groups apply to a user's folder, or "folder"."""
    entries = listing.entries
    if any(entry.split == "test" and _polyp_test_set(entry.folders) for entry in entries):
        return "polyp_cross"
    if _is_clinicdb(entries):
        return "clinicdb"
    if any(_COVID_SCAN.fullmatch(stem(entry.image)) for entry in entries):
        return "covid_ct"
    return "folder"


def apply_known(listing: Listing, source: str, settings: DataSettings) -> None:
    """Add the groups, test sets and published split of a public set."""
    listing.is_binary = source in OFFICIAL_PAIRS and source != "covid_ct"
    if source == "clinicdb":
        _clinicdb(listing, settings.paper_split)
    elif source == "polyp_cross":
        _polyp_cross(listing)
    elif source == "covid_ct":
        listing.group_kind = listing.group_kind or "scan"
        for entry in listing.entries:
            scan = _COVID_SCAN.fullmatch(stem(entry.image))
            entry.group = entry.group or (scan[1] if scan else None)
            listing.is_binary |= bool(scan) and entry.image.parent.name == "frames"
    official = OFFICIAL_PAIRS.get(settings.source, len(listing.entries))
    if len(listing.entries) != official:
        listing.notes.append(
            f"These are {len(listing.entries)} pairs where the papers' {settings.source} set has "
            f"{official}, so scores are not comparable with theirs."
        )


def _video(image: Path) -> str | None:
    name = stem(image)
    if not name.isdecimal() or not 1 <= int(name) <= CLINICDB_FRAMES:
        return None
    return f"video {bisect.bisect_right(CLINICDB_VIDEO_STARTS, int(name))}"


def _is_clinicdb(entries: list[Entry]) -> bool:
    if not all(_video(entry.image) for entry in entries):
        return False
    if all("clinicdb" in "/".join(entry.image.parts[-4:-1]).lower() for entry in entries):
        return True
    folders = {(entry.image.parent.name, entry.mask.parent.name) for entry in entries}
    if folders != {("Original", "Ground Truth")}:
        return False
    try:
        return decode(entries[0].image).pixels.shape == (288, 384, 3)
    except UserError:  # The audit names it, with all other unreadable files.
        return False


def _clinicdb(listing: Listing, paper_split: bool) -> None:
    if strangers := [entry.image.name for entry in listing.entries if not _video(entry.image)]:
        listing.problems.append(
            f"CVC-ClinicDB's frames are numbered 1 to {CLINICDB_FRAMES}, which tells their video, "
            f"but these are not: {some(strangers)}. Use the official files, or the custom config."
        )
        return
    listing.group_kind = "video"
    for entry in listing.entries:
        entry.group = entry.group or _video(entry.image)
        if paper_split:
            entry.split = "test" if int(stem(entry.image)) in CLINICDB_TEST_FRAMES else "train"
            listing.split_origin = "PraNet's published list of test frames"


def _polyp_test_set(folders: tuple[str, ...]) -> str:
    names = {folder.casefold() for folder in folders[-1:]}
    return next((name for name in POLYP_TEST_SETS if name.casefold() in names), "")


def _polyp_cross(listing: Listing) -> None:
    listing.group_kind = "video"
    listing.split_origin = "PraNet's published folders"
    for entry in listing.entries:
        if entry.split == "test":
            entry.subset = _polyp_test_set(entry.folders) or "".join(entry.folders[-1:])
        # In the training folder, ClinicDB's frames keep their numbers and Kvasir's their names.
        if entry.subset in ("", "CVC-ClinicDB"):
            entry.group = _video(entry.image)
        entry.folders = ()
    found = {entry.subset for entry in listing.entries}
    if found == {""}:
        listing.problems.append(
            "Found no test sets. data.root must hold TrainDataset/ and TestDataset/, the latter "
            f"with {some(POLYP_TEST_SETS)}."
        )
    elif missing := [name for name in POLYP_TEST_SETS if name not in found]:
        listing.notes.append(f"These test sets of the protocol are absent: {some(missing)}.")
