"""Which files of a folder are images, which are masks, and which belong together."""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hst_jax.config.data import DataSettings
from hst_jax.data.sources.choices import Claims, candidates, lines_for, question, settle_masks
from hst_jax.data.sources.families import File, roles_by_pixels
from hst_jax.data.sources.matching import Match, Name, match
from hst_jax.data.sources.patterns import Pattern, pattern_for
from hst_jax.errors import UserError
from hst_jax.io.names import has_volume_suffix, plain, some

Names = dict[File, Name]


class Pairing(NamedTuple):
    claims: Claims
    images: list[File]  # without a mask
    masks: list[File]  # without an image
    questions: list[str]
    ids: dict[File, str]  # what each paired mask's name shares with its image's


def discover(files: Sequence[File], settings: DataSettings, again: bool) -> Pairing:
    images, masks = _sides(files, settings)
    matches = _matches(images, masks, settings)
    if not settings.images:
        matches = _without_echoes(matches, images, masks)
    if not settings.masks:
        matches |= _far_rivals(matches, masks)
    matches |= _by_case_folder(matches, images, masks)
    claims: Claims = collections.defaultdict(list)
    for mask, found in matches.items():
        if again and (near := [i for i in found.targets if i.place.folders == mask.place.folders]):
            found.targets = near
        if len(found.targets) == 1:
            claims[found.targets[0]].append(mask)
    questions = []
    if unclear := [mask for mask, found in matches.items() if len(found.targets) > 1]:
        links = [(m.relative, i.relative, f.id) for m, f in matches.items() for i in f.targets]
        rivals = some([image.relative for image in matches[unclear[0]].targets], 4)
        cause = f"{len(unclear)} masks fit several images: {unclear[0].relative} fits {rivals}"
        families = candidates(list(dict.fromkeys(links)))
        lines = lines_for(families)
        every = pattern_for([file for family in families for file in family], "{channel}")
        if every.count("{channel}") == 1 and "{id}" in every:
            lines[every] = "all, each as a channel"
        questions.append(question(cause, "images", lines))
    try:
        if not Pattern(settings.masks).joins:
            if settings.masks:
                claims = {image: _closest(found, masks, matches) for image, found in claims.items()}
            claims = settle_masks(claims, matches, again, is_chosen=bool(settings.masks))
    except UserError as error:
        questions.append(str(error))
        claims = {image: found for image, found in claims.items() if len(found) == 1}
    taken = {image for found in matches.values() for image in found.targets}
    return Pairing(
        claims,
        [image for image in images if image not in taken],
        [mask for mask in masks if mask not in matches],
        questions,
        {mask: found.id for mask, found in matches.items()},
    )


def _sides(files: Sequence[File], settings: DataSettings) -> tuple[Names, Names]:
    """The images and the masks, each with the name that it goes by."""
    patterns = {"image": Pattern(settings.images), "mask": Pattern(settings.masks)}
    given = sorted(
        (role for role in patterns if patterns[role].text), key=lambda r: -patterns[r].length
    )
    sides: dict[str, Names] = {"image": {}, "mask": {}}
    rest = []
    for file in files:
        for role in given:
            if found := patterns[role].read(file.relative, alone=len(given) == 1):
                sides[role][file.labelled(found[1])] = found[0]
                break
        else:
            rest.append(file)
    if len(given) < 2:
        chosen = [*sides["image"], *sides["mask"]]
        for file, role in _roles(rest, settings, chosen, given).items():
            if role not in given:
                sides[role][file] = file.name
    if given == ["mask"] and not sides["image"]:  # {id}.png also takes in a_ct.png.
        for file, role in roles_by_pixels(list(sides["mask"])).items():
            if role == "image":
                sides["image"][file] = file.name
                del sides["mask"][file]
    return sides["image"], sides["mask"]


def _roles(
    files: Sequence[File], settings: DataSettings, chosen: Sequence[File], given: Sequence[str]
) -> dict[File, str]:
    """By the folders that the user named, else by the pixels, else by the usual names."""
    folders = {"image": settings.image_folder, "mask": settings.mask_folder}
    files = [file for file in files if file.place.role != "other"]
    named = {file: file.place.role for file in files if folders.get(file.place.role)}
    seen = roles_by_pixels([file for file in files if file not in named])
    roles = {file: named.get(file) or seen[file] or file.named_role or "image" for file in files}
    roles |= dict.fromkeys(chosen, "".join(given))
    _trust_names(roles, {file: roles[file] for file in (*named, *chosen)})
    taken = set(named.values())
    return {file: roles[file] for file in files if file in named or roles[file] not in taken}


def _trust_names(roles: dict[File, str], fixed: dict[File, str]) -> None:
    """A blurred mask may look like an image, and a plain image like a mask. Two names that say
    image and mask outweigh that, unless the pixels of both say the opposite."""
    said = {file: fixed.get(file) or file.named_role or "image" for file in roles}
    if said == roles:
        return
    masks, images = ({f: f.name for f in said if said[f] == role} for role in ("mask", "image"))
    with_images = {file.path.parent for file, role in roles.items() if role == "image"}
    for mask, found in match(masks, images, learn=False).items():
        has_image = any(roles[image] == "image" for image in found.targets)
        is_told_apart = mask.place.role or found.id != mask.name.stem
        if has_image and is_told_apart:
            roles[mask] = "mask"
        for image in found.targets if roles[mask] == "mask" else ():
            folder = image.path.parent
            is_likely = not with_images or folder in with_images or folder in mask.path.parents
            if image.named_role or (is_likely and not has_image):
                roles[image] = "image"


def _matches(images: Names, masks: Names, settings: DataSettings) -> dict[File, Match[File]]:
    if settings.images and settings.masks:
        return match(masks, images, learn=False)
    matches = match(masks, images)
    if (settings.images or settings.masks) and len(matches) < len(masks):
        # One pattern's id may be a folder, which the other side's names know nothing of.
        matches = match({m: m.name for m in masks}, {i: i.name for i in images}) | matches
    # Overlays and thumbnails are pictures too. A folder that is called images outranks them.
    usual = {image: name for image, name in images.items() if image.place.role == "image"}
    if len(usual) in (0, len(images)):
        return matches
    preferred = match(masks, usual)
    claimed = {found.targets[0] for found in matches.values() if len(found.targets) == 1}

    def stands(mask: File, found: Match[File]) -> bool:
        """Whether a pair outside those folders is a pair of its own."""
        is_beside = all(image.path.parent in mask.path.parents for image in found.targets)
        is_free = mask not in preferred or not claimed.isdisjoint(preferred[mask].targets)
        return is_free and (is_beside or mask.place.role != "mask" or not preferred)

    return preferred | {mask: found for mask, found in matches.items() if stands(mask, found)}


def _by_case_folder(
    matches: dict[File, Match[File]], images: Names, masks: Names
) -> dict[File, Match[File]]:
    """A case's folder pairs its label volumes with its scans, whatever those are called."""
    named = {mask for mask, found in matches.items() if found.id or found.is_usual}
    homes = {
        mask: (mask.place.split, *mask.place.folders)
        for mask in masks
        if mask not in named and has_volume_suffix(mask.path)
    }
    if len(homes) == len(masks) == len(images) == 1:
        return {mask: Match(list(images), "", is_usual=False) for mask in homes}
    taken = {image for mask in matches.keys() - homes for image in matches[mask].targets}
    below = collections.defaultdict(list)
    for image in images if homes else ():
        if image.path.suffix.lower() in (".png", ".jpg", ".jpeg"):  # a screenshot
            continue
        # A series is its own folder, in which its mask may lie.
        own = (*image.place.folders, *[image.relative.name] * image.path.is_dir())
        for depth in range(len(own)):
            below[image.place.split, *own[: depth + 1]].append(image)
    # A folder that holds most of the masks is the data set's, not a case's.
    sizes = collections.Counter((mask.place.split, *mask.place.folders) for mask in masks)
    return {
        mask: Match(below[home], _shared_id(mask, below[home]), is_usual=False)
        for mask, home in homes.items()
        if below[home] and taken.isdisjoint(below[home]) and 2 * sizes[home] <= len(masks)
    }


def _shared_id(mask: File, images: list[File]) -> str:
    """The folder's name if the files repeat it; else empty, by which it stands for itself."""
    name = plain(mask.place.folders[-1])
    return name if all(name in file.name.stem for file in (mask, *images)) else ""


def _closest(found: list[File], masks: Names, matches: dict[File, Match[File]]) -> list[File]:
    """masks/{id}.png fits masks/a_old.png and masks/old/a.png too, but means masks/a.png."""
    exact = [mask for mask in found if masks[mask].stem == matches[mask].id]
    depth = min((len(mask.relative.parts) for mask in exact), default=0)
    return [mask for mask in exact if len(mask.relative.parts) == depth] or found


def _far_rivals(matches: dict[File, Match[File]], masks: Names) -> dict[File, Match[File]]:
    """Further masks for most of the paired images count as rivals, wherever they lie."""
    left = {mask: Name((), name.stem) for mask, name in masks.items() if mask not in matches}
    paired = {i: Name((), i.name.stem) for found in matches.values() for i in found.targets if left}
    rivals = {mask: found for mask, found in match(left, paired).items() if len(found.targets) == 1}
    return rivals if 2 * len({found.targets[0] for found in rivals.values()}) > len(paired) else {}


def _without_echoes(
    matches: dict[File, Match[File]], images: Names, masks: Names
) -> dict[File, Match[File]]:
    """A folder that mostly repeats the paired images holds overlays, even of a lost image."""
    paired = {image for found in matches.values() for image in found.targets}
    stems = {image.name.stem for image in paired}
    of_masks = {folder for mask in masks for folder in mask.place.folders}

    def count(files: Iterable[File]) -> collections.Counter[str]:
        folders = (f for file in files if not file.place.role for f in file.place.folders)
        return collections.Counter(folder for folder in folders if folder not in of_masks)

    used, spare = (
        count(paired),
        count(i for i in images if i not in paired and i.name.stem in stems),
    )
    echoes = {folder for folder, n in used.items() if n < min(spare[folder], len(paired) / 2)}
    return {m: f for m, f in matches.items() if echoes.isdisjoint(f.targets[0].place.folders)}
