"""One DICOM file: its header, and its pixels."""

import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import pydicom
import pydicom.encaps
import pydicom.pixels
import pydicom.uid
from jaxtyping import Float32, Shaped, UInt

from hst_jax.errors import UserError
from hst_jax.io.raster import Raster, check_extent

_REGION_2D, _CENTIMETRES = 1, 3  # PS3.3 C.8.5.5.1.1 and C.8.5.5.1.15


def open_dicom(path: Path) -> pydicom.FileDataset:
    """The header. Pixel data is read when it is first used."""
    file = pydicom.dcmread(path, defer_size="64 KB", force=True)
    if "TransferSyntaxUID" not in file.file_meta:
        file.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    return file


def decode_dicom(path: Path) -> Raster:
    file = open_dicom(path)
    require_image(path, file)
    check_extent(path, file.Rows, file.Columns, frame_count(file))
    pixels = next(stored_frames(file))
    facts: dict[str, Any] = {"spacing": spacing(file), "patient": hashed_patient(file)}
    facts["modality"] = str(file.get("Modality") or "")
    if file.PhotometricInterpretation == "PALETTE COLOR":
        colours = pydicom.pixels.apply_color_lut(pixels, file)[..., :3]
        return Raster((colours >> 8 if colours.max() > 255 else colours).astype(np.uint8), **facts)
    if pixels.ndim == 3:
        return Raster(pixels, **facts)
    if file.get("BitsStored") == 1:
        return Raster(pixels * np.uint8(255), **facts)

    for keyword in ("PixelPaddingValue", "FloatPixelPaddingValue", "DoubleFloatPixelPaddingValue"):
        if file.get(keyword) is None:
            continue
        padding = pixels == np.array(file.get(keyword)).astype(pixels.dtype)
        if not padding.all() and pixels[padding].max(initial=pixels.min()) < pixels[~padding].min():
            pixels = np.where(padding, pixels[~padding].min(), pixels)
    slope, intercept = rescale(file)
    if file.get("ModalityLUTSequence"):
        pixels, slope, intercept = pydicom.pixels.apply_modality_lut(pixels, file), 1.0, 0.0
    return Raster(
        pixels,
        inverted=file.PhotometricInterpretation == "MONOCHROME1",
        rescale=(slope, intercept),
        voi_window=_voi_window(file),
        voi_lut=_voi_lut(file, is_signed=intercept < 0 or pixels.dtype.kind == "i"),
        **facts,
    )


def is_drawing(file: pydicom.Dataset) -> bool:
    return file.get("Modality") in ("RTSTRUCT", "SEG")


def is_companion(file: pydicom.Dataset) -> bool:
    """Whether it only goes with a scan, as outlines, a dose or a report do."""
    kind = pydicom.uid.UID(file.get("SOPClassUID") or "").name
    is_imageless = "Rows" not in file and kind and "Image" not in kind
    return bool(is_imageless or is_drawing(file) or file.get("Modality") == "RTDOSE")


def require_image(path: Path, file: pydicom.Dataset) -> None:
    if "Rows" not in file:
        raise no_scan(path, file) if is_companion(file) else EOFError("no image was found in it")


def no_scan(path: Path, file: pydicom.Dataset) -> UserError:
    if is_drawing(file):
        return UserError(
            f"{path} is a DICOM {file.Modality}, which is read neither as a mask nor as an "
            "image. Export its structures as one label map on the scan's grid, in NIfTI or NRRD, "
            "as 3D Slicer can."
        )
    kind = pydicom.uid.UID(file.get("SOPClassUID") or "").name
    return UserError(
        f"{path} is a DICOM file of a kind that holds no image ({kind}). Move it out of the folder."
    )


def frame_count(file: pydicom.Dataset) -> int:
    return int(file.get("NumberOfFrames") or 1)


def rescale(file: pydicom.Dataset, frame: int = 0) -> tuple[float, float]:
    """The slope and the intercept, to physical units."""
    slope = _number(file, "RescaleSlope", "PixelValueTransformationSequence", frame)
    intercept = _number(file, "RescaleIntercept", "PixelValueTransformationSequence", frame)
    return slope or 1.0, intercept or 0.0


def thickness(file: pydicom.Dataset) -> float | None:
    """The step between slices, for where their positions do not tell it."""
    stated = _number(file, "SpacingBetweenSlices", "PixelMeasuresSequence")
    return abs(stated or _number(file, "SliceThickness", "PixelMeasuresSequence") or 0) or None


def spacing(file: pydicom.Dataset) -> tuple[float, float] | None:
    """Millimetres in the patient between rows and between columns."""
    stated = _steps(value_of(file, "PixelSpacing", "PixelMeasuresSequence"))
    detector = _steps(value_of(file, "ImagerPixelSpacing", "FramePixelDataPropertiesSequence"))
    # A PixelSpacing that only repeats the detector's has not been corrected (PS3.3 10.7.1.1).
    if detector and stated in (None, detector) and not file.get("PixelSpacingCalibrationType"):
        factor = float(file.get("EstimatedRadiographicMagnificationFactor") or 1)
        return _steps(np.divide(detector, factor))
    return stated or detector or _ultrasound_spacing(file)


def _ultrasound_spacing(file: pydicom.Dataset) -> tuple[float, float] | None:
    """The scale of the regions that show anatomy, if they have but one. Others plot time."""
    scales = {
        _steps([10 * abs(region.get(f"PhysicalDelta{axis}") or 0) for axis in "YX"])
        for region in file.get("SequenceOfUltrasoundRegions") or ()
        if region.get("RegionSpatialFormat") == _REGION_2D
        and all(region.get(f"PhysicalUnits{axis}Direction") == _CENTIMETRES for axis in "YX")
    }
    return scales.pop() if len(scales) == 1 else None


def _steps(value: Any) -> tuple[float, float] | None:
    steps = np.asarray(() if value is None else value, float).ravel()
    return (float(steps[0]), float(steps[1])) if len(steps) == 2 and steps.min() > 0 else None


def stored_frames(file: pydicom.FileDataset) -> Iterator[Shaped[np.ndarray, "height width *rgb"]]:
    syntax = file.file_meta.TransferSyntaxUID
    # pydicom needs plug-ins for these, which archives use most. imagecodecs has them all.
    if syntax in pydicom.uid.JPEG2000TransferSyntaxes:
        codec: Any = imagecodecs.jpeg2k_decode  # also HTJ2K; YBR_ICT and YBR_RCT arrive as RGB
    elif syntax in pydicom.uid.JPEGLSTransferSyntaxes:
        codec = imagecodecs.jpegls_decode
    elif syntax in pydicom.uid.JPEGTransferSyntaxes and file.BitsAllocated > 8:
        codec = imagecodecs.jpeg_decode
    elif syntax in (pydicom.uid.JPEGLossless, pydicom.uid.JPEGLosslessSV1):
        codec = imagecodecs.ljpeg_decode
    else:
        pixels = file.pixel_array  # YBR arrives as RGB
        return iter(pixels if frame_count(file) > 1 else [pixels])
    frames = pydicom.encaps.generate_frames(file.PixelData, number_of_frames=frame_count(file))
    return (_as_declared(codec(frame), file) for frame in frames)


def _as_declared(
    pixels: Shaped[np.ndarray, "height width *rgb"], file: pydicom.Dataset
) -> Shaped[np.ndarray, "height width *rgb"]:
    kind = "i" if file.PixelRepresentation == 1 else "u"
    if pixels.dtype.kind != kind:  # The header has the last word on the sign.
        size = max(2, pixels.itemsize)
        unused = 8 * size - file.BitsStored
        pixels = (pixels.astype(f"u{size}") << unused).view(f"{kind}{size}") >> unused
    if file.PhotometricInterpretation == "YBR_FULL":
        pixels = pydicom.pixels.convert_color_space(pixels, "YBR_FULL", "RGB")
    return pixels


def _voi_window(file: pydicom.Dataset) -> functools.partial[np.ndarray] | None:
    centre = _number(file, "WindowCenter", "FrameVOILUTSequence")
    width = _number(file, "WindowWidth", "FrameVOILUTSequence")
    function = str(value_of(file, "VOILUTFunction", "FrameVOILUTSequence")).upper()
    function = function if function in ("LINEAR_EXACT", "SIGMOID") else "LINEAR"
    if centre is None or width is None or width <= (1 if function == "LINEAR" else 0):
        return None
    return functools.partial(_through_window, centre, width, function)


def _through_window(
    centre: float, width: float, function: str, values: Shaped[np.ndarray, "height width"]
) -> Float32[np.ndarray, "height width"]:
    # pydicom maps to the range of the stored type, which for one unsigned bit is [0, 1].
    header = pydicom.Dataset()
    header.PhotometricInterpretation = "MONOCHROME2"
    header.BitsStored, header.PixelRepresentation = 1, 0
    header.WindowCenter, header.WindowWidth, header.VOILUTFunction = centre, width, function
    with np.errstate(over="ignore"):  # far down a sigmoid's tail
        return pydicom.pixels.apply_windowing(values, header).astype(np.float32)


def _voi_lut(file: pydicom.Dataset, is_signed: bool) -> functools.partial[np.ndarray] | None:
    tables = value_of(file, "VOILUTSequence", "FrameVOILUTSequence")
    return functools.partial(_through_lut, tables[0], file.file_meta, is_signed) if tables else None


def _through_lut(
    table: pydicom.Dataset,
    file_meta: pydicom.dataset.FileMetaDataset,
    is_signed: bool,
    values: Shaped[np.ndarray, "height width"],
) -> UInt[np.ndarray, "height width"]:
    entries, first, bits = table.LUTDescriptor
    if is_signed and first >= 2**15:  # Implicit VR does not say that this number has a sign.
        first -= 2**16
    # pydicom keeps indices in the entries' type, so it gets 16 bits and indices that fit.
    indices = (np.rint(values.astype(np.float64)) - first).clip(0, (entries or 2**16) - 1)
    header, wide = pydicom.Dataset(), pydicom.Dataset()
    wide.add_new("LUTDescriptor", "US", [entries, 0, 16])
    wide.add(table["LUTData"])
    header.file_meta, header.VOILUTSequence = file_meta, [wide]
    levels = pydicom.pixels.apply_voi(indices.astype(np.uint16), header)
    return levels.astype(np.uint8) if bits == 8 else levels


def value_of(file: pydicom.Dataset, keyword: str, sequence: str, frame: int = 0) -> Any:
    """An attribute from the top level, or from where enhanced files keep it."""
    own = file.get("PerFrameFunctionalGroupsSequence") or ()
    for group in (*own[frame : frame + 1], *(file.get("SharedFunctionalGroupsSequence") or ())):
        for item in group.get(sequence) or ():
            if keyword in item:
                return item.get(keyword)
    return file.get(keyword)


def _number(file: pydicom.Dataset, keyword: str, sequence: str, frame: int = 0) -> float | None:
    value = value_of(file, keyword, sequence, frame)
    return None if value in (None, "") else float(np.ravel(value)[0])


def hashed_patient(file: pydicom.Dataset) -> str | None:
    patient = str(file.get("PatientID") or "").strip()
    return hashlib.sha256(patient.encode()).hexdigest()[:16] if patient else None
