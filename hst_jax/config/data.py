"""The `data.*` keys of a config."""

import dataclasses
from typing import Any

# Where the files lie may change when a run resumes: data is identified by its content.
LOCATION_KEYS = ("root", "cache_dir")


@dataclasses.dataclass(frozen=True)
class DataSettings:
    root: str = ""  # a folder or a CSV manifest
    source: str = "folder"  # or a data set whose structure is known, such as "kvasir"
    size: int = 352  # side of the square that images are resized to
    cache_dir: str = ""  # empty: the user's cache folder
    group_pattern: str = ""
    paper_split: bool = False
    split_seed: int = 0  # apart from `seed`, so that repeated runs share one test set
    validation_share: float = 0.1
    test_share: float = 0.1
    folds: int = 0
    fold: int = 0
    classes: tuple[Any, ...] = ()
    class_names: tuple[str, ...] = ()
    window: tuple[float, ...] = ()
