"""A folder as a tar archive in small pieces. A node reads them with the standard library alone."""

import hashlib
import io
import json
import sys
import tarfile
from pathlib import Path

PIECE_BYTES = 54 * 10**6


def pack(folder: Path, bundle: Path, name: str) -> None:
    """Writes NAME.0, NAME.1, ... and NAME.json, which has their checksums."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        tar.add(folder, ".")
    archive.seek(0)
    for stale in bundle.glob(f"{name}.*"):
        stale.unlink()
    digests = {}
    for number, piece in enumerate(iter(lambda: archive.read(PIECE_BYTES), b"")):
        (bundle / f"{name}.{number}").write_bytes(piece)
        digests[f"{name}.{number}"] = hashlib.sha256(piece).hexdigest()
    (bundle / f"{name}.json").write_text(json.dumps(digests, indent=1))


def unpack(bundle: Path, name: str, parent: Path) -> Path:
    """The folder that `pack` was given. It is unpacked once for each content."""
    listing = _read(bundle / f"{name}.json")
    folder = parent / f"{name}-{hashlib.sha256(listing).hexdigest()[:8]}"
    if folder.exists():
        return folder
    archive = io.BytesIO()
    for file, digest in json.loads(listing).items():
        piece = _read(bundle / file)
        if hashlib.sha256(piece).hexdigest() != digest:
            sys.exit(f"{bundle / file} is cut short, or from another bundle. Copy it again.")
        archive.write(piece)
    archive.seek(0)
    with tarfile.open(fileobj=archive) as tar:
        tar.extractall(folder.with_suffix(".partial"), filter="data")
    return folder.with_suffix(".partial").rename(folder)


def _read(path: Path) -> bytes:
    if not path.is_file():
        sys.exit(f"The bundle lacks {path}. Copy it from the folder that `make gpu-bundle` wrote.")
    return path.read_bytes()
