"""Pairing images with masks in a tree of folders, by their names."""

import collections
import dataclasses
import filecmp
import json
import re
from collections.abc import Hashable
from pathlib import Path

from hst_jax.config.data import DataSettings
from hst_jax.data.listing import Entry, Listing
from hst_jax.data.sources.folder_names import FORMATS, place_of
from hst_jax.data.sources.matching import Name, match
from hst_jax.errors import UserError
from hst_jax.io.names import image_ids, is_image, mask_stem, plain, some, stem, walk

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
            listing.labels = _nnunet_labels(path)
    files = _without_format_twins([file for file in files if file.role != "other"], root, listing)
    # Beside a folder of masks, `x_seg.png` among the images is an image unless `x.png` is there.
    names = {(file.path.parent, file.name) for file in files}
    images: list[_File] = []
    masks: list[_File] = []
    for file in files:
        has_mark = mask_stem(file.path) != stem(stem(file.path))
        is_marked = has_mark and (
            not file.role or (file.path.parent, plain(mask_stem(file.path))) in names
        )
        (masks if file.role == "mask" or is_marked else images).append(file)
    _pair(images, masks, listing)
    _drop_nested_copy(listing)
    if not listing.entries and not listing.problems:
        listing.problems.append(_nothing_paired(root, images, masks))
    return listing


def _place(path: Path, root: Path, settings: DataSettings) -> _File:
    parts = path.relative_to(root).parts[:-1]
    place = place_of(parts, settings.image_folder, settings.mask_folder)
    return _File(path, *place, plain(stem(path)))


def _without_format_twins(files: list[_File], root: Path, listing: Listing) -> list[_File]:
    """Where a set comes twice, as PNG/ and as TIF/, keep one. DICOM knows patients and spacing."""

    def rank(file: _File) -> int | None:
        formats = {part.lower() for part in file.path.relative_to(root).parts[:-1]} & FORMATS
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
    def names(files: list[_File]) -> dict[_File, Name]:
        return {file: Name.of(Path(file.split, *file.folders, file.path.name)) for file in files}

    claims = collections.defaultdict(list)
    for mask, found in match(names(masks), names(images), learn=False).items():
        claims[tuple([image for image in found.targets if image.role] or found.targets)].append(
            mask
        )
    taken: set[_File] = set()
    for its_images, its_masks in claims.items():
        taken.update(its_images, its_masks)
        _add(list(its_images), its_masks, listing)
    lone_images = [image for image in images if image not in taken]
    lone_masks = [mask for mask in masks if mask not in taken]
    _report_leftovers(lone_images, lone_masks, any(image.role for image in images), listing)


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


def _nnunet_labels(path: Path) -> dict[str, int]:
    try:
        labels = json.loads(path.read_bytes()).get("labels", {})
    except (ValueError, AttributeError) as error:
        raise UserError(f"{path} is not a valid JSON object ({error}). Mend it.") from None
    if all(key.isdigit() for key in labels):  # version 1 maps numbers to names
        return {name: int(number) for number, name in labels.items()}
    is_plain = all(str(number).isdigit() for number in labels.values())  # regions are lists
    return {name: int(number) for name, number in labels.items()} if is_plain else {}
