import struct
import zlib

import cv2
import imagecodecs
import numpy as np
import pydicom
import pydicom.encaps
import pytest
import tifffile
from PIL import Image, ImageOps

from hst_jax.data.sources.synthetic import lesion
from hst_jax.errors import UserError
from hst_jax.io.images import read_image, read_spacing
from hst_jax.io.names import find_images, image_ids
from tests.data.builders import paletted, save, write_dicom
from tests.io.arrays import image_from_array

RGB = lesion(0)[0][:60, :80]
RAMP = np.linspace(0, 1, 60 * 80).reshape(60, 80)


def assert_shows(image, expected, tolerance=1e-6):
    assert image.dtype == np.float32
    expected = np.broadcast_to(np.atleast_3d(expected), (*expected.shape[:2], 3))
    assert image.shape == expected.shape
    assert np.abs(image - expected).mean() <= tolerance


@pytest.mark.parametrize(
    ("name", "mode", "options", "tolerance"),
    [
        ("a.png", "RGB", {}, 1e-6),
        ("a.png", "RGBA", {}, 1e-6),
        ("a.bmp", "RGB", {}, 1e-6),
        ("a.tif", "RGB", {"compression": "tiff_lzw"}, 1e-6),
        ("a.tif", "RGBA", {}, 1e-6),
        ("a.tif", "CMYK", {}, 1e-6),
        ("a.tif", "YCbCr", {}, 0.01),
        ("a.tif", "YCbCr", {"compression": "jpeg", "quality": 95}, 0.02),
        ("a.webp", "RGB", {"lossless": True}, 1e-6),
        ("a.JPG", "RGB", {"quality": 95}, 0.02),
        ("a.jpg", "CMYK", {"quality": 95}, 0.02),
        ("misnamed.jpg", "RGB", {"format": "PNG"}, 1e-6),
    ],
)
def test_every_format_gives_the_same_picture(tmp_path, name, mode, options, tolerance):
    path = save(tmp_path / name, Image.fromarray(RGB).convert(mode), **options)
    assert_shows(read_image(path), RGB / 255, tolerance)


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp", "gif"])
def test_grey_and_palette_files(tmp_path, suffix):
    grey = RGB[..., 0]
    assert_shows(read_image(save(tmp_path / f"grey.{suffix}", grey)), grey / 255)
    colours = np.random.default_rng(0).integers(0, 256, (256, 3))
    path = save(tmp_path / f"palette.{suffix}", paletted(grey, colours))
    assert_shows(read_image(path), colours[grey] / 255)


def test_planar_inverted_and_pyramid_tiffs(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, np.moveaxis(RGB, 2, 0), photometric="rgb", planarconfig="separate")
    assert_shows(read_image(path), RGB / 255)
    tifffile.imwrite(path, 255 - RGB[..., 0], photometric="miniswhite")
    assert_shows(read_image(path), RGB[..., 0] / 255)
    with tifffile.TiffWriter(path) as writer:
        writer.write(RGB)
        writer.write(RGB[::2, ::2], subfiletype=1)
    assert_shows(read_image(path), RGB / 255)


@pytest.mark.parametrize(("low", "high"), [(0, 4095), (0, 65535), (31744, 35839), (200, 900)])
@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channels", [1, 3])
def test_deep_images_keep_their_contrast(tmp_path, low, high, suffix, channels):
    pixels = np.rint(low + RAMP * (high - low)).astype(np.uint16)
    cv2.imwrite(str(tmp_path / f"a.{suffix}"), np.dstack([pixels] * channels))
    assert_shows(read_image(tmp_path / f"a.{suffix}"), RAMP, 1e-3)


def test_a_hot_pixel_does_not_darken_a_12_bit_image(tmp_path):
    pixels = np.rint(RAMP * 4095).astype(np.uint16)
    pixels[0, 0] = 65535
    assert_shows(read_image(save(tmp_path / "a.png", pixels)), RAMP, 0.005)


def test_a_window_fixes_the_scale_but_spares_8_bit_files(tmp_path):
    units = np.rint(RAMP * 3000 - 1500).astype(np.int16)
    tifffile.imwrite(tmp_path / "ct.tif", units)
    expected = np.clip((units + 1000) / 1400, 0, 1)
    assert_shows(read_image(tmp_path / "ct.tif", (-1000, 400)), expected)
    assert_shows(image_from_array(units, (-1000, 400)), expected)
    assert_shows(read_image(save(tmp_path / "a.png", RGB), (-1000, 400)), RGB / 255)


@pytest.mark.parametrize(
    "array",
    [
        RGB,
        RGB / 255,
        RGB.astype(np.float32),
        RGB.astype(np.int64),
        RGB.astype(np.uint16) * 257,
        np.dstack([RGB, np.full((60, 80), 255, np.uint8)]),
        Image.fromarray(RGB),
        Image.fromarray(RGB).convert("CMYK"),
        RGB.tolist(),
    ],
)
def test_arrays_of_any_type_give_the_same_picture(array):
    assert_shows(image_from_array(array), RGB / 255)


@pytest.mark.parametrize(
    "array", [np.zeros((3, 60, 80)), np.zeros((2, 8, 8, 3)), np.zeros((0, 4)), [[np.nan, 1]], "a"]
)
def test_arrays_that_are_no_picture_are_refused(array):
    with pytest.raises(UserError):
        image_from_array(array)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_exif_rotation_is_as_a_viewer_shows_it(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / f"a.{suffix}", RGB, exif=exif)
    with path.open("rb") as file, Image.open(file) as image:
        assert_shows(read_image(path), np.asarray(ImageOps.exif_transpose(image)) / 255)


def test_dicom_rescale_window_and_monochrome1(tmp_path):
    stored = np.rint(RAMP * 4095).astype(np.uint16)
    tags = {"RescaleSlope": 1, "RescaleIntercept": -1024, "WindowWidth": 400, "bits": 12}
    normal = write_dicom(tmp_path / "a.dcm", stored, WindowCenter=40, PixelSpacing=[0.5, 2], **tags)
    expected = np.clip((stored - 1024.0 - 39.5) / 399 + 0.5, 0, 1)  # PS3.3 C.11.2.1.2.1
    assert_shows(read_image(normal), expected)
    assert_shows(read_image(normal, (-1000, 400)), np.clip((stored - 24.0) / 1400, 0, 1))
    assert read_spacing(normal) == (0.5, 2)
    twin = write_dicom(tmp_path / "IM1", 4095 - stored, "MONOCHROME1", WindowCenter=2008, **tags)
    assert_shows(read_image(twin), expected)
    assert_shows(
        read_image(write_dicom(tmp_path / "b.dcm", 4095 - stored, "MONOCHROME1")), RAMP, 1e-3
    )
    assert read_spacing(save(tmp_path / "a.png", RGB, dpi=(300, 300))) is None


def test_dicom_ybr_colour(tmp_path):
    ybr = np.asarray(Image.fromarray(RGB).convert("YCbCr"))
    assert_shows(read_image(write_dicom(tmp_path / "a.dcm", ybr, "YBR_FULL")), RGB / 255, 0.01)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (
            pydicom.uid.JPEGLosslessSV1,
            lambda x: imagecodecs.jpeg8_encode(x, lossless=True, bitspersample=16),
        ),
        (pydicom.uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    ],
)
def test_compressed_signed_dicom(tmp_path, syntax, encode):
    stored = np.rint(RAMP * 3000 - 1000).astype(np.int16)
    file = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", stored))
    file.PixelData = pydicom.encaps.encapsulate([bytes(encode(stored.view(np.uint16)))])
    file["PixelData"].VR = "OB"
    file.file_meta.TransferSyntaxUID = syntax
    file.save_as(tmp_path / "b.dcm")
    assert_shows(read_image(tmp_path / "b.dcm"), RAMP, 1e-3)


def test_pages_and_volumes_are_refused(tmp_path):
    pages = [Image.fromarray(RGB), Image.fromarray(RGB[::-1])]
    for name in ("a.tif", "a.gif", "a.png", "a.webp"):
        pages[0].save(tmp_path / name, save_all=True, append_images=pages[1:])
    stack = np.zeros((5, 8, 8), np.uint8)
    tifffile.imwrite(tmp_path / "imagej.tif", stack, imagej=True, truncate=True)
    write_dicom(tmp_path / "a.dcm", stack)
    (tmp_path / "a.nii.gz").write_bytes(b"volume")
    assert len(find_images(tmp_path)) == 7
    for path in find_images(tmp_path):
        with pytest.raises(UserError, match=f"{path.name}.*only 2D"):
            read_image(path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tif", "webp", "dcm"])
@pytest.mark.parametrize("share", [0, 0.01, 0.6])
def test_truncated_files_are_named(tmp_path, suffix, share):
    path = tmp_path / f"cut.{suffix}"
    whole = (write_dicom(path, RGB, "RGB") if suffix == "dcm" else save(path, RGB)).read_bytes()
    path.write_bytes(whole[: int(len(whole) * share)])
    with pytest.raises(UserError, match=path.name):
        read_image(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_500, 60_000])
def test_huge_files_are_refused_from_their_header(tmp_path, side):
    whole = save(tmp_path / "a.png", RGB).read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + whole[24:29]
    (tmp_path / "a.png").write_bytes(
        whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:]
    )
    with pytest.raises(UserError, match="150 megapixels"):
        read_image(tmp_path / "a.png")


def test_strays_are_ignored_and_ids_are_unique(tmp_path):
    for name in ("p1/a.png", "p2/a.PNG", "p2/b.1.jpg", "p2/c.png", "p2/c.jpg"):
        save(tmp_path / name, RGB)
    for stray in ("p1/._a.png", "__MACOSX/p1/a.png", ".cache/a.png", "Thumbs.db", "LICENSE"):
        (tmp_path / stray).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / stray).write_bytes(b"stray")
    write_dicom(tmp_path / "1.2.840.7", RGB, "RGB")
    (tmp_path / "p1/loop").symlink_to(tmp_path)
    expected = ["1.2.840.7", "p1/a", "p2/a", "b.1", "p2/c.jpg", "p2/c.png"]
    assert image_ids(find_images(tmp_path)) == expected


@pytest.mark.parametrize("stray", [1.004, -0.02, 1.2])
def test_floats_that_overshoot_keep_their_brightness(stray):
    pixels = np.random.default_rng(0).uniform(0.2, 0.8, (9, 9, 3)).astype(np.float32)
    pixels[0, 0] = stray
    np.testing.assert_array_equal(image_from_array(pixels), pixels.clip(0, 1))
    assert image_from_array(3 * np.abs(pixels)).max() == 1
