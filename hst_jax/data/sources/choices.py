"""Where several families of files could be the labels: what is plain, and what must be asked."""

import collections
import shlex
from collections.abc import Hashable, Mapping, Sequence
from pathlib import PurePath

from hst_jax.data.listing import SPLIT_WORDS
from hst_jax.data.sources.families import File, sample
from hst_jax.data.sources.matching import Match, folder_words, without_count
from hst_jax.data.sources.merging import overlap
from hst_jax.data.sources.patterns import Pattern, pattern_for
from hst_jax.errors import UserError
from hst_jax.io.names import some

Claims = dict[File, list[File]]  # each image's masks
_MAX_LINES, _SAMPLES = 8, 20


def question(cause: str, key: str, patterns: Mapping[str, str], flag: str = "") -> str:
    """A message with a line to paste for each pattern, and what it takes as a shell's comment."""
    flag = flag or f"--config.data.{key}"
    lines = [f"  {flag}={shlex.quote(text)}  # {what}" for text, what in patterns.items()]
    return "\n".join([f"{cause}. Say which are the {key}, with one of:", *lines])


def candidates(
    links: Sequence[tuple[PurePath, PurePath, str]],
) -> list[list[tuple[PurePath, str]]]:
    """Sort files into families in which none is another's rival, the largest first.

    A link is a partner, a file that claims it, and the id that their names share.
    """
    by_folder = collections.defaultdict(list)
    for partner, path, id_ in links:
        own = {*folder_words([part.casefold() for part in partner.parts[:-1]]), *SPLIT_WORDS, id_}
        found = folder_words([part.casefold() for part in path.parts[:-1]])
        by_folder[*(word for word in found if word not in own),].append((partner, path, id_))
    families: dict[Hashable, list[tuple[PurePath, str]]] = collections.defaultdict(list)
    for folder, members in by_folder.items():
        has_rivals = len({partner for partner, _, _ in members}) < len(members)
        for _, path, id_ in members:
            name = pattern_for([(PurePath(path.name), id_)]).casefold() if has_rivals else ""
            families[folder, name].append((path, id_))
    return sorted(families.values(), key=len, reverse=True)


def lines_for(families: Sequence[Sequence[tuple[PurePath, str]]]) -> dict[str, str]:
    return {pattern_for(family): f"{len(family)} files" for family in families[:_MAX_LINES]}


def settle_masks(
    claims: Claims, matches: Mapping[File, Match[File]], again: bool, is_chosen: bool
) -> Claims:
    """The masks that count, with labels if they are classes. Raises the question otherwise.

    With `again`, the usual names settle it: the fingerprint that a run stored checks the choice.
    `is_chosen` says that the user's pattern took these files.
    """
    if again and not is_chosen:
        usual = {image: _usual_with_further(masks) for image, masks in claims.items()}
        claims = {i: _nearest(i, masks, matches) for i, masks in usual.items() if masks} or claims
    firsts = {image: _without_further(masks, matches) for image, masks in claims.items()}
    # A second lesion is the exception. A second file for every image may be a second observer's.
    if all(len(firsts[image]) < len(masks) for image, masks in claims.items()):
        firsts = claims
    contested = [image for image, masks in firsts.items() if len(masks) > 1]
    # Predictions for the unlabelled images must not pass for more of the labels.
    is_mixed = len({m.named_role == "mask" for masks in firsts.values() for m in masks}) > 1
    if not contested and (is_chosen or not is_mixed):
        return claims
    if contested and (classes := _as_classes(claims, contested)):
        return classes

    links = [(i.relative, m.relative, matches[m].id) for i, masks in firsts.items() for m in masks]
    families = candidates(links)
    if len(families) == 1 and not contested:
        return claims
    further: dict[tuple[PurePath, str], list[File]] = collections.defaultdict(list)
    for image, masks in claims.items():
        for mask in set(masks) - set(firsts[image]):
            further[mask.relative.parent, without_count(mask.name.stem)].append(mask)
    for family in families:
        for path, id_ in list(family):
            family += [(m.relative, id_) for m in further[path.parent, path.stem.casefold()]]
    lines = lines_for(families)
    every = [file for family in families for file in family]
    if (by_class := pattern_for(every, "{class}")).count("{class}") == 1 and contested:
        lines.setdefault(by_class, "all, each as a class of its own")
    if Pattern(united := pattern_for(every)).joins or not contested:
        lines.setdefault(united, "all, as one mask for each image")
    for text in list(lines)[min(len(families), _MAX_LINES) :]:
        if any(map(Pattern(text).read, (image.relative for image in claims))):
            del lines[text]
    if contested:
        rivals = some([mask.relative for mask in firsts[contested[0]]], 4)
        cause = f"{len(contested)} images have several masks: {contested[0].relative} has {rivals}"
    else:
        cause = f"{len(families)} families of files look like masks"
    raise UserError(question(cause, "masks", lines))


def _usual_with_further(masks: list[File]) -> list[File]:
    """Those under a usual name, and a_mask_1 for the sake of a_mask."""
    usual = {mask.name for mask in masks if mask.named_role == "mask"}
    return [
        mask
        for mask in masks
        if usual & {mask.name, mask.name._replace(stem=without_count(mask.name.stem))}
    ]


def _nearest(image: File, masks: list[File], matches: Mapping[File, Match[File]]) -> list[File]:
    """masks/a.png, and neither masks/a_old.png nor old/masks/a.png."""
    firsts = _without_further(masks, matches)
    plain = [mask for mask in masks if matches[mask].is_usual or mask not in firsts] or masks
    return [mask for mask in plain if mask.place.folders == image.place.folders] or plain


def _without_further(masks: list[File], matches: Mapping[File, Match[File]]) -> list[File]:
    """Leave out a_mask_1 beside a_mask."""
    marked = {mask.name for mask in masks if mask.name.stem != matches[mask].id}
    return [
        mask
        for mask in masks
        if (first := without_count(mask.name.stem)) == mask.name.stem
        or mask.name._replace(stem=first) not in marked
    ]


def _as_classes(claims: Claims, contested: list[File]) -> Claims | None:
    """Folders of masks that never overlap are classes. Observers and fields of view overlap."""
    classes: Claims = {}
    for image, masks in claims.items():
        for mask in masks:
            own = [folder for folder in mask.place.folders if folder not in image.place.folders]
            if mask.place.role != "mask" or len(own) != 1:
                return None
            classes.setdefault(image, []).append(mask.labelled(own[0]))
    overlaps = {overlap(claims[image]) for image in sample(contested, _SAMPLES)}
    return classes if overlaps - {None} == {False} else None
