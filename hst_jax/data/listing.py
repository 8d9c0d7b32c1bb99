"""What a layout yields: pairs of files, and whatever it knows about them."""

import dataclasses
from pathlib import Path

SPLITS = ("train", "validation", "test")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "tr"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "ts", "holdout"), "test"),
}


@dataclasses.dataclass
class Entry:
    image: Path
    mask: Path
    id: str = ""
    split: str = ""  # empty where the data does not say
    group: str | None = None
    subset: str = ""
    folders: tuple[str, ...] = ()  # those above the image that name no role and no split
    further: tuple[Path, ...] = ()  # the files of the channels after `image`'s
    alias: Path | None = None  # the path that gives its id, if that is not `image`


@dataclasses.dataclass
class Listing:
    entries: list[Entry] = dataclasses.field(default_factory=list)
    unpaired: list[str] = dataclasses.field(default_factory=list)  # images without a mask
    problems: list[str] = dataclasses.field(default_factory=list)  # these stop training
    remarks: list[str] = dataclasses.field(default_factory=list)  # for the log
    notes: list[str] = dataclasses.field(default_factory=list)  # also stand beside the score
    split_origin: str = ""  # such as "its folders"
    group_kind: str = ""  # such as "video"
    is_binary: bool = False  # known, even where the masks at hand are too few to tell
    labels: dict[str, int] = dataclasses.field(default_factory=dict)  # nnU-Net's class names
    modalities: tuple[str, ...] = ()  # the channels' names, where the layout tells them
    noun: str = "image"  # or "volume", for messages
    lists: list[Path] = dataclasses.field(default_factory=list)  # files that may be split lists
