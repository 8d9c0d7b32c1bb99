"""Images with COCO or LabelMe annotations as pairs, their masks drawn into the cache."""

import collections
import os
from collections.abc import Sequence
from pathlib import Path

from hst_jax.config.data import DataSettings
from hst_jax.console import track
from hst_jax.data.listing import SPLIT_WORDS, Entry, Listing
from hst_jax.data.sources import derived
from hst_jax.data.sources.annotation_formats import Annotations, Drawing, read_annotations
from hst_jax.data.sources.choices import question
from hst_jax.data.sources.families import File
from hst_jax.data.sources.folder_names import place_of, words
from hst_jax.data.sources.matching import Index, Name
from hst_jax.data.sources.patterns import pattern_for
from hst_jax.errors import UserError
from hst_jax.io.names import image_ids, some
from hst_jax.parallel import in_parallel


def find_annotations(paths: Sequence[Path]) -> tuple[dict[Path, Annotations], list[str]]:
    """The annotation files among these JSON files, and what is wrong with the unreadable ones."""
    found, faults = {}, []
    for path in paths:
        try:
            if annotations := read_annotations(path):
                found[path] = annotations
        except UserError as error:
            faults.append(str(error))
    return found, faults


def pattern_of(paths: Sequence[Path], root: Path) -> str:
    return pattern_for([(path.relative_to(root), None) for path in paths])


def list_annotated(
    found: dict[Path, Annotations],
    images: Sequence[File],
    others: Sequence[File],
    root: Path,
    settings: DataSettings,
) -> Listing:
    """An annotation may also name one of the `others`, whose pixels do not look like an image's."""
    listing = Listing(split_origin="its folders")
    if boxed := [path for path, annotations in found.items() if annotations.boxes]:
        listing.problems.append(
            f"{sum(found[path].boxes for path in boxed)} objects in {some(boxed, 3)} have a box "
            "but no outline. Outline them, and export the set for segmentation."
        )
        return listing
    listed = [drawing for annotations in found.values() for drawing in annotations.drawings]
    drawings = _by_image(listed, (images, others), root, listing)
    if listing.problems:
        return listing
    declared = [name for annotations in found.values() for name in annotations.classes]
    used = sorted({name for drawing in drawings.values() for name, _ in drawing.objects})
    numbers = derived.number_classes([*declared, *used], settings)

    def build(folder: Path) -> None:
        def write(image: File) -> None:
            drawing = drawings[image]
            regions = ((numbers[name], inside) for name, inside in drawing.regions())
            ordered = derived.largest_first(regions) if drawing.is_coco else regions
            labels = derived.painted(drawing.shape, ordered)
            derived.write_array(folder / f"{image.relative}.tif", labels)

        list(track(in_parallel(write, drawings), "Drawing masks", len(drawings)))

    folder = derived.derive(settings, found, [[str(i.relative) for i in drawings], numbers], build)
    for image, drawing in drawings.items():
        split = image.place.split or _split_of(drawing, root)
        mask = folder / f"{image.relative}.tif"
        listing.entries.append(Entry(image.path, mask, split=split, folders=image.place.folders))
    listing.labels = derived.class_labels(numbers)
    listing.unpaired = image_ids([image.path for image in images if image not in drawings])
    negatives = sum(not drawing.objects for drawing in drawings.values())
    listing.remarks.append(
        f"Drew the masks from {some([path.relative_to(root) for path in found], 3)}. "
        f"{negatives} images are listed without objects, and are negatives."
    )
    return listing


def _by_image(
    drawings: Sequence[Drawing], files: Sequence[Sequence[File]], root: Path, listing: Listing
) -> dict[File, Drawing]:
    indexes = [Index((file, Name.of(file.relative)) for file in each) for each in files]
    claims, lost = collections.defaultdict(list), []
    for drawing in drawings:
        written = drawing.image.replace("\\", "/")
        beside = drawing.source.relative_to(root)
        # LabelMe's file has its image's name, also after both were renamed or moved.
        names = [os.path.normpath(beside.parent / written)]
        names += [] if drawing.is_coco else [str(beside.with_suffix(""))]
        fits = (index.find(Name.of(name)) for index in indexes for name in names)
        found = next(filter(None, fits), [])
        if len(found) > 1:
            found = [file for file in found if file.place.split == _split_of(drawing, root)]
        if len(found) == 1:
            claims[found[0]].append(drawing)
        else:
            lost.append(f"{drawing.image} in {beside}")
    if lost:
        (listing.remarks if claims else listing.problems).append(
            f"{len(lost)} annotated images are not under {root}, or are there more than once: "
            f"{some(lost, 3)}. Put each beside its annotation file."
        )
    if twice := [image for image, found in claims.items() if len(found) > 1]:
        first = [drawing.source for drawing in claims[twice[0]]]
        by_folder = collections.defaultdict(list)
        for path in dict.fromkeys(drawing.source for drawing in drawings):
            by_folder[path.parent].append(path)
        apart = len({path.parent for path in first}) > 1
        sets = [by_folder[path.parent] if apart else [path] for path in dict.fromkeys(first)]
        lines = {pattern_of(paths, root): f"{len(paths)} files" for paths in sets}
        cause = f"{len(twice)} images are annotated more than once, such as {twice[0].relative}"
        listing.problems.append(
            question(cause, "masks", lines)
            if len(lines) > 1
            else f"{cause} in {first[0]}. Keep one."
        )
    return {image: found[0] for image, found in claims.items()}


def _split_of(drawing: Drawing, root: Path) -> str:
    """By the annotation file's folders, or by a name such as instances_val.json."""
    found = words(drawing.source.stem) if drawing.is_coco else []
    splits = {SPLIT_WORDS[word] for word in found if word in SPLIT_WORDS}
    above = place_of(drawing.source.relative_to(root).parts[:-1]).split
    return splits.pop() if len(splits) == 1 else above
