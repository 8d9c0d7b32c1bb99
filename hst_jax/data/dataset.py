"""A checked and split data set, whose files are read when they are asked for."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from hst_jax.config.data import DataSettings
from hst_jax.console import say
from hst_jax.data.audit import duplicates, findings
from hst_jax.data.audit.checks import Audit, audit
from hst_jax.data.audit.class_inference import choose_classes
from hst_jax.data.class_map import ClassMap, Labels
from hst_jax.data.listing import SPLITS
from hst_jax.data.masks import read_mask
from hst_jax.data.sources.pairs import list_pairs
from hst_jax.data.splits import Splits, make_splits
from hst_jax.data.store import digest_of
from hst_jax.errors import UserError
from hst_jax.io.images import Picture, as_picture
from hst_jax.io.names import some
from hst_jax.io.raster import upright
from hst_jax.io.scans import Scan, read_scan

_MAX_PROBLEMS_SHOWN = 100
_FINGERPRINT_VERSION = 1  # Runs store fingerprints, so a change needs a migration.


@dataclasses.dataclass(frozen=True)
class Sample:
    id: str
    group: str | None
    subset: str  # empty, or the name of one of several test sets
    image_path: Path
    mask_path: Path
    shape: tuple[int, ...]  # the mask's: (height, width), or a volume's (slices, height, width)
    classes: ClassMap
    window: tuple[float, ...]
    mask_turn: int  # the image's EXIF orientation, if the mask was drawn on its stored pixels
    signature: str = dataclasses.field(repr=False)
    patient: str | None = dataclasses.field(default=None, repr=False)  # PatientID's hash
    class_pixels: tuple[int, ...] = ()  # how many each class has
    channels: int = 3  # of its scan
    further_paths: tuple[Path, ...] = ()  # the files of the channels after `image_path`'s
    modalities: tuple[str, ...] = ()  # the channels' names, where the layout tells them
    millimetres: tuple[float, ...] | None = None

    @property
    def source(self) -> tuple[Path, ...]:
        return (self.image_path, *self.further_paths)

    def scan(self) -> Scan:
        scan = read_scan(self.source, self.window, self.channels * (len(self.shape) == 2))
        is_named = len(self.modalities) == self.channels
        return dataclasses.replace(scan, modalities=self.modalities) if is_named else scan

    def image(self) -> Picture:
        """A picture as a viewer shows it. A volume has only `scan`."""
        if len(self.shape) == 3:
            raise UserError(f"{self.image_path} is a volume. Read it with scan(), not image().")
        return as_picture(self.scan().shown())

    def mask(self) -> Labels:
        labels = read_mask(self.mask_path, self.classes)
        return np.ascontiguousarray(upright(labels, self.mask_turn))

    def spacing(self) -> tuple[float, ...] | None:
        """In mm, for each axis of `shape`."""
        return self.millimetres


@dataclasses.dataclass(frozen=True)
class Dataset:
    splits: dict[str, list[Sample]]
    classes: ClassMap
    fingerprint: str  # of the content, its decoding and the split; not of where the files lie
    notes: list[str]  # for the log, and beside the score
    group_kind: str = ""  # such as "video"

    def signatures(self, split: str) -> dict[str, str]:
        """What `seen_before` needs to know these images again."""
        return {sample.id: sample.signature for sample in self.splits[split]}


def load_data(config: ConfigDict) -> Dataset:
    """A config's data, as training will see it."""
    return load_dataset(DataSettings(**config.data.to_dict()))


def load_dataset(settings: DataSettings) -> Dataset:
    """Find, check and split the data. One UserError names everything that is wrong with it."""
    found = audit(list_pairs(settings), settings)
    _tell(found)
    splits = split_audited(found, settings)
    say(findings.split_sizes(splits, found.listing.noun))
    for note in found.listing.notes:
        say(note)
    return assemble(found, splits, settings)


def load_labelled(settings: DataSettings, classes: ClassMap) -> Dataset:
    """Take a folder as a test set, read by the class mapping of a trained model."""
    # Annotations name their classes, which must get the model's numbers.
    names = classes.names if classes.count > 2 else ()
    listing = list_pairs(dataclasses.replace(settings, class_names=names))
    held_out = [entry for entry in listing.entries if entry.split == "test"]
    if not held_out and any(entry.split == "train" for entry in listing.entries):
        held_out = [entry for entry in listing.entries if entry.split == "validation"]
    if 0 < len(held_out) < len(listing.entries):
        listing.notes.append(
            f"Only the {len(held_out)} of {len(listing.entries)} {listing.noun}s that are held out "
            f"by {listing.split_origin} are scored."
        )
        listing.entries = held_out
    found = audit(listing, settings, classes)
    _tell(found)
    return assemble(found, {"test": [entry.id for entry in listing.entries]}, settings)


def load_stored(
    settings: DataSettings, classes: ClassMap | None, splits: Splits, fingerprint: str
) -> Dataset:
    """A run's own data in the split that it stored, refused if it is no longer the same.

    No split is drawn and no copy is looked for: another release may find others.
    Without `classes`, they are those that give the fingerprint. The notes are only those on groups
    that cross the split, which the run may not have known of.
    """

    def audited(classes: ClassMap | None) -> Audit:
        exact_only = dataclasses.replace(settings, duplicate_threshold=1)
        return audit(list_pairs(settings, again=True), exact_only, classes, ask=False)

    found = audited(classes)
    if not classes and (former := _former_classes(found, splits, settings, fingerprint)):
        found = audited(former)
    _tell(found)
    before = {name for names in splits.values() for name in names}
    if gone := before - found.facts.keys():
        change = f"these images are gone: {some(sorted(gone))}"
    elif new := found.facts.keys() - before:
        change = f"these images are new: {some(sorted(new))}"
    elif (dataset := assemble(found, splits, settings)).fingerprint != fingerprint:
        change = "the names are the same, but an image or a mask is not"
    else:
        leaks = findings.leaks_of("groups", found, splits)
        return dataclasses.replace(dataset, notes=leaks)
    raise UserError(f"The data has changed since the run began: {change}.")


def _former_classes(
    found: Audit, splits: Splits, settings: DataSettings, fingerprint: str
) -> ClassMap | None:
    """The run's mapping, if the pixels now suggest another: version 0.1.0 went by values alone."""
    if found.facts.keys() != {name for names in splits.values() for name in names}:
        return None
    masks = {name: fact.mask for name, fact in found.facts.items()}
    for rule in (settings.classes, ("binary",)):
        with contextlib.suppress(UserError):
            classes = choose_classes(masks, dataclasses.replace(settings, classes=rule))
            dataset = assemble(dataclasses.replace(found, classes=classes), splits, settings)
            if classes != found.classes and dataset.fingerprint == fingerprint:
                return classes
    return None


def seen_before(dataset: Dataset, stored_signatures: Mapping[str, str]) -> list[str]:
    """The test ids that duplicate or nearly duplicate an image of `Dataset.signatures`."""
    stored = [duplicates.Signature.from_text(text) for text in stored_signatures.values()]
    samples = dataset.splits["test"]
    tested = [duplicates.Signature.from_text(sample.signature) for sample in samples]
    digests = {signature.digest for signature in stored}
    seen = {
        place
        for place, signature in enumerate(tested)
        if signature.digest in digests
        and (not signature.is_featureless or samples[place].mask().any())
    }
    threshold = duplicates.threshold_for(len(stored), any(len(s.shape) == 3 for s in samples))
    seen |= {place for place, _ in duplicates.matches(tested, stored, threshold)}
    return [samples[place].id for place in sorted(seen)]


def split_audited(found: Audit, settings: DataSettings) -> Splits:
    """Split the pairs, and add to the notes how that was done and what leaks."""
    splits, notes = make_splits(found.listing, found.copies, settings)
    found.listing.notes += notes + findings.leak_notes(found, splits)
    return splits


def assemble(found: Audit, splits: Splits, settings: DataSettings) -> Dataset:
    classes = found.classes
    assert classes is not None, "an audit without problems has a class mapping"
    samples = {
        entry.id: Sample(
            id=entry.id,
            group=entry.group,
            subset=entry.subset,
            image_path=entry.image,
            mask_path=entry.mask,
            shape=tuple(found.facts[entry.id].shape),
            classes=classes,
            window=settings.window,
            mask_turn=found.mask_turns.get(entry.id, 1),
            signature=found.facts[entry.id].signature,
            patient=found.facts[entry.id].patient,
            class_pixels=tuple(found.pixels.get(entry.id, ())),
            channels=found.facts[entry.id].channels,
            further_paths=entry.further,
            modalities=found.listing.modalities,
            millimetres=tuple(found.facts[entry.id].spacing or ()) or None,
        )
        for entry in found.listing.entries
    }
    content = {
        split: [(name, found.facts[name].content, samples[name].mask_turn) for name in names]
        for split, names in splits.items()
    }
    window = [float(end) for end in settings.window]
    return Dataset(
        splits={split: [samples[name] for name in splits.get(split, [])] for split in SPLITS},
        classes=classes,
        fingerprint=digest_of(_FINGERPRINT_VERSION, content, classes.to_json(), window),
        notes=found.listing.notes,
        group_kind=found.listing.group_kind,
    )


def problems_error(problems: list[str]) -> UserError:
    if len(problems) == 1:
        return UserError(problems[0])
    lines = [f"The data has {len(problems)} problems:"]
    lines += [f"- {problem}" for problem in problems[:_MAX_PROBLEMS_SHOWN]]
    if len(problems) > _MAX_PROBLEMS_SHOWN:
        lines.append("`hst-jax check` writes them all to check.json.")
    return UserError("\n".join(lines))


def _tell(found: Audit) -> None:
    for line in findings.summary(found):
        say(line)
    if found.listing.problems:
        raise problems_error(found.listing.problems)
