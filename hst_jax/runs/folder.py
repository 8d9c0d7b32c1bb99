"""The run folder's format. It holds no path to itself, so it can be moved."""

import importlib.metadata
import json
import shlex
from typing import Any

from etils import epath

from hst_jax import __version__
from hst_jax.config.settings import Settings
from hst_jax.errors import UserError
from hst_jax.io.writing import is_remote, replace_file

FORMAT_VERSION = 2
SPARED = "steps_spared"  # in the history, at an early stop
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


def default_workdir(settings: Settings) -> str:
    fold = [f"fold{settings.data.fold}"] if settings.data.folds else []
    return "runs/" + "_".join([settings.name, *settings.presets, *fold])


class Run:
    def __init__(self, workdir: epath.PathLike) -> None:
        path = epath.Path(workdir)
        self.path = path if is_remote(path) else path.expanduser().resolve()
        try:
            self.path.exists()
        except ImportError as error:
            remedy = "In the repository, run: pip install '.[gcs]'"
            raise UserError(f"{path} needs an extra. {remedy}") from error

    def exists(self) -> bool:
        return (self.path / "config.json").exists()

    def is_readable(self) -> bool:
        """As `exists`, but never answered from a bucket's cached listing."""
        try:
            return bool((self.path / "config.json").read_bytes())
        except FileNotFoundError:
            return False

    def create(
        self, config: dict[str, Any], splits: dict[str, list[str]], data: dict[str, Any]
    ) -> None:
        versions = {"hst-jax": __version__}  # a clone that is not installed has no metadata
        versions |= {package: importlib.metadata.version(package) for package in _PACKAGES}
        self._write("splits.json", splits)
        self._write("data.json", data)
        self._write(
            "config.json", {"format_version": FORMAT_VERSION, "versions": versions, **config}
        )

    def config(self) -> dict[str, Any]:
        """The resolved config: `train.steps` is the run's true length."""
        config = self._read("config.json")
        if not isinstance(config, dict) or "format_version" not in config:
            raise UserError(f"{self.path} is not a run folder: its config.json is not hst-jax's.")
        if config["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer hst-jax. Upgrade to open it.")
        return config

    def settings(self) -> Settings:
        return Settings.from_dict(self.config())

    def command(self) -> dict[str, Any]:
        """The keys that the user had `chosen` at the start, and any `earlier_steps`."""
        return self.config().get("command", {})

    def resume_command(self) -> str:
        return f"hst-jax train --workdir={shlex.quote(str(self.path))}"

    def update(self, settings: Settings) -> None:
        """Note where the data lies now, for evaluation to find it, and a greater length."""
        config, steps = self.config(), settings.train.steps
        before = config["train"]["steps"]
        if (config["data"]["root"], before) == (settings.data.root, steps):
            return
        if steps != before:
            data = self.data()
            earlier = config.setdefault("command", {}).setdefault("earlier_steps", [])
            earlier.append(before)
            start = f"Training was extended from {earlier[0]} to"
            notes = [note for note in data["notes"] if not note.startswith(start)]
            self._write("data.json", data | {"notes": [*notes, f"{start} {steps} steps."]})
        config["data"]["root"], config["train"]["steps"] = settings.data.root, steps
        self._write("config.json", config)

    def splits(self) -> dict[str, list[str]]:
        return self._read("splits.json")

    def data(self) -> dict[str, Any]:
        """The data's `fingerprint`, `notes` on its split, and `signatures` of the images seen."""
        return self._read("data.json")

    def history(self) -> list[dict[str, Any]]:
        path = self.path / "history.jsonl"
        lines = path.read_bytes().splitlines() if path.exists() else []
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise UserError(f"{path} is damaged ({error}). Delete its broken line.") from error

    def write_history(self, rows: list[dict[str, Any]]) -> None:
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        replace_file(self.path / "history.jsonl", lines.encode())

    def last_step(self) -> int:
        """The run's length, or the step at which it stopped early, unless it has been extended."""
        steps = self.config()["train"]["steps"]
        ends = [row["step"] for row in self.history() if row["step"] + row.get(SPARED, 0) == steps]
        return min(ends, default=steps)

    def finished(self) -> bool:
        history = self.history()
        return bool(history) and history[-1]["step"] == self.last_step()

    def _read(self, name: str) -> Any:
        path = self.path / name
        if not path.exists():
            raise UserError(f"{self.path} is not a run folder: it has no {name}. Check --workdir.")
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise UserError(f"{path} is damaged ({error}).") from error

    def _write(self, name: str, value: Any) -> None:
        replace_file(self.path / name, json.dumps(value, indent=1).encode())
