"""The one place that decides whether two names stand for the same image.

It serves images and masks, split lists, annotations, predictions and the rows of two evaluations.
"""

import collections
import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from hst_jax.data.sources.folder_names import Place, place_of
from hst_jax.io.names import MASK_WORD, plain, stem
from hst_jax.io.text_tables import as_number

Seeker = TypeVar("Seeker", bound=Hashable)
Target = TypeVar("Target", bound=Hashable)
Folders = tuple[str, ...]
Affixes = tuple[str, str]  # what stands before and after an id

_USUAL_WORD = rf"(?:{MASK_WORD}|image|img|pred(?:ict(?:ed|ions?)?)?|prob|output)"
_USUAL_MARK = re.compile(rf"(?:^|[ ._-]+|(?<=\d)){_USUAL_WORD}(?![^\W\d_])")
_TOKEN = re.compile(r"\d+|[^\W\d_]+")
_FOLDER_WORD = re.compile(r"[^\W_]+(?:[ ._-]\d+(?![^\W_]))*")
_AFFIX_TOKENS = 4
_MAX_NAMESAKES = 8  # More files than these share a slice's number, not an id.


class Name(NamedTuple):
    folders: Folders
    stem: str

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> "Name":
        """A path as it is on disk, or as someone wrote it on any system."""
        *folders, last = plain(os.fspath(path)).replace("\\", "/").split("/")
        return cls(tuple(filter(None, folders)), plain(stem(stem(last))))


@dataclasses.dataclass
class Match(Generic[Target]):
    targets: list[Target]  # several, where the names leave it open
    id: str  # what the names share
    is_usual: bool  # False: it rests on affixes that were learnt from the set


def bare(name: str) -> str:
    """A plain stem without `_mask`, `img_`, `_pred` and the like, or nnU-Net's channel."""
    return stem(_USUAL_MARK.sub("", name).lstrip(" ._-")).removesuffix("_0000")


_SPELLINGS: tuple[Callable[[str], str], ...] = (str, bare, lambda name: as_number(bare(name)))


class Index(Generic[Target]):
    """Items by name: as written, else without the usual marks, else as a number."""

    def __init__(self, named: Iterable[tuple[Target, Name]]) -> None:
        self._named = list(named)
        self._depth = max((len(name.folders) for _, name in self._named), default=0)
        self._tables: dict[tuple[int, int | None], dict[Name, list[Target]]] = {}

    def find(self, name: Name) -> list[Target]:
        """The items that share the name and the most of its last folders."""
        depths = range(min(len(name.folders), self._depth), -1, -1)
        return next(filter(None, (self.at(name, depth) for depth in depths)), [])

    def at(self, name: Name, depth: int | None = None) -> list[Target]:
        """The items that share the name and its last `depth` folders, or else all of them."""

        def key(of: Name, level: int) -> Name:
            folders = of.folders if depth is None else of.folders[::-1][:depth]
            return Name(folders, _SPELLINGS[level](of.stem))

        for level in range(len(_SPELLINGS)):
            if (level, depth) not in self._tables:
                table = self._tables[level, depth] = {}
                for item, its_key in dict.fromkeys((i, key(n, level)) for i, n in self._named):
                    table.setdefault(its_key, []).append(item)
            if found := self._tables[level, depth].get(key(name, level)):
                return found
        return []


def match(
    seekers: Mapping[Seeker, Name], targets: Mapping[Target, Name], learn: bool = True
) -> dict[Seeker, Match[Target]]:
    """Each seeker's namesakes: in its own place, or above or below it if there is only one.

    With `learn`, names may also differ by affixes that a whole family of files shares.
    """
    ours, theirs = _placed(seekers, targets), _placed(targets, seekers)

    def may_pair(seeker: Seeker, found: list[Target]) -> bool:
        """Never across two patients' folders, or two splits."""
        if len(found) != 1:
            return False
        one, other = set(ours[seeker].folders), set(theirs[found[0]].folders)
        return one <= other or other <= one

    as_given, index, matches = Index(targets.items()), Index(theirs.items()), {}
    for seeker, name in ours.items():
        found = as_given.at(seekers[seeker]) or index.at(name)
        if found or may_pair(seeker, found := index.find(name)):
            is_same = name.stem == theirs[found[0]].stem
            matches[seeker] = Match(found, name.stem if is_same else bare(name.stem), True)
    # A name of the same form as those that matched only lacks its partner.
    forms = {form_of(ours[seeker].stem) for seeker in matches}
    for is_placed in (True, False) if learn else ():
        left = {s: n for s, n in ours.items() if s not in matches and form_of(n.stem) not in forms}
        for seeker, learnt in _by_affixes(left, theirs, is_placed).items():
            if is_placed or may_pair(seeker, learnt.targets):
                matches[seeker] = learnt
    # a_mask_1 is a further file of whatever a_mask belongs to.
    marked = {seekers[s]: found for s, found in matches.items() if found.id != seekers[s].stem}
    for seeker in [seeker for seeker in seekers if seeker not in matches]:
        first = without_count(seekers[seeker].stem)
        if sibling := marked.get(Name(seekers[seeker].folders, first)):
            matches[seeker] = sibling
        elif bare(first) != first and (found := index.at(Name(ours[seeker].folders, first))):
            matches[seeker] = Match(found, bare(first), True)
    return matches


def without_count(name: str) -> str:
    return re.sub(r"[ ._-]\d{1,3}$", "", name)


def folder_words(folders: Sequence[str]) -> list[str]:
    return [word for folder in folders for word in _FOLDER_WORD.findall(folder)]


def form_of(name: str) -> str:
    """What patient7 and patient12 have in common."""
    return re.sub(r"\d+", "0", name)


def _placed(names: Mapping[Seeker, Name], others: Mapping[Target, Name]) -> dict[Seeker, Name]:
    """The names under the split and the folders that tell images apart, not kinds of files.

    A word that only one side's folders have, such as `vessels`, tells the kind.
    """

    def places_of(side: Iterable[Name]) -> dict[Folders, Place]:
        # As if in a folder of images, where p01_scan can only be a patient's.
        return {path: place_of(("images", *path)) for path in {name.folders for name in side}}

    places, theirs = places_of(names.values()), places_of(others.values()).values()
    one, other = (
        {w for p in side for w in folder_words(p.folders)} for side in (places.values(), theirs)
    )
    forms = [collections.Counter(map(form_of, side)) for side in (one, other)]
    # p1 and p2 against p3 are patients. A lone set1 against a lone set2 are kinds.
    shared = {form for form in forms[0] & forms[1] if forms[0][form] + forms[1][form] > 2}
    shared |= set(map(form_of, one & other))

    def kept(folder: str) -> str:
        return " ".join(word for word in folder_words([folder]) if form_of(word) in shared)

    # Beside a patient's folder stand patients' folders, also those that the other side lacks.
    of_patients = {
        place.folders[:depth]
        for place in places.values()
        for depth, folder in enumerate(place.folders)
        if kept(folder) == " ".join(folder_words([folder]))
    }

    def telling(split: str, own: Folders) -> Folders:
        found = (kept(f) or f * (own[:depth] in of_patients) for depth, f in enumerate(own))
        return tuple(filter(None, dict.fromkeys((split, *found))))

    folders = {path: telling(place.split, place.folders) for path, place in places.items()}
    return {key: Name(folders[name.folders], name.stem) for key, name in names.items()}


def _cuts(name: str) -> Iterator[tuple[Affixes, str]]:
    """Each way to see a name as an id between affixes. Without digits, the id may be its folder."""
    tokens = list(_TOKEN.finditer(name))
    starts = {0, *(token.start() for token in tokens[: _AFFIX_TOKENS + 1])}
    ends = {len(name), *(token.end() for token in tokens[-_AFFIX_TOKENS - 1 :])}
    for start, end in itertools.product(sorted(starts), sorted(ends)):
        if start < end:
            yield (name[:start], name[end:]), name[start:end]
    if form_of(name) == name:
        yield ("", name), ""


def _by_affixes(
    seekers: Mapping[Seeker, Name], targets: Mapping[Target, Name], is_placed: bool
) -> dict[Seeker, Match[Target]]:
    """Match two families of names, such as 01_test and 01_manual1, that have the same ids."""

    def cut(name: Name) -> Iterator[tuple[Folders, Affixes, str]]:
        place = name.folders if is_placed else ()
        return ((place, affixes, id_) for affixes, id_ in _cuts(name.stem) if id_ or place)

    ours = [(seeker, *each) for seeker, name in seekers.items() for each in cut(name)]
    our_sizes = collections.Counter((place, affixes) for _, place, affixes, _ in ours)
    their_sizes: collections.Counter[tuple[Folders, Affixes]] = collections.Counter()
    holders = collections.defaultdict(list)
    wanted = {(place, id_) for _, place, _, id_ in ours}
    for target, name in targets.items() if seekers else ():
        for place, affixes, id_ in cut(name):
            their_sizes[place, affixes] += 1
            if (place, id_) in wanted:
                holders[place, id_].append((target, affixes))

    links = collections.defaultdict(list)
    for seeker, place, affixes, id_ in ours:
        # An affix that both sides use, such as benign_, is part of the id.
        is_mark = not any(affixes) or not their_sizes[place, affixes]
        if is_mark and len(holders[place, id_]) <= (_MAX_NAMESAKES if id_ else 1):
            for target, theirs in holders[place, id_]:
                if form_of("/".join(affixes)) != form_of("/".join(theirs)):
                    links[affixes, theirs].append((seeker, target, place, id_))

    matches: dict[Seeker, Match[Target]] = {}
    for (affixes, theirs), linked in links.items():
        places = {place for _, _, place, _ in linked}
        sizes = (
            sum(our_sizes[p, affixes] for p in places),
            sum(their_sizes[p, theirs] for p in places),
        )
        # Where one name holds the other whole, chance is unlikely, and a part of the set will do.
        is_whole = not all(bare("".join(each)) for each in (affixes, theirs))
        needed = min(sizes) / 2 if is_whole else 0.9 * max(sizes)
        evidence = {id_ if id_ and not is_whole else (place, id_) for _, _, place, id_ in linked}
        if len(linked) < needed or len(evidence) < min(2, len(targets)):
            continue
        for seeker, target, _, id_ in linked:
            best = matches.get(seeker)
            if best is None or len(id_) > len(best.id):
                matches[seeker] = Match([target], id_, False)
            elif len(id_) == len(best.id) and target not in best.targets:
                best.targets.append(target)
    return matches
