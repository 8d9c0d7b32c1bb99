"""Single-frame DICOM files."""

import hashlib
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import pydicom
import pydicom.encaps
import pydicom.pixels
import pydicom.uid
from jaxtyping import Shaped

from hst_jax.errors import UserError
from hst_jax.io.raster import Raster, check_extent


def open_dicom(path: Path) -> pydicom.FileDataset:
    """The header. Pixel data is read when it is first used."""
    file = pydicom.dcmread(path, defer_size="64 KB", force=True)
    if "TransferSyntaxUID" not in file.file_meta:
        file.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    return file


def decode_dicom(path: Path) -> Raster:
    file = open_dicom(path)
    if "Rows" not in file:
        raise UserError(f"{path} is a DICOM file without an image, or is truncated. Remove it.")
    check_extent(path, file.Rows, file.Columns, int(file.get("NumberOfFrames") or 1))
    pixels = _stored_pixels(file)
    facts: dict[str, Any] = {"spacing": spacing(file), "patient": hashed_patient(file)}
    if file.PhotometricInterpretation == "PALETTE COLOR":
        colours = pydicom.pixels.apply_color_lut(pixels, file)[..., :3]
        return Raster((colours >> 8 if colours.max() > 255 else colours).astype(np.uint8), **facts)
    if pixels.ndim == 3:
        return Raster(pixels, **facts)
    if file.BitsStored == 1:
        return Raster(pixels * np.uint8(255), **facts)

    if file.get("PixelPaddingValue") is not None:
        padding = pixels == np.array(file.PixelPaddingValue).astype(pixels.dtype)
        if not padding.all() and pixels[padding].max(initial=pixels.min()) < pixels[~padding].min():
            pixels = np.where(padding, pixels[~padding].min(), pixels)
    slope = _number(file, "RescaleSlope", "PixelValueTransformationSequence") or 1.0
    intercept = _number(file, "RescaleIntercept", "PixelValueTransformationSequence") or 0.0
    if file.get("ModalityLUTSequence"):
        pixels, slope, intercept = pydicom.pixels.apply_modality_lut(pixels, file), 1.0, 0.0
    window = _window(file)
    if not window and file.get("VOILUTSequence") and (slope, intercept) == (1, 0):
        pixels = pydicom.pixels.apply_voi(pixels, file)
    inverted = file.PhotometricInterpretation == "MONOCHROME1"
    return Raster(pixels, inverted=inverted, rescale=(slope, intercept), window=window, **facts)


def spacing(file: pydicom.Dataset) -> tuple[float, float] | None:
    """Millimetres between rows and between columns."""
    found = _value(file, "PixelSpacing", "PixelMeasuresSequence") or file.get("ImagerPixelSpacing")
    steps = np.asarray(found or (), float).ravel()
    return (float(steps[0]), float(steps[1])) if len(steps) == 2 and steps.min() > 0 else None


def _stored_pixels(file: pydicom.FileDataset) -> Shaped[np.ndarray, "height width *rgb"]:
    syntax = file.file_meta.TransferSyntaxUID
    # pydicom needs plug-ins for lossless JPEG, which archives use most. imagecodecs has it.
    if syntax in pydicom.uid.JPEGLSTransferSyntaxes:
        codec: Any = imagecodecs.jpegls_decode
    elif syntax in pydicom.uid.JPEGTransferSyntaxes and file.BitsAllocated > 8:
        codec = imagecodecs.jpeg_decode
    elif syntax in (pydicom.uid.JPEGLossless, pydicom.uid.JPEGLosslessSV1):
        codec = imagecodecs.ljpeg_decode
    else:
        return file.pixel_array  # YBR arrives as RGB
    pixels = codec(next(pydicom.encaps.generate_frames(file.PixelData, number_of_frames=1)))
    if file.PixelRepresentation == 1:
        unused = 16 - file.BitsStored
        pixels = (pixels.astype(np.uint16) << unused).view(np.int16) >> unused
    if file.PhotometricInterpretation == "YBR_FULL":
        pixels = pydicom.pixels.convert_color_space(pixels, "YBR_FULL", "RGB")
    return pixels


def _window(file: pydicom.Dataset) -> tuple[float, ...]:
    centre = _number(file, "WindowCenter", "FrameVOILUTSequence")
    width = _number(file, "WindowWidth", "FrameVOILUTSequence")
    if centre is None or width is None or width <= 1:
        return ()
    return (centre - width / 2, centre + width / 2 - 1)  # PS3.3 C.11.2.1.2.1


def _value(file: pydicom.Dataset, keyword: str, sequence: str) -> Any:
    """An attribute from the top level, or from where enhanced files keep it."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        for group in file.get(groups) or ():
            for item in group.get(sequence) or ():
                if keyword in item:
                    return item.get(keyword)
    return file.get(keyword)


def _number(file: pydicom.Dataset, keyword: str, sequence: str) -> float | None:
    value = _value(file, keyword, sequence)
    return None if value in (None, "") else float(np.ravel(value)[0])


def hashed_patient(file: pydicom.Dataset) -> str | None:
    patient = str(file.get("PatientID") or "").strip()
    return hashlib.sha256(patient.encode()).hexdigest()[:16] if patient else None
