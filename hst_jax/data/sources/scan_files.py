"""Scans that lie in several files: a DICOM series' slices, or a file for each channel.

Discovery sees each as one file. `Paths` lead from the path that a file goes by to where it lies.
"""

import collections
import dataclasses
import itertools
import re
from collections.abc import Mapping
from pathlib import Path

from hst_jax.config.data import DataSettings
from hst_jax.data.listing import Listing
from hst_jax.data.sources.folder_names import place_of
from hst_jax.data.sources.patterns import Pattern
from hst_jax.errors import UserError
from hst_jax.io.cases import NNUNET_FOLDERS
from hst_jax.io.names import MASK_WORD, has_volume_suffix, mask_stem, plain, some, stem
from hst_jax.io.volumes.series import first_drawing, series_folders

Paths = Mapping[Path, Path]
_NUMBERED = re.compile(r"(.+)_(\d{4})")


@dataclasses.dataclass
class Parts:
    """What the files that stand for whole scans leave out, by where those files lie."""

    further: dict[Path, tuple[Path, ...]] = dataclasses.field(default_factory=dict)
    aliases: dict[Path, Path] = dataclasses.field(default_factory=dict)

    def complete(self, listing: Listing) -> None:
        for entry in listing.entries:
            entry.further = self.further.get(entry.image, ())
            entry.alias = self.aliases.get(entry.image)


def with_series(paths: Paths, root: Path, parts: Parts) -> Paths:
    """A series goes by the highest folder that holds nothing else: a/study/series is `a`."""
    series = series_folders(paths.values())
    slices = {path for own in series.values() for path in own}
    kept = {r: path for r, path in paths.items() if not (path in slices or first_drawing([path]))}
    folders = [folder.relative_to(root) for folder in series if folder != root]
    holdings = collections.Counter(above for each in (*kept, *folders) for above in each.parents)
    for folder in folders:
        name = folder
        while holdings[name.parent] == 1 and place_of(name.parent.parts[-1:]).folders:
            name = name.parent
        kept[name], parts.aliases[root / folder] = root / folder, root / name
    return kept if folders else paths


def with_numbered_channels(paths: Paths, root: Path, settings: DataSettings, parts: Parts) -> Paths:
    """nnU-Net's a_0000 and a_0001 go by `a`.

    Cases and frames are numbered so too. But channels have no masks of their own, and lie in
    nnU-Net's folders, or are volumes whose mask is called `a`.
    """
    if re.search(r"_\d{4}|\{channel\}", settings.images):
        return paths
    uses = collections.Counter(plain(mask_stem(relative)) for relative in paths)
    cases = collections.defaultdict(list)
    for relative in sorted(paths):
        if found := _NUMBERED.fullmatch(stem(relative)):
            cases[relative.with_name(found[1] + relative.name[len(found[0]) :])].append(relative)
    kept = dict(paths)
    for case, own in cases.items():
        is_nnunet = len(own) > 1 and case.parent.name.lower() in NNUNET_FOLDERS
        if uses[plain(stem(case))]:
            are_channels = is_nnunet or has_volume_suffix(case)
        else:
            first_uses, *other_uses = (uses[plain(stem(each))] for each in own)
            are_channels = is_nnunet and first_uses > 1 and set(other_uses) == {1}
        if are_channels and case not in paths and stem(own[0]).endswith("_0000"):
            if not stem(own[-1]).endswith(f"_{len(own) - 1:04}"):
                raise UserError(f"{root / case} lacks a channel among {some(own)}. Add its file.")
            first, *others = (kept.pop(relative) for relative in own)
            kept[case], parts.further[first], parts.aliases[first] = first, (*others,), root / case
    return kept


def further_channels(image: Path, mask: Path) -> tuple[Path, ...]:
    """For a volume that a manifest lists as a_0000, with the mask of `a`."""
    case = stem(image).removesuffix("_0000")
    if not has_volume_suffix(image) or case == stem(image) or stem(image) in mask.name:
        return ()
    suffix = image.name.removeprefix(stem(image))
    following = (image.with_name(f"{case}_{number:04}{suffix}") for number in itertools.count(1))
    is_its_mask = plain(mask_stem(mask)) == plain(case)
    return tuple(itertools.takewhile(Path.is_file, following)) if is_its_mask else ()


def with_named_channels(
    paths: Paths, root: Path, settings: DataSettings, parts: Parts, listing: Listing
) -> DataSettings:
    """The settings with `{channel}` spelt out as the first. Channels follow the alphabet."""
    if "{channel}" not in settings.images:
        return settings
    images, masks = Pattern(settings.images), Pattern(settings.masks)
    cases: dict[Path, dict[str, Path]] = collections.defaultdict(dict)
    for relative, path in paths.items():
        found = images.channel(relative)
        if found and not re.fullmatch(MASK_WORD, found[1]) and not masks.read(relative):
            cases[found[0]][found[1]] = path
    names = sorted({name for own in cases.values() for name in own})
    if lacking := [case for case, own in cases.items() if len(own) < len(names)]:
        raise UserError(
            f"{len(lacking)} cases lack one of the channels {some(names)}: {root / lacking[0]} has "
            f"only {some(sorted(cases[lacking[0]]))}. Add the missing files, or move away those "
            "that are no channel."
        )
    for case, own in cases.items():
        first, *others = (own[name] for name in names)
        parts.further[first], parts.aliases[first] = tuple(others), root / case
    if not names:
        return settings
    listing.remarks.append(f"Each case has the channels {', '.join(names)}, in this order.")
    return dataclasses.replace(settings, images=settings.images.replace("{channel}", names[0]))
