"""Finding image files, and naming them."""

import collections
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydicom.misc import is_dicom

PICTURE_SUFFIXES: tuple[str, ...] = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".bmp",
    ".webp",
    ".gif",
    ".jp2",
)
PICTURE_SUFFIXES += (".tif", ".tiff", ".pgm", ".ppm", ".pbm", ".dcm", ".dicom", ".ima")
VOLUME_SUFFIXES = (".nii.gz", ".nii", ".mha", ".mhd", ".nrrd", ".nhdr")
ARRAY_SUFFIX = re.compile(r"(?:\.npy)?\.(?:npy|npz|h5|hdf5)$", re.IGNORECASE)
_SUFFIXES = PICTURE_SUFFIXES + VOLUME_SUFFIXES
_SYSTEM_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "DICOMDIR"}
_SYSTEM_NAMES |= {"lost+found"}
CONTACT_SHEET = "contact_sheet.png"  # our own output

MASK_WORD = r"(?:masks?|segmentation|segmented|seg|gt|ground[ _-]?truth|labels?|annotation|anno)"


def walk(folder: Path) -> Iterator[Path]:
    """Every visible file under a folder, through links, but never round a loop of them."""

    def visit(here: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
        real = here.resolve()
        if real in ancestors:
            return
        with os.scandir(here) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _SYSTEM_NAMES:
                continue
            if entry.is_dir():
                yield from visit(here / entry.name, ancestors | {real})
            elif entry.name != CONTACT_SHEET:
                yield here / entry.name

    return visit(folder, frozenset())


def is_image(path: Path) -> bool:
    if path.name.lower().endswith(_SUFFIXES):
        return True
    # Scanners name DICOM files IM0001, or by a dotted number.
    return not path.suffix[1:].isalpha() and path.is_file() and is_dicom(path)


def holds_arrays(path: Path) -> bool:
    return bool(ARRAY_SUFFIX.search(path.name))


def has_volume_suffix(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_SUFFIXES)


def find_images(folder: str | os.PathLike[str]) -> list[Path]:
    """The image files under a folder, sorted, without strays and hidden files."""
    return sorted(filter(is_image, walk(Path(folder))))


def stem(path: str | os.PathLike[str]) -> str:
    """The name without an image suffix. Other dots stay: `1.2.840.7` is all stem."""
    name = ARRAY_SUFFIX.sub("", os.path.basename(path))
    suffix = next((suffix for suffix in _SUFFIXES if name.lower().endswith(suffix)), "")
    return name[: len(name) - len(suffix)]


def plain(name: str) -> str:
    """macOS and Linux spell accents differently, and Windows ignores case."""
    return unicodedata.normalize("NFC", name).casefold().strip()


def mask_stem(path: str | os.PathLike[str]) -> str:
    """The stem without `_mask`, `_segmentation` and the like, or the prefix `mask_`."""
    pattern = rf"(?:^|[ ._-]+|(?<=\d)){MASK_WORD}$|^{MASK_WORD}(?:[ ._-]+|(?=\d))"
    return stem(re.sub(pattern, "", stem(stem(path)), count=1, flags=re.IGNORECASE))


def image_ids(paths: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Stems, with their folders where stems repeat, and with suffixes where those repeat too."""
    files = [Path(os.path.abspath(path)) for path in paths]
    ids = [stem(file) for file in files]
    if not files:
        return ids
    top = os.path.commonpath([file.parent for file in files])
    for name_of in (stem, os.path.basename):
        uses = collections.Counter(name.casefold() for name in ids)
        for index, file in enumerate(files):
            if uses[ids[index].casefold()] > 1:
                ids[index] = (file.parent.relative_to(top) / name_of(file)).as_posix()
    return ids


def some(names: Sequence[object], limit: int = 8) -> str:
    """The first few names, for a message."""
    listed = ", ".join(str(name) for name in names[:limit])
    return listed if len(names) <= limit else f"{listed} and {len(names) - limit} more"


def dimensions(sides: Sequence[float] | None) -> str:
    """A shape or a spacing as it is said: the width first."""
    return "x".join(f"{side:g}" for side in (sides or ())[::-1])
