"""Match true masks with the files of another folder, as training matches masks with images."""

import collections
import dataclasses
import os
import re
from pathlib import Path

from hst_jax.config.data import DataSettings
from hst_jax.data.sources.annotations import find_annotations
from hst_jax.data.sources.choices import candidates, lines_for, question
from hst_jax.data.sources.derived import is_derived
from hst_jax.data.sources.families import looks_like_mask
from hst_jax.data.sources.layouts import list_folder
from hst_jax.data.sources.matching import Name, match
from hst_jax.data.sources.patterns import Pattern
from hst_jax.errors import UserError
from hst_jax.inference.extras import EXTRAS
from hst_jax.inference.marked_png import kind_of
from hst_jax.io.names import find_images, holds_arrays, some, walk
from hst_jax.io.output_folder import OutputFolder
from hst_jax.io.volumes.series import series_folders

_TRIES = 12


@dataclasses.dataclass(frozen=True)
class Files:
    """What one of --truth, --predictions and --images gives."""

    flag: str
    folder: Path
    names: dict[Path, Name]
    # In a data set, masks go by their images' names: each one's file, and the classes' numbers.
    derived: dict[Path, Path] = dataclasses.field(default_factory=dict)
    labels: dict[str, int] = dataclasses.field(default_factory=dict)

    def file(self, path: Path) -> Path:
        return self.derived.get(path, path)


def list_truths(given: str | os.PathLike[str], settings: DataSettings) -> Files:
    """As `list_files`, unless this is a data set, which holds the images too."""
    root = Path(given).expanduser()
    if root.is_file() and root.suffix.lower() == ".json":
        root, settings = root.parent, dataclasses.replace(settings, masks=root.name)
    if not root.is_dir():
        return list_files(given, "--truth")
    listing = list_folder(root, settings)
    if listing.problems and (settings.masks or _is_annotated(root)):
        raise UserError("\n".join(listing.problems))
    is_drawn = any(is_derived(entry.mask) for entry in listing.entries)
    if listing.problems or not (is_drawn or _are_images([e.image for e in listing.entries])):
        return list_files(given, "--truth")
    files = {Path(e.split, *e.folders, e.image.name): e.mask for e in listing.entries}
    names = {root / path: Name.of(path) for path in files}
    derived = {root / path: mask for path, mask in files.items()}
    return Files("--truth", root, names, derived, listing.labels)


def _is_annotated(root: Path) -> bool:
    """Whether the pictures here are images with annotations, and so no masks."""
    annotations, faults = find_annotations([p for p in walk(root) if p.suffix.lower() == ".json"])
    return bool(annotations or faults) and _are_images(find_images(root))


def _are_images(paths: list[Path]) -> bool:
    return all(looks_like_mask(path) is False for path in paths[:_TRIES])


def list_files(given: str | os.PathLike[str], flag: str) -> Files:
    """A folder's images, or a pattern's. Of the output of `hst-jax predict`, only the masks."""
    folder, pattern = Path(given).expanduser(), Pattern("**/*")
    wild = [place for place, part in enumerate(folder.parts) if re.search(r"\*|\{id\}", part)]
    if wild and not folder.is_dir():
        pattern = Pattern("/".join(folder.parts[wild[0] :]))
        folder = Path(*folder.parts[: wild[0]])
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder.")
    paths = find_images(folder)
    if all(kind_of(path) == "overlays" for path in paths):
        paths += sorted(filter(holds_arrays, walk(folder)))
    read = {path: pattern.read(path.relative_to(folder)) for path in paths}
    names = {path: found[0] for path, found in read.items() if found}
    ledger = OutputFolder(folder)

    def noted_kind(path: Path) -> str | None:
        """A volume holds no marks, but the ledger knows it, and its subfolder tells its kind."""
        name = path.relative_to(folder)
        kind = name.parts[0] if name.parts[0] in EXTRAS else "mask"
        return kind if ledger.note(name.as_posix()) else None

    kinds = {path: kind_of(path) or noted_kind(path) for path in names}
    if not kinds:
        raise UserError(f"{given} holds no images.")
    has_masks = not {"mask", "labels"}.isdisjoint(kinds.values())
    unwanted = {"overlays", "uncertainty", *(["probabilities"] if has_masks else [])}
    return Files(flag, folder, {p: name for p, name in names.items() if kinds[p] not in unwanted})


def list_images(given: str | os.PathLike[str], volumes: bool) -> Files:
    """For masks that are volumes, a DICOM series is one image, with its folder's name."""
    files = list_files(given, "--images")
    for folder, slices in series_folders(files.names if volumes else ()).items():
        for path in slices:
            del files.names[path]
        files.names[folder] = Name.of(
            folder.relative_to(files.folder.parent if folder == files.folder else files.folder)
        )
    return files


def pair(truths: Files, others: Files) -> dict[Path, Path]:
    """Each true mask's partner: in the same subfolder, or above or below if the name is unique."""
    # Two patterns may pick from one folder, but no file is scored against itself by accident.
    is_shared = truths.folder == others.folder and truths.names.keys() != others.names.keys()
    rest = {p: name for p, name in others.names.items() if not (is_shared and p in truths.names)}
    matches = match(truths.names, rest)
    claims = collections.defaultdict(list)
    for truth, found in matches.items():
        claims[found.targets[0]].append(truth)
    for rivals in claims.values():
        # a_left, whose own partner is absent, is no rival of a mask that has a's very name.
        exact = [truth for truth in rivals if truths.names[truth].stem == matches[truth].id]
        if len(rivals) > len(exact) == 1 and looks_like_mask(truths.file(exact[0])) is not False:
            rivals[:] = [truth for truth in rivals if truth in exact or matches[truth].is_usual]
    kept = {truth for rivals in claims.values() for truth in rivals}
    links = [(t, other, f.id) for t, f in matches.items() if t in kept for other in f.targets]
    _refuse_rivals(links, truths, others)
    _refuse_rivals([(other, truth, id_) for truth, other, id_ in links], others, truths)
    return {truth: other for truth, other, _ in links}


def _refuse_rivals(links: list[tuple[Path, Path, str]], partners: Files, side: Files) -> None:
    claims = collections.defaultdict(list)
    for partner, path, _ in links:
        claims[partner].append(path)
    if contested := [partner for partner, paths in claims.items() if len(paths) > 1]:
        families = candidates(
            [(a.relative_to(partners.folder), b.relative_to(side.folder), i) for a, b, i in links]
        )
        lines = {str(side.folder / text): what for text, what in lines_for(families).items()}
        cause = f"{some(claims[contested[0]], 4)} all stand for {contested[0]}"
        cause += f", and {len(contested) - 1} more files have several" if contested[1:] else ""
        joined = "\nIf they are its lesions or classes, give the data's folder, with its images."
        asked = question(cause, "ones meant", lines, side.flag)
        raise UserError(asked + joined * (side.flag == "--truth"))
