"""The arrays of .npy, .npz and HDF5 files, unpacked as if each were a file."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from hst_jax.config.data import DataSettings
from hst_jax.console import track
from hst_jax.data.sources import derived
from hst_jax.errors import UserError
from hst_jax.io.names import ARRAY_SUFFIX
from hst_jax.io.volumes.arrays import array_of, array_sides, is_flat


def unpack_arrays(
    paths: Sequence[Path], root: Path, settings: DataSettings, stacks: bool
) -> tuple[dict[Path, Path], list[str]]:
    """The pictures, or else the stacks, as files in the cache; and the names of the other arrays.

    A file is given by the path that it goes by: a.npz gives KEY/a.tif.
    """

    def build(folder: Path) -> None:
        written, others = [], []
        for path in track(paths, "Unpacking arrays", len(paths)):
            for key, sides in array_sides(path).items():
                if is_flat(sides) == stacks:
                    others.append(f"{path.relative_to(root)}: {key or 'its array'}")
                    continue
                # A key is the file's own text, and must not lead out of the folder.
                folders = [part for part in re.split(r"[/\\]", key) if part.strip(".")]
                name = ARRAY_SUFFIX.sub(".tif", path.name)
                relative = Path(path.parent.relative_to(root), *folders, name)
                if (folder / relative).exists():
                    raise UserError(f"{path} has a twin in another format. Keep one of them.")
                values = array_of(path, key, sides).read()
                if stacks:
                    derived.write_stack(folder / relative, values)
                else:
                    derived.write_array(folder / relative, values.squeeze())
                written.append(relative.as_posix())
        (folder / "index.json").write_text(json.dumps([written, others]))

    folder = derived.derive(settings, paths, [str(root), stacks], build)
    written, others = json.loads((folder / "index.json").read_bytes())
    return {Path(relative): folder / relative for relative in written}, others
