"""What the usual names of folders say: a split, a format, images or masks.

The folders that say none of these are the data's own, such as a patient's. Groups, and so stored
splits, follow from them.
"""

import functools
import re
from typing import NamedTuple

from hst_jax.data.listing import SPLIT_WORDS

_IMAGE_WORDS = {"image", "img", "original", "frame", "input", "cxr", "photo", "picture", "raw"}
_IMAGE_WORDS |= {"scan", "slice", "jpegimage"}
_MASK_WORDS = {"mask", "label", "gt", "groundtruth", "annotation"}
# These also occur in the names of whole data sets, such as Kvasir-SEG and "Lung Segmentation".
_WEAK_MASK_WORDS = {"seg", "segmentation", "ann", "annot", "target", "truth", "manual"}
FORMATS = {"png", "tif", "tiff", "jpg", "jpeg", "bmp", "dicom", "dcm"}
_FILLERS = FORMATS | {"data", "dataset", "set", "dir", "folder", "class", "isic", "isbi", "task"}
_FILLERS |= {"part", "binary", "x", "y"}
_CASE_FOLDER = re.compile(r"([a-z]*[ _-]?\d+)[ _-](?:image|mask|label|gt)s?", re.IGNORECASE)
_ONE_SCAN = re.compile(r".+(?:scan|slice|frame)|.*(?:scan|slice|frame)[^s]*\d", re.IGNORECASE)


class Place(NamedTuple):
    role: str  # "image", "mask", "other" beside a folder that the user named, or empty
    split: str
    folders: tuple[str, ...]  # the data's own


@functools.lru_cache(maxsize=4096)
def place_of(parts: tuple[str, ...], image_folder: str = "", mask_folder: str = "") -> Place:
    """What the folders above a file say about it."""
    named = {image_folder.casefold(): "image", mask_folder.casefold(): "mask"}
    role, split, folders = "", "", []
    # Above or below a folder of images or masks, "p01_scan" is a patient's folder.
    has_role = any(
        part.casefold() in named or (_meaning(part)[0] and not _ONE_SCAN.fullmatch(part))
        for part in parts
    )
    for folder in parts:
        its_role, its_split = _meaning(folder)
        if folder.casefold() in named:
            its_role = named[folder.casefold()]
        elif has_role and _ONE_SCAN.fullmatch(folder):
            its_role = ""
        elif {"image": image_folder, "mask": mask_folder}.get(its_role):
            its_role = "other"
        role, split = its_role or role, its_split or split
        if not its_role and not its_split and folder.lower() not in FORMATS:
            folders.append(folder)
        elif case := _CASE_FOLDER.fullmatch(folder):
            folders.append(case[1])
    return Place(role, split, tuple(folders))


def words(name: str) -> list[str]:
    """The words of a folder's name, in the singular: "imagesTr" gives image, tr."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(r"ground[\W_]*truth", "groundtruth", spaced)
    spaced = re.sub(r"\b(images|labels)(tr|ts)\b", r"\1 \2", spaced)
    spaced = re.sub(r"\b(train|test|val)(?=dataset|data|set|image|mask|label)", r"\1 ", spaced)
    spaced = re.sub(r"^(train|test|val|valid|validation)(?=[xy]$)", r"\1 ", spaced)
    found = re.findall(r"[^\W\d_]+", spaced)
    return [word if word in ("ts", "class") else word.removesuffix("s") for word in found]


@functools.lru_cache(maxsize=4096)
def _meaning(folder: str) -> tuple[str, str]:
    """The role and the split that a folder's name gives."""
    found = [word for word in words(folder) if word not in _FILLERS]
    splits = {SPLIT_WORDS[word] for word in found if word in SPLIT_WORDS}
    split = splits.pop() if len(splits) == 1 else ""
    rest = [word for word in found if word not in SPLIT_WORDS]
    # "scan_07" is one of many scans, and "test_3" one of many tests. 2018 is a year.
    is_numbered = re.search(r"(?<!\d)(\d{1,3}|0\d+|\d{5,})$", folder)
    if is_numbered and not re.search(r"images|imgs|masks|labels", folder, re.IGNORECASE):
        return "", ""
    if not rest:
        return "", split
    if "and" not in rest and rest[-1] in _MASK_WORDS:
        return "mask", split
    if set(rest) <= _MASK_WORDS | _WEAK_MASK_WORDS | {"image", "st", "map"} and rest != ["image"]:
        return ("mask", split) if set(rest) & (_MASK_WORDS | _WEAK_MASK_WORDS) else ("", "")
    return ("image", split) if rest[-1] in _IMAGE_WORDS else ("", "")
