"""Writing a file so that a crash or a full disk leaves the old one whole."""

import os

from etils import epath


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def replace_file(path: epath.Path, content: bytes) -> None:
    if is_remote(path):
        path.write_bytes(content)  # an object appears whole or not at all
        return
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
