"""Fresh Python environments that download nothing, and namespaces that need no root."""

import shutil
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def clone(folder):
    """The repository's sources, without what installing it leaves among them."""
    for name in ("hst_jax", "configs", "notebooks"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "requirements.txt", "README.md", "train.py", "eval.py"):
        shutil.copy(ROOT / name, folder)
    return folder


def python_without_the_package(folder):
    """An interpreter that sees this environment's libraries, but not hst-jax."""
    venv.create(folder, symlinks=True)
    libraries = folder.with_name("libraries")  # outside it, so that its pip leaves them alone
    libraries.mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "hst_jax" not in path.name:
            (libraries / path.name).symlink_to(path)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(str(libraries))
    return folder / "bin/python"


def empty_wheel(folder, name, version):
    """Stands in for a package of which only the version matters."""
    folder.mkdir(exist_ok=True)
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", "")
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def unshared(*flags):
    """The start of a command that runs in namespaces of its own."""
    command = ["unshare", "--user", *flags]
    if not shutil.which("unshare") or subprocess.run([*command, "true"]).returncode:
        pytest.skip("this machine allows no user namespaces")
    return command
