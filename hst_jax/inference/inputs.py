"""What `predict` is given: pictures, volumes and videos, as one stream of cases."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hst_jax.errors import UserError
from hst_jax.inference.prediction import spacing_for
from hst_jax.inference.segmenter import PathLike, Segmenter
from hst_jax.inference.views import Case
from hst_jax.io.cases import find_cases
from hst_jax.io.video import Frame, is_video, read_frames
from hst_jax.io.volumes.files import files_of, open_volume, paths_of
from hst_jax.io.volumes.grid import Grid

PNG = ".png"


@dataclasses.dataclass
class Input:
    id: str
    paths: list[Path]  # a file or a series' folder; or one for each channel
    shown: Path  # for the tables: without the folders above an absolute source
    suffix: str = PNG  # of its mask
    grid: Grid | None = None  # a volume's
    _origin: str = ""

    @property
    def is_video(self) -> bool:
        return is_video(self.paths[0])

    @property
    def origin(self) -> str:
        """Digests of its place, which may name a patient, and of its content."""
        if not self._origin:  # a cached_property would make all threads wait for each other
            content = hashlib.sha256()
            for path in (file for each in self.paths for file in files_of(each)):
                with path.open("rb") as file:
                    hashlib.file_digest(file, lambda: content)
            place = hashlib.sha256(os.fsencode(self.paths[0].resolve()))
            self._origin = f"{place.hexdigest()[:16]} {content.hexdigest()[:16]}"
        return self._origin


class Item(NamedTuple):
    """What gets one mask and one row."""

    input: Input
    frame: Frame | None = None

    @property
    def id(self) -> str:
        return f"{self.input.id}/{self.frame.number:06}" if self.frame else self.input.id


def find_inputs(
    segmenter: Segmenter, given: Sequence[PathLike], keep: Callable[[Path], bool]
) -> list[Input]:
    channels = len(segmenter.plan.intensity)
    cases = find_cases(given, segmenter.volumes, channels, keep, bool(segmenter.channel_names))
    sources, ids = {Path(each).expanduser() for each in given}, {c.id.casefold() for c in cases}
    inputs = []
    for id_, source in cases:
        path = (paths := paths_of(source))[0]
        top = next((place for place in (path, *path.parents) if place in sources), path)
        own = Input(id_, paths, path.relative_to(top.parent) if top.is_absolute() else path)
        if own.is_video:
            short = id_.removesuffix(path.suffix)
            own.id = id_ if short.casefold() in ids else short
            ids.add(own.id.casefold())
        else:
            with contextlib.suppress(UserError):  # Reading it will name the fault.
                volume = open_volume(path)
                if volume and not volume.as_picture(segmenter.picture_channels).is_picture:
                    own.suffix, own.grid = volume.suffix, volume.grid
        inputs.append(own)
    return inputs


def read_items(
    segmenter: Segmenter, inputs: Iterable[Input], spacing: Sequence[float], problems: list[str]
) -> Iterator[tuple[Item, Case]]:
    """Each at the working resolution. What cannot be read is added to `problems`."""
    for own in inputs:
        try:
            if own.is_video and segmenter.volumes:
                raise UserError(f"{own.paths[0]} is a video, but the model takes volumes.")
            for frame in read_frames(own.paths[0]) if own.is_video else [None]:
                image = frame.pixels if frame else own.paths
                yield Item(own, frame), segmenter.working(segmenter.decode(image, spacing or None))
        except (UserError, OSError) as error:
            problems.append(str(error))


def check_spacing(spacing: Sequence[float], inputs: Iterable[Input], volumes: bool) -> None:
    for own in inputs if spacing else ():
        axes = ("SLICES", "ROWS", "COLUMNS")[0 if own.grid or volumes else 1 :]
        try:
            spacing_for((1,) * len(axes), spacing)
        except UserError as error:
            raise UserError(f"{own.paths[0]}: {error}\nGive --spacing={','.join(axes)}.") from None
