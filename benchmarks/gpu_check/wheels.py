"""The wheels that a node lacks, found by following our own requirements."""

import importlib.metadata
import re
import subprocess
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

NEEDED = ("hst-jax[onnx]",)
ON_EVERY_NODE = ("jax", "flax", "optax", "orbax-checkpoint")
_GLIBC_MINORS = range(17, 32)  # pip matches each exactly; 2.31 is Ubuntu 20.04's


def closure(requirements: Iterable[str], python: str) -> dict[str, str]:
    """These requirements and all of theirs, by name, with the versions that are installed here."""
    versions, seen, waiting = {}, set(), [Requirement(text) for text in requirements]
    while waiting:
        wanted = waiting.pop()
        name = canonicalize_name(wanted.name)
        versions[name] = importlib.metadata.version(name)
        for extra in {"", *wanted.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                node = {"extra": extra, "python_version": python, "python_full_version": python}
                needs = map(Requirement, importlib.metadata.requires(name) or ())
                waiting += [need for need in needs if not need.marker or need.marker.evaluate(node)]
    return versions


def missing(installed: Collection[str], python: str) -> dict[str, str]:
    present = {"hst-jax", *closure(ON_EVERY_NODE, python), *installed}
    needed = closure(NEEDED, python)
    return {name: needed[name] for name in sorted(needed.keys() - present)}


def names_in(listing: str) -> set[str]:
    """The packages in what `pip freeze` or `pip list` printed."""
    return set(map(canonicalize_name, re.findall(r"^\w[\w.-]*", listing, re.MULTILINE)))


def fetch(versions: dict[str, str], python: str, folder: Path) -> None:
    """Pure packages are built where they have no wheel. The others are for Linux on x86-64."""

    def is_pure(name: str) -> bool:
        return "-none-any" in (importlib.metadata.distribution(name).read_text("WHEEL") or "")

    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    for_node = [f"--python-version={python}", *(f"--platform={p}_x86_64" for p in platforms)]
    commands = {
        True: ["wheel", f"--wheel-dir={folder}"],
        False: ["download", f"--dest={folder}", "--only-binary=:all:", *for_node],
    }
    for pure, command in commands.items():
        pins = [f"{name}=={number}" for name, number in versions.items() if is_pure(name) == pure]
        if pins:
            pip = [sys.executable, "-m", "pip", *command, "--quiet", "--no-deps", *pins]
            subprocess.run(pip, check=True)
