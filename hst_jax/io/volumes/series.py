"""DICOM volumes: a folder of one series' slices, or a multi-frame file."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydicom

from hst_jax.errors import UserError
from hst_jax.io import dicom
from hst_jax.io.decoding import is_dicom
from hst_jax.io.names import is_image, some
from hst_jax.io.volumes.grid import Grid, affine_of
from hst_jax.io.volumes.nifti import encode_on
from hst_jax.io.volumes.volume import Values, Volume, reading, rescaled

_UNEVEN = 0.2  # of a step; positions are often rounded to a tenth of a millimetre


class _Slice(NamedTuple):
    path: Path
    frame: int
    name: str  # for messages
    number: int
    position: Any
    layout: tuple[float, ...]  # rows, columns, samples, and the steps along a row and a column
    rescale: tuple[float, float]


def series_folders(paths: Iterable[Path]) -> dict[Path, list[Path]]:
    """The folders in which these files are the slices of a series, each with its DICOM files."""
    folders = collections.defaultdict(list)
    for path in paths:
        with contextlib.suppress(UserError):  # Reading it will name it.
            if is_dicom(path):
                folders[path.parent].append(path)
    return {folder: files for folder, files in folders.items() if any(map(_is_slice, files))}


def first_drawing(paths: Iterable[Path]) -> str:
    """The message on an RTSTRUCT or a SEG among these files; empty if there is none."""
    for path in paths:
        with contextlib.suppress(UserError), reading(path):
            if is_dicom(path) and dicom.is_drawing(file := dicom.open_dicom(path)):
                return str(dicom.no_scan(path, file))
    return ""


def slice_files(folder: Path) -> list[Path]:
    files = (path for path in sorted(folder.iterdir()) if not path.name.startswith("."))
    return [path for path in files if path.is_file() and is_image(path) and is_dicom(path)]


def open_series(folder: Path) -> Volume:
    """Structure sets, doses and reports that lie among the slices are passed over."""
    slices: list[_Slice] = []
    series = collections.defaultdict(list)
    for path in (paths := slice_files(folder)):
        with reading(path):
            file = dicom.open_dicom(path)
            if not dicom.is_companion(file):
                dicom.require_image(path, file)
                series[file.get("SeriesInstanceUID")].append(path.name)
                slices += _slices(path, file)
    if not slices:
        for path in paths:
            dicom.require_image(path, dicom.open_dicom(path))
        raise UserError(f"{folder} holds no DICOM slices. Give a file, or the folder of a series.")
    # Some anonymisers give each slice a series of its own. Their positions must then agree.
    if len(series) > 1 and (len(series) < len(slices) or slices[0].position is None):
        listed = some([f"{len(names)} files from {names[0]}" for names in series.values()], 4)
        raise UserError(
            f"{folder} holds {len(series)} DICOM series ({listed}). Give each a folder of its own."
        )
    return _volume(folder, slices, dicom.open_dicom(slices[0].path))


def open_frames(path: Path) -> Volume | None:
    """None for a single frame, which is a picture."""
    file = dicom.open_dicom(path)
    if dicom.frame_count(file) == 1:
        return None
    if dicom.is_companion(file):
        raise dicom.no_scan(path, file)
    return _volume(path, _slices(path, file), file)


def _is_slice(path: Path) -> bool:
    with contextlib.suppress(UserError), reading(path):
        file = dicom.open_dicom(path)
        return "Rows" in file and dicom.frame_count(file) == 1 and not dicom.is_companion(file)
    return False


def _slices(path: Path, file: pydicom.Dataset) -> list[_Slice]:
    count, spacing = dicom.frame_count(file), dicom.spacing(file) or ()
    is_located = count == 1 or "PerFrameFunctionalGroupsSequence" in file
    slices = []
    for frame in range(count):
        value = functools.partial(dicom.value_of, file, frame=frame)
        position = value("ImagePositionPatient", "PlanePositionSequence")
        cosines = value("ImageOrientationPatient", "PlaneOrientationSequence")
        is_placed = is_located and position and cosines and spacing
        steps = np.multiply(cosines, np.repeat(spacing[::-1], 3)) if is_placed else np.zeros(6)
        slices.append(
            _Slice(
                path,
                frame,
                path.name if count == 1 else f"frame {frame + 1}",
                frame if count > 1 else int(file.get("InstanceNumber") or 0),
                np.array(position, float) if is_placed else None,
                (file.Rows, file.Columns, file.get("SamplesPerPixel", 1), *steps),
                dicom.rescale(file, frame),
            )
        )
    return slices


def _volume(path: Path, slices: list[_Slice], file: pydicom.Dataset) -> Volume:
    layouts = np.array([each.layout for each in slices], float)
    usual = np.median(layouts, axis=0)
    if odd := [slices[i].name for i in np.flatnonzero(np.abs(layouts - usual).max(axis=1) > 2e-3)]:
        raise UserError(
            f"In {path}, {some(odd, 3)} differ(s) from the other slices in size, spacing or "
            "direction, as a localiser does. Move such files out of the folder."
        )
    rows, columns, samples = map(int, usual[:3])
    thickness = dicom.thickness(file)
    if slices[0].position is None:
        slices = sorted(slices, key=lambda each: each.number)
        _check_steps(path, slices, np.array([each.number for each in slices], float), "in number")
        spacing = (thickness or 0, *(dicom.spacing(file) or (0, 0)))
        grid = Grid.bare((len(slices), rows, columns), spacing)
    else:
        affine = affine_of(usual[3:].reshape(2, 3), np.zeros(3))
        slices = sorted(slices, key=lambda each: each.position @ affine[:3, 2])
        positions = np.array([each.position for each in slices])
        _check_steps(path, slices, positions @ affine[:3, 2], "mm")
        affine[:3, 3] = positions[0]
        # A tilted gantry's step is not at right angles to the slices.
        step = np.diff(positions, axis=0).mean(axis=0) if slices[1:] else None
        affine[:3, 2] = affine[:3, 2] * (thickness or 1) if step is None else step
        grid = Grid.from_lps((columns, rows, len(slices)), affine)
    read = functools.partial(_read, slices, (len(slices), rows, columns, samples))
    encode, modality = functools.partial(encode_on, grid), str(file.get("Modality") or "OT")
    return Volume(
        path, grid, samples, read, ".nii.gz", encode, modality, dicom.hashed_patient(file)
    )


def _check_steps(path: Path, slices: Sequence[_Slice], places: np.ndarray, unit: str) -> None:
    steps = np.diff(places)
    if not len(steps):
        return
    if steps.min() < 1e-4 + np.median(steps) / 100:
        one, other = slices[int(steps.argmin()) :][:2]
        raise UserError(
            f"In {path}, {one.name} and {other.name} lie at the same place: they are copies, or "
            "of several phases or echoes. Keep one slice for each place."
        )
    even = np.linspace(places[0], places[-1], len(places))
    if np.abs(places - even).max() > _UNEVEN * steps.mean():
        usual = np.sort(steps)[(len(steps) - 1) // 2]
        worst = np.abs(steps - usual).argmax()
        raise UserError(
            f"{path} has a gap or uneven slices: {slices[worst].name} and {slices[worst + 1].name} "
            f"are {steps[worst]:.3g} {unit} apart, and most are {usual:.3g}. Copy the missing "
            "slices, or export the series with one spacing."
        )


def _read(slices: Sequence[_Slice], shape: tuple[int, ...]) -> Values:
    values = None
    places = sorted(range(len(slices)), key=lambda place: slices[place][:2])
    for path, own in itertools.groupby(places, lambda place: slices[place].path):
        with reading(path):
            frames = dicom.stored_frames(dicom.open_dicom(path))
            for place, pixels in zip(own, frames, strict=True):
                values = np.zeros(shape, pixels.dtype) if values is None else values
                values = values.astype(np.result_type(values, pixels), copy=False)
                values[place] = np.atleast_3d(pixels)
    assert values is not None
    return rescaled(values, *np.transpose([each.rescale for each in slices]))
