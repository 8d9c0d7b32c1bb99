"""DICOM's own instructions, against the formulas of PS3.3."""

import imagecodecs
import numpy as np
import pydicom
import pydicom.encaps
import pytest
from pydicom import uid

from hst_jax.errors import UserError
from hst_jax.io.decoding import decode
from hst_jax.io.images import read_image, read_spacing
from tests.data.builders import write_dicom

STORED = np.arange(4096, dtype=np.uint16).reshape(64, 64)
RESCALE = {"RescaleSlope": 1, "RescaleIntercept": -1024}
UNITS = STORED - 1024.0


def item(**attributes):
    dataset = pydicom.Dataset()
    dataset.update(attributes)
    return dataset


def region(rows_cm, columns_cm, kind=1, x_unit=3):
    units = {"PhysicalUnitsYDirection": 3, "PhysicalUnitsXDirection": x_unit}
    return item(
        RegionSpatialFormat=kind, PhysicalDeltaY=rows_cm, PhysicalDeltaX=columns_cm, **units
    )


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("LINEAR", np.clip((UNITS - 39.5) / 9 + 0.5, 0, 1)),
        ("LINEAR_EXACT", np.clip((UNITS - 40) / 10 + 0.5, 0, 1)),
        ("SIGMOID", (1 + np.tanh(2 * (UNITS - 40) / 10)) / 2),
    ],
)
def test_window_functions(tmp_path, function, expected):
    window = {"WindowCenter": 40, "WindowWidth": 10, "VOILUTFunction": function}
    path = write_dicom(tmp_path / "a.dcm", STORED, **RESCALE, **window)
    np.testing.assert_allclose(read_image(path)[..., 0], expected, atol=1e-6)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize(("vr", "first"), [("SS", -200), ("US", 2**16 - 200)])
def test_a_voi_lut_follows_the_rescale(tmp_path, bits, vr, first):
    levels = np.rint(np.linspace(0, 1, 1000) ** 2 * (2**bits - 1)).astype("<u2")
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", vr, [1000, first, bits])
    table.add_new("LUTData", "OW", levels.tobytes())
    path = write_dicom(tmp_path / "a.dcm", STORED, VOILUTSequence=[table], **RESCALE)
    expected = np.interp(UNITS, np.arange(-200, 800), levels / levels.max())
    np.testing.assert_allclose(read_image(path)[..., 0], expected, atol=1e-6)
    np.testing.assert_allclose(read_image(path, (0, 100))[..., 0], np.clip(UNITS / 100, 0, 1))


DETECTOR = {"ImagerPixelSpacing": [0.3, 0.15], "EstimatedRadiographicMagnificationFactor": 1.5}


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"ImagerPixelSpacing": [0.3, 0.15]}, (0.3, 0.15)),
        (DETECTOR, (0.2, 0.1)),
        ({**DETECTOR, "PixelSpacing": [0.3, 0.15]}, (0.2, 0.1)),
        ({**DETECTOR, "PixelSpacing": [0.25, 0.125]}, (0.25, 0.125)),
        ({"SequenceOfUltrasoundRegions": [region(0.02, 0.03), region(1, 1, 2, 4)]}, (0.2, 0.3)),
        ({"SequenceOfUltrasoundRegions": [region(0.02, 0.02), region(0.01, 0.01)]}, None),
    ],
)
def test_spacing_is_the_patients(tmp_path, tags, expected):
    assert read_spacing(write_dicom(tmp_path / "a.dcm", STORED, **tags)) == pytest.approx(expected)


COLOUR = np.random.default_rng(0).integers(0, 4096, (64, 64, 3), np.uint16)


@pytest.mark.parametrize(
    ("pixels", "photometric"),
    [
        (STORED, "MONOCHROME2"),
        (UNITS.astype(np.int16), "MONOCHROME2"),
        (COLOUR, "YBR_RCT"),
        (COLOUR.astype(np.uint8), "YBR_RCT"),
    ],
)
@pytest.mark.parametrize("syntax", [uid.JPEG2000Lossless, uid.HTJ2KLossless])
def test_jpeg_2000(tmp_path, syntax, pixels, photometric):
    if syntax == uid.HTJ2KLossless:
        stream = imagecodecs.htj2k_encode(pixels, reversible=True)
    else:
        stream = imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", reversible=True)
    plain = write_dicom(tmp_path / "a.dcm", pixels, "RGB" if pixels.ndim == 3 else photometric)
    file = pydicom.dcmread(plain)
    file.PixelData, file["PixelData"].VR = pydicom.encaps.encapsulate([bytes(stream)]), "OB"
    file.file_meta.TransferSyntaxUID, file.PhotometricInterpretation = syntax, photometric
    file.save_as(tmp_path / "b.dcm")
    np.testing.assert_array_equal(decode(tmp_path / "b.dcm").pixels, pixels)


@pytest.mark.parametrize(("keyword", "size"), [("FloatPixelData", 4), ("DoubleFloatPixelData", 8)])
def test_float_pixels(tmp_path, keyword, size):
    file = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", STORED))
    del file.PixelData, file.BitsStored, file.HighBit, file.PixelRepresentation
    file.update({keyword: (UNITS / 7).astype(f"<f{size}").tobytes(), "BitsAllocated": 8 * size})
    file.save_as(tmp_path / "b.dcm")
    np.testing.assert_allclose(read_image(tmp_path / "b.dcm")[..., 0], STORED / 4095, atol=1e-6)


def test_a_structure_set_is_called_by_its_name(tmp_path):
    file = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", STORED))
    del file.PixelData, file.Rows
    file.SOPClassUID = uid.RTStructureSetStorage
    file.save_as(tmp_path / "b.dcm")
    with pytest.raises(UserError, match="RT Structure Set"):
        read_image(tmp_path / "b.dcm")
