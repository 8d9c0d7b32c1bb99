"""Pairing images with masks in a tree of folders, by their names."""

import collections
import dataclasses
import filecmp
import functools
import re
from collections.abc import Callable, Hashable
from pathlib import Path

from hst_jax.config.data import DataSettings
from hst_jax.data import nnunet
from hst_jax.data.listing import SPLIT_WORDS, Entry, Listing
from hst_jax.io.names import image_ids, image_stem, is_image, mask_stem, plain, some, stem, walk

_IMAGE_WORDS = {"image", "img", "original", "frame", "input", "cxr", "photo", "picture", "raw"}
_IMAGE_WORDS |= {"scan", "slice", "jpegimage"}
_MASK_WORDS = {"mask", "label", "gt", "groundtruth", "annotation"}
# These also occur in the names of whole data sets, such as Kvasir-SEG and "Lung Segmentation".
_WEAK_MASK_WORDS = {"seg", "segmentation", "ann", "annot", "target", "truth", "manual"}
_FORMATS = {"png", "tif", "tiff", "jpg", "jpeg", "bmp", "dicom", "dcm"}
_FILLERS = _FORMATS | {"data", "dataset", "set", "dir", "folder", "class", "isic", "isbi", "task"}
_FILLERS |= {"part", "binary"}
_CASE_FOLDER = re.compile(r"([a-z]*[ _-]?\d+)[ _-](?:image|mask|label|gt)s?", re.IGNORECASE)
_ONE_SCAN = re.compile(r".+(?:scan|slice|frame)|.*(?:scan|slice|frame)[^s]*\d", re.IGNORECASE)
_EXTRA_MASK = re.compile(r"(.+)_mask_\d+")


@dataclasses.dataclass(frozen=True)
class _File:
    path: Path
    role: str  # "image", "mask", or empty outside such folders
    split: str
    folders: tuple[str, ...]
    name: str


def list_folder(root: Path, settings: DataSettings) -> Listing:
    listing = Listing(split_origin="its folders")
    files = []
    for path in walk(root):
        if is_image(path):
            files.append(_place(path, root, settings))
        elif path.suffix.lower() in (".txt", ".csv", ".tsv", ".lst", ".list"):
            listing.lists.append(path)
        elif path.name == "dataset.json" and (path.parent / "imagesTr").is_dir():
            listing.labels = nnunet.read_labels(path)
    files = _without_format_twins([file for file in files if file.role != "other"], root, listing)
    # Beside a folder of masks, `x_seg.png` among the images is an image unless `x.png` is there.
    names = {(file.path.parent, plain(image_stem(file.path))) for file in files}
    images: list[_File] = []
    masks: list[_File] = []
    for file in files:
        bare = plain(mask_stem(file.path))
        has_mark = mask_stem(file.path) != stem(stem(file.path))
        is_marked = has_mark and (not file.role or (file.path.parent, bare) in names)
        (masks if file.role == "mask" or is_marked else images).append(file)
    _pair(images, masks, listing)
    _drop_nested_copy(listing)
    if not listing.entries and not listing.problems:
        listing.problems.append(_nothing_paired(root, images, masks))
    return listing


def words(name: str) -> list[str]:
    """The words of a folder's name, in the singular: "imagesTr" gives image, tr."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(r"ground[\W_]*truth", "groundtruth", spaced)
    spaced = re.sub(r"\b(images|labels)(tr|ts)\b", r"\1 \2", spaced)
    spaced = re.sub(r"\b(train|test|val)(?=dataset|data|set|image|mask|label)", r"\1 ", spaced)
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


def own_folders(relative: Path) -> tuple[str, ...]:
    """The folders above a file that name no role, split or format, such as a patient's."""
    return _place(relative, Path(), DataSettings()).folders


def _place(path: Path, root: Path, settings: DataSettings) -> _File:
    named = {settings.image_folder.casefold(): "image", settings.mask_folder.casefold(): "mask"}
    role, split, folders = "", "", []
    parts = path.relative_to(root).parts[:-1]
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
        elif its_role and getattr(settings, f"{its_role}_folder"):
            its_role = "other"
        role, split = its_role or role, its_split or split
        if not its_role and not its_split and folder.lower() not in _FORMATS:
            folders.append(folder)
        elif case := _CASE_FOLDER.fullmatch(folder):
            folders.append(case[1])
    name = plain(stem(path))
    if path.parent.name.lower() in ("imagestr", "imagests"):
        name = name.removesuffix("_0000")
    return _File(path, role, split, tuple(folders), name)


def _without_format_twins(files: list[_File], root: Path, listing: Listing) -> list[_File]:
    """Where a set comes twice, as PNG/ and as TIF/, keep one. DICOM knows patients and spacing."""

    def rank(file: _File) -> int | None:
        formats = {part.lower() for part in file.path.relative_to(root).parts[:-1]} & _FORMATS
        if file.role != "mask" and formats & {"dicom", "dcm"}:
            return 0
        return (1 if "png" in formats else 2) if formats else None

    twins: dict[Hashable, dict[Path, int]] = collections.defaultdict(dict)
    for file in files:
        if (its_rank := rank(file)) is not None:
            twins[file.role, file.split, file.folders, file.name][file.path] = its_rank
    dropped = {
        path for ranks in twins.values() for path in ranks if ranks[path] > min(ranks.values())
    }
    if dropped:
        names = some([path.relative_to(root) for path in sorted(dropped)], 3)
        listing.remarks.append(f"Left out {len(dropped)} twins in another format: {names}.")
    return [file for file in files if file.path not in dropped]


def _drop_nested_copy(listing: Listing) -> None:
    """An archive that was unpacked twice holds the whole set again, a folder further down."""
    by_place = {(entry.split, *entry.folders, entry.image.name): entry for entry in listing.entries}
    copies = {
        entry.image
        for (split, _, *rest), entry in by_place.items()
        if (twin := by_place.get((split, *rest)))
        and filecmp.cmp(entry.image, twin.image, shallow=False)
        and filecmp.cmp(entry.mask, twin.mask, shallow=False)
    }
    if copies and 2 * len(copies) == len(listing.entries):
        listing.entries = [entry for entry in listing.entries if entry.image not in copies]
        listing.remarks.append(f"Left out a second copy of the set, such as {min(copies)}.")


def _pair(images: list[_File], masks: list[_File], listing: Listing) -> None:
    def place(file: _File) -> tuple[str, ...]:
        return (file.split, *map(plain, file.folders))

    def bare_image(file: _File) -> str:
        return plain(image_stem(file.name))

    def bare_mask(file: _File) -> str:
        return plain(mask_stem(file.name))

    in_folders = any(image.role for image in images)
    uses = collections.Counter(
        bare_image(image) for image in images if image.role or not in_folders
    )
    # From the strictest match to the loosest. The last lets masks lie in one flat folder.
    rounds: list[tuple[Callable[[_File], Hashable], Callable[[_File], Hashable]]] = [
        (lambda image: (place(image), image.name), lambda mask: (place(mask), bare_mask(mask))),
        (lambda image: (place(image), image.name), lambda mask: (place(mask), mask.name)),
        (
            lambda image: (place(image), bare_image(image)),
            lambda mask: (place(mask), plain(image_stem(bare_mask(mask)))),
        ),
        (lambda image: bare_image(image) if uses[bare_image(image)] == 1 else image, bare_mask),
    ]
    taken: set[Path] = set()
    for image_key, mask_key in rounds:
        found: dict[Hashable, tuple[list[_File], list[_File]]] = {}
        for side, files, key in ((0, images, image_key), (1, masks, mask_key)):
            for file in files:
                if file.path not in taken:
                    found.setdefault(key(file), ([], []))[side].append(file)
        for its_images, its_masks in found.values():
            its_images = [image for image in its_images if image.role] or its_images
            if its_images and its_masks and _may_pair(place(its_images[0]), place(its_masks[0])):
                taken.update(file.path for file in its_images + its_masks)
                _add(its_images, its_masks, listing)
    lone_images = [image for image in images if image.path not in taken]
    lone_masks = [mask for mask in masks if mask.path not in taken]
    _report_leftovers(lone_images, lone_masks, in_folders, listing)


def _may_pair(one: tuple[str, ...], other: tuple[str, ...]) -> bool:
    """Never across two patients' folders, or two splits."""
    first, second = set(one) - {""}, set(other) - {""}
    return first <= second or second <= first


def _add(images: list[_File], masks: list[_File], listing: Listing) -> None:
    if len(images) == len(masks) == 1:
        image, mask = images[0], masks[0]
        split = image.split or mask.split
        listing.entries.append(Entry(image.path, mask.path, split=split, folders=image.folders))
    else:
        listing.problems.append(
            f"{some([file.path for file in images + masks])} all share one name, so the pair is "
            "unclear. Remove the extra file, or choose with data.image_folder and data.mask_folder."
        )


def _report_leftovers(
    images: list[_File], masks: list[_File], in_folders: bool, listing: Listing
) -> None:
    paired = {plain(stem(entry.image)): entry.image for entry in listing.entries}
    for file in images + masks:
        extra = _EXTRA_MASK.fullmatch(file.name)
        if extra and extra[1] in paired:
            listing.problems.append(
                f"{file.path} is a further mask of {paired[extra[1]].name}. Merge them into one."
            )
        elif file.name.endswith("_0001") and file.path.parent.name.lower() == "imagestr":
            listing.problems.append(
                f"{file.path} is a second input channel. Merge a case's channels into one RGB file."
            )
    listing.unpaired = image_ids([image.path for image in images if image.role or not in_folders])
    strays = [image.path for image in images if in_folders and not image.role]
    if strays:
        names = some([path.name for path in strays], 4)
        listing.remarks.append(f"Left out {len(strays)} files outside the image folders: {names}.")
    if masks:
        names = some([mask.path.name for mask in masks])
        listing.remarks.append(f"Left out {len(masks)} masks without an image: {names}.")


def _nothing_paired(root: Path, images: list[_File], masks: list[_File]) -> str:
    if not images and not masks:
        return f"{root} holds no images. If the data is in an archive, unpack it first."
    if images and masks:
        return (
            f"No image under {root} shares its name with a mask: compare {images[0].path} and "
            f"{masks[0].path}. Give each mask its image's stem, or pair them in a CSV manifest."
        )
    folders = sorted({str(file.path.parent.relative_to(root)) for file in images + masks})
    return (
        f"Found no {'masks' if images else 'images'} under {root} (looked in: {some(folders)}). "
        "Point to the folder that holds both images/ and masks/, or name yours with "
        "data.image_folder and data.mask_folder."
    )
