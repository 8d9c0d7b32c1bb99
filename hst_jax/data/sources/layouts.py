"""A tree of folders as pairs: of plain files, of arrays, or of images and their annotations."""

import collections
import dataclasses
import filecmp
import re
import shlex
from collections.abc import Hashable, Mapping
from pathlib import Path

from hst_jax.config.data import DataSettings
from hst_jax.data import nnunet
from hst_jax.data.listing import Entry, Listing
from hst_jax.data.sources import scan_files
from hst_jax.data.sources.annotations import find_annotations, list_annotated, pattern_of
from hst_jax.data.sources.arrays import unpack_arrays
from hst_jax.data.sources.choices import question
from hst_jax.data.sources.discovery import Pairing, discover
from hst_jax.data.sources.families import File
from hst_jax.data.sources.folder_names import FORMATS, place_of
from hst_jax.data.sources.matching import Name, bare
from hst_jax.data.sources.merging import one_mask_each
from hst_jax.data.sources.patterns import Pattern, pattern_for
from hst_jax.errors import UserError
from hst_jax.io.names import (
    has_volume_suffix,
    holds_arrays,
    image_ids,
    is_image,
    mask_stem,
    plain,
    some,
    stem,
    walk,
)
from hst_jax.io.png_marks import is_prediction
from hst_jax.io.volumes.files import is_volume
from hst_jax.io.volumes.series import first_drawing


def list_folder(root: Path, settings: DataSettings, again: bool = False) -> Listing:
    listing = Listing(split_origin="its folders")
    pictures, arrays, json_files = {}, [], []
    for path in walk(root):
        if again and is_prediction(path):  # `predict` has written it since.
            continue
        if is_image(path):
            pictures[path.relative_to(root)] = path
        elif holds_arrays(path):
            arrays.append(path)
        elif path.suffix.lower() in (".txt", ".csv", ".tsv", ".lst", ".list"):
            listing.lists.append(path)
        elif path.name == "dataset.json" and (path.parent / "imagesTr").is_dir():
            listing.labels = nnunet.read_labels(path)
            listing.modalities = nnunet.read_channels(path)
        elif path.suffix.lower() == ".json":
            json_files.append(path)
    parts = scan_files.Parts()
    try:
        scans = _as_scans(pictures, root, settings, again, parts)
        if any(path.is_dir() for path in parts.aliases):  # {id}/*.dcm means the series.
            images = re.sub(r"(?i)/\*(\.dcm)?$", "", settings.images)
            settings = dataclasses.replace(settings, images=images)
        settings = scan_files.with_named_channels(scans, root, settings, parts, listing)
        files = _without_format_twins(_files(scans, settings), listing)
        listing = _pair(root, files, arrays, json_files, settings, again, listing)
    except UserError as error:  # A manifest in the folder may yet say what the pairs are.
        listing.problems.append(str(error))
    if not listing.entries and (drawing := first_drawing(pictures.values())):
        listing.problems.insert(0, drawing)
    parts.complete(listing)
    return listing


def _as_scans(
    paths: scan_files.Paths,
    root: Path,
    settings: DataSettings,
    again: bool,
    parts: scan_files.Parts,
) -> scan_files.Paths:
    """DICOM slices are a series beside label volumes, unless they have masks of their own."""
    flat = {relative: path for relative, path in paths.items() if not has_volume_suffix(path)}
    if 0 < len(flat) < len(paths):
        masks = discover(_files(flat, settings), settings, again).ids
        if not masks:
            paths = scan_files.with_series(paths, root, parts)
        elif again and not is_volume(next(iter(masks)).path):  # slices beside their sources
            paths = flat
    return scan_files.with_numbered_channels(paths, root, settings, parts)


def _pair(
    root: Path,
    files: list[File],
    arrays: list[Path],
    json_files: list[Path],
    settings: DataSettings,
    again: bool,
    listing: Listing,
) -> Listing:
    """Image files come first, then 2D arrays, then 3D arrays, then annotations."""
    found = discover(files, settings, again)
    for stacks in (False, True):
        if arrays and not found.ids:
            unpacked, left = unpack_arrays(arrays, root, settings, stacks)
            files += _files(unpacked, settings)
            found = discover(files, settings, again)
            if found.ids and left and not stacks:
                listing.remarks.append(
                    f"Left out {len(left)} arrays that are volumes, since the rest are 2D "
                    f"({some(left, 2)}). Give a folder of their own to use them."
                )

    if settings.masks:
        pattern = Pattern(settings.masks)
        json_files = [path for path in json_files if pattern.read(path.relative_to(root))]
    is_settled = found.ids and (again or settings.masks or settings.mask_folder)
    annotations, faults = find_annotations([] if is_settled else json_files)
    if not found.ids and (annotations or faults):
        images, others = found.images, [] if settings.images else files
        annotated = (
            list_annotated(annotations, images, others, root, settings) if annotations else listing
        )
        more = f" {len(faults) - 1} more JSON files are unreadable." if faults[1:] else ""
        annotated.problems += [fault + more for fault in faults[:1]]
        annotated.lists = listing.lists
        return annotated
    if not found.questions and (drawn := [p for p, a in annotations.items() if not a.boxes]):
        masks = [(mask.relative, id_) for mask, id_ in found.ids.items()]
        lines = {pattern_for(masks): "the mask files", pattern_of(drawn, root): "the annotations"}
        listing.problems.append(question(f"{root} has masks and annotations", "masks", lines))
    _add_pairs(found, settings, listing)
    _drop_nested_copy(listing)
    if not listing.entries and not listing.problems:
        listing.problems.append(_nothing_paired(root, files, found, settings))
    return listing


def _files(paths: Mapping[Path, Path], settings: DataSettings) -> list[File]:
    """`paths` leads from the path that each file goes by to where it lies."""
    named = {settings.image_folder.casefold(), settings.mask_folder.casefold()}
    stems = {(relative.parent, plain(stem(relative))) for relative in paths}
    stems |= {(folder, bare(name)) for folder, name in stems if mask_stem(name) == name}
    files = []
    for relative, path in paths.items():
        place = place_of(relative.parts[:-1], settings.image_folder, settings.mask_folder)
        unmarked = mask_stem(relative)
        # In a folder of images, `x_seg.png` is an image unless `x.png` is there.
        is_marked = unmarked != stem(stem(relative)) and (
            not place.role or (relative.parent, plain(unmarked)) in stems
        )
        name = Name.of("/".join(part for part in relative.parts if part.casefold() not in named))
        files.append(File(path, relative, place, name, "mask" if is_marked else place.role))
    return files


def _without_format_twins(files: list[File], listing: Listing) -> list[File]:
    """Where a set comes twice, as PNG/ and as TIF/, keep one. DICOM knows patients and spacing."""

    def rank(file: File) -> int | None:
        formats = {part.lower() for part in file.relative.parts[:-1]} & FORMATS
        if file.place.role != "mask" and formats & {"dicom", "dcm"}:
            return 0
        return (1 if "png" in formats else 2) if formats else None

    twins: dict[Hashable, dict[Path, int]] = collections.defaultdict(dict)
    for file in files:
        if (its_rank := rank(file)) is not None:
            twins[file.place, file.name.stem][file.relative] = its_rank
    dropped = {
        path for ranks in twins.values() for path in ranks if ranks[path] > min(ranks.values())
    }
    if dropped:
        names = some(sorted(dropped), 3)
        listing.remarks.append(f"Left out {len(dropped)} twins in another format: {names}.")
    return [file for file in files if file.relative not in dropped]


def _drop_nested_copy(listing: Listing) -> None:
    """An archive that was unpacked twice holds the whole set again, a folder further down."""
    by_place = {(entry.split, *entry.folders, entry.image.name): entry for entry in listing.entries}
    copies = {
        entry.image
        for (split, _, *rest), entry in by_place.items()
        if (twin := by_place.get((split, *rest)))
        and entry.image.is_file()
        and filecmp.cmp(entry.image, twin.image, shallow=False)
        and filecmp.cmp(entry.mask, twin.mask, shallow=False)
    }
    if copies and 2 * len(copies) == len(listing.entries):
        listing.entries = [entry for entry in listing.entries if entry.image not in copies]
        listing.remarks.append(f"Left out a second copy of the set, such as {min(copies)}.")


def _add_pairs(found: Pairing, settings: DataSettings, listing: Listing) -> None:
    listing.problems += found.questions
    for image, mask in one_mask_each(found.claims, settings, listing).items():
        split = image.place.split or found.claims[image][0].place.split
        listing.entries.append(Entry(image.path, mask, split=split, folders=image.place.folders))
    in_folders = any(image.place.role == "image" for image in found.claims)
    strays = {image for image in found.images if in_folders and not image.place.role}
    listing.unpaired = image_ids([image.path for image in found.images if image not in strays])
    if strays:
        names = some(sorted(image.path.name for image in strays), 4)
        listing.remarks.append(f"Left out {len(strays)} files outside the image folders: {names}.")
    if found.masks:
        names = some([mask.path.name for mask in found.masks])
        listing.remarks.append(f"Left out {len(found.masks)} masks without an image: {names}.")


def _nothing_paired(root: Path, files: list[File], found: Pairing, settings: DataSettings) -> str:
    if not files:
        return f"{root} holds no images. If the data is in an archive, unpack it first."
    examples = some(list({file.relative.parent: file.relative for file in files}.values()), 4)
    for key, side in (("images", found.images), ("masks", found.masks)):
        if not side and getattr(settings, key):
            return (
                f"data.{key} is {shlex.quote(getattr(settings, key))}, which fits no file. It is a "
                f"path from {root}, which holds files such as {examples}."
            )
    remedy = (
        "Give the paths of both, with {id} for what they share, as in "
        "--config.data.images='images/{id}.jpg' --config.data.masks='masks/{id}_mask.png'"
    )
    stems = {stem(image.relative) for image in found.images}
    homes = {
        "/".join(["{id}" if folder in stems else folder for folder in mask.relative.parts[:-1]])
        for mask in found.masks
    }
    if patterns := {f"{home}/*": "as one mask" for home in sorted(homes) if "{id}" in home}:
        return question("Each image has a folder of files that look like masks", "masks", patterns)
    if found.images and found.masks:
        return (
            f"No image under {root} shares its name with a mask: compare "
            f"{found.images[0].relative} and {found.masks[0].relative}. {remedy}, or pair them in "
            "a CSV manifest."
        )
    return (
        f"Found no {'masks' if found.images else 'images'} under {root}, among files such as "
        f"{examples}. Point to the folder that holds both. {remedy}."
    )
