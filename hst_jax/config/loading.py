"""Finding and running config files."""

import runpy
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from hst_jax.config.overrides import apply_overrides
from hst_jax.errors import UserError, unknown_name


def get_config(spec: str, overrides: Sequence[str] = ()) -> ConfigDict:
    """The locked config for "NAME[:PRESET,...]" or "FILE.py[:PRESET,...]"."""
    if ".py:" in spec or spec.endswith(".py"):
        stem, _, presets = spec.rpartition(".py")
        path, presets = Path(f"{stem}.py").expanduser(), presets.removeprefix(":")
        if not path.is_file():
            names = ", ".join(shipped_configs())
            raise UserError(f"There is no config file {path}. Give a file, or one of: {names}.")
    else:
        name, _, presets = spec.partition(":")
        if name not in shipped_configs():
            raise unknown_name("config", name, shipped_configs())
        path = shipped_configs()[name]

    make_config = runpy.run_path(str(path)).get("get_config")
    if make_config is None:
        raise UserError(f"{path} must define get_config(presets).")
    config = make_config(presets).lock()
    apply_overrides(config, overrides)
    return config


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    # A wheel has them inside the package, a clone beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}
