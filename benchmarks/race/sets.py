"""The data of a race: its cases, and the keys that say where they are."""

import dataclasses
import functools
from pathlib import Path

import hst_jax
from hst_jax.config.data import DataSettings
from hst_jax.data.dataset import Dataset, Sample, load_labelled
from hst_jax.io.spreadsheet import write_csv
from hst_jax.io.writing import replace_file


@dataclasses.dataclass(frozen=True)
class Set:
    folder: Path  # for its runs, and named as the data
    config: str
    root: Path
    keys: list[str]  # as --config.KEY=VALUE
    unseen: Path | None = None

    @property
    def arguments(self) -> list[str]:
        return [f"--config.data.root={self.root}", *self.keys]

    @functools.cached_property
    def dataset(self) -> Dataset:
        return hst_jax.load_data(hst_jax.get_config(self.config, self.arguments))

    @functools.cached_property
    def scored(self) -> dict[str, list[Sample]]:
        """The cases that get a score, by the name that it has in a record."""
        parts = {name: self.dataset.splits[name] for name in ("validation", "test")}
        if self.unseen:
            other = load_labelled(DataSettings(root=str(self.unseen)), self.dataset.classes)
            parts[f"unseen {self.unseen.name}"] = other.splits["test"]
        return parts


def root_of(data: Path, folder: Path) -> Path:
    """The data itself, unless the split that papers use must be written down for it."""
    if data.name != "CHASE_DB1":
        return data
    rows = [
        {
            "image": str(image),
            "mask": str(image.with_name(f"{image.stem}_1stHO.png")),
            "split": "train" if place < 20 else "test",
        }
        for place, image in enumerate(sorted(data.glob("Image_*.jpg")))
    ]
    manifest = folder / "CHASE_DB1.csv"
    replace_file(manifest, write_csv(["image", "mask", "split"], rows).encode(), shared=True)
    return manifest
