"""The `data.*` keys of a config."""

import dataclasses
import re
from typing import Any

from hst_jax.errors import UserError, unknown_name

# Where the files lie may change when a run resumes: data is identified by its content.
LOCATION_KEYS = ("root", "cache_dir", "images", "masks")
SOURCES = (
    "folder",
    "synthetic",
    "kvasir",
    "clinicdb",
    "polyp_cross",
    "isic2018",
    "covid_ct",
    "chest_xray",
)
MASK_RULES = ("binary", "nonzero")


@dataclasses.dataclass(frozen=True)
class DataSettings:
    root: str = ""  # a folder or a CSV manifest; with `tfds_name`, TFDS's data folder
    source: str = "folder"  # or a data set whose structure is known, such as "kvasir"
    size: int = 352  # side of the square that images are resized to
    cache_dir: str = ""  # empty: the user's cache folder
    images: str = ""  # paths from the root, as "{id}.jpg" or "{id}_{channel}"; empty: discovered
    masks: str = ""  # such as "{id}_1stHO.png", "masks/{class}/{id}.png" or "coco.json"
    image_folder: str = ""  # the folders' names, at any depth, to choose among several
    mask_folder: str = ""
    tfds_name: str = ""  # a TFDS data set that is already prepared as ArrayRecord
    image_key: str = "image"
    mask_key: str = "mask"
    group_key: str = ""
    group_pattern: str = ""  # a regular expression; its first group names the patient or video
    use_groups: bool = True  # False: subfolders and PatientIDs do not name patients
    duplicate_threshold: float = 0.0  # similarity of near duplicates; 0: set from the data
    paper_split: bool = False
    split_seed: int = 0  # apart from `seed`, so that repeated runs share one test set
    validation_share: float = 0.1
    test_share: float = 0.1
    folds: int = 0
    fold: int = 0
    classes: tuple[Any, ...] = ()  # mask values or colours, background first; or a MASK_RULE
    class_names: tuple[str, ...] = ()
    ignore: tuple[Any, ...] = ()  # mask values or colours that count for nothing
    window: tuple[float, ...] = ()  # the intensities that become black and white
    synthetic_count: int = 240

    def __post_init__(self) -> None:
        self._normalise()
        if self.source not in SOURCES:
            raise unknown_name("data.source", self.source, SOURCES)
        self._require("size", self.size >= 8, "at least 8")
        self._require("validation_share", 0 < self.validation_share < 1, "between 0 and 1")
        room = 0 <= self.test_share < 1 - self.validation_share
        self._require("test_share", room, "a share, such as 0.1, that leaves images to train on")
        self._require("folds", self.folds == 0 or self.folds >= 2, "0 (no folds) or at least 2")
        last = max(self.folds - 1, 0)
        self._require("fold", 0 <= self.fold <= last, f"from 0 to {last}, as data.folds is set")
        self._require("synthetic_count", self.synthetic_count >= 6, "at least 6")
        self._require("duplicate_threshold", 0 <= self.duplicate_threshold <= 1, "from 0 to 1")
        numbers = all(isinstance(bound, int | float) for bound in self.window)
        ordered = numbers and len(self.window) == 2 and self.window[0] < self.window[1]
        self._require("window", ordered or not self.window, "LOW,HIGH, such as -1000,400")
        names = self.class_names
        self._require("class_names", len(set(names)) == len(names), "names that all differ")
        self._require("ignore", len(set(self.ignore)) == len(self.ignore), "free of repeats")
        if not self.mask_rule:
            listed = self.classes + self.ignore
            self._require("classes", len(self.classes) != 1, "two or more, background first")
            self._require("classes", len(self.classes) <= 255, "at most 255 values")
            distinct = len(set(listed)) == len(listed)
            self._require("classes", distinct, "free of repeats and of data.ignore's values")
        for key, fields in (("images", ["{id}", "{channel}"]), ("masks", ["{id}", "{class}"])):
            pattern = getattr(self, key)
            is_inside = not pattern.startswith(("/", "~", "../"))
            self._require(key, is_inside, "a path from data.root, such as masks/{id}.png")
            is_known = set(re.findall(r"\{.*?\}", pattern)) <= set(fields)
            self._require(key, is_known, f"a path with no other fields than {' and '.join(fields)}")
        try:
            re.compile(self.group_pattern)
        except re.error as error:
            self._require("group_pattern", False, f"a regular expression ({error})")

    @property
    def mask_rule(self) -> str:
        """The rule that `classes` names in place of a list of values, if any."""
        return self.classes[0] if len(self.classes) == 1 and self.classes[0] in MASK_RULES else ""

    def _normalise(self) -> None:
        def store(key: str, value: Any) -> None:
            object.__setattr__(self, key, value)

        for key in ("classes", "class_names", "ignore", "window"):
            value = getattr(self, key)
            store(key, tuple(value) if isinstance(value, list | tuple) else (value,))
        store("root", str(self.root))
        store("cache_dir", str(self.cache_dir))
        store("class_names", tuple(str(name) for name in self.class_names))
        store("ignore", tuple(_mask_value("ignore", value) for value in self.ignore))
        if not self.mask_rule:
            store("classes", tuple(_mask_value("classes", value) for value in self.classes))

    def _require(self, key: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise UserError(f"data.{key} is {getattr(self, key)!r}, but must be {wanted}.")


def _mask_value(key: str, value: Any) -> int | tuple[int, ...]:
    """A grey value or an RGB colour. A grey colour becomes its value, as it does in a file."""
    if isinstance(value, str) and re.fullmatch(r"#[0-9a-fA-F]{6}", value):
        value = tuple(bytes.fromhex(value[1:]))
    if isinstance(value, int):
        return value
    is_triple = isinstance(value, list | tuple) and len(value) == 3
    if is_triple and all(isinstance(part, int) and 0 <= part <= 255 for part in value):
        return value[0] if len(set(value)) == 1 else tuple(value)
    rules = ", or else one of: " + ", ".join(MASK_RULES) if key == "classes" else ""
    raise UserError(
        f"data.{key} holds {value!r}. It takes mask values (0,1,2) or colours "
        f"('0,(255,0,0)'){rules}. Names go in data.class_names."
    )
