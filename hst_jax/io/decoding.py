"""From a file to its pixels. The content decides the format, not the suffix."""

import contextlib
import logging
import mimetypes
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image, UnidentifiedImageError

from hst_jax.errors import UserError
from hst_jax.io.dicom import decode_dicom
from hst_jax.io.names import has_volume_suffix
from hst_jax.io.raster import Raster, check_extent, not_flat, split_channels, too_large

_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "GIF", "JPEG2000", "PPM")
_PNG_DEPTH_BYTE = 24
# A decoder's failure does not tell a broken file from a sound one of a kind that it lacks.
_REMEDY = "If another program opens it, save it from there as PNG or TIFF. If not, copy it again."

# Our own limit applies, and an unreadable file gets our own message.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def decode(path: str | os.PathLike[str]) -> Raster:
    path = Path(path)
    if has_volume_suffix(path):
        raise not_flat(path, "is a volume of many slices")
    with decoding(path):
        head = _head(path)
        if is_dicom(path, head):
            return decode_dicom(path)
        return _decode_tiff(path) if head[:4] in _TIFF_MARKS else _decode_picture(path, head)


@contextlib.contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Word a decoder's failure for the user."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise too_large(path) from None
    except UnidentifiedImageError:
        if (mimetypes.guess_type(path.name)[0] or "").startswith("video/"):
            raise not_flat(path, "is a video of many frames") from None
        raise UserError(
            f"{path} is no 2D PNG, JPEG, BMP, TIFF, WebP, GIF or DICOM that can be read. {_REMEDY}"
        ) from None
    except Exception as error:  # Each codec has exceptions of its own.
        cause = " ".join(str(error).split())
        raise UserError(f"{path} cannot be decoded ({cause}). {_REMEDY}") from None


def is_dicom(path: Path, head: bytes | None = None) -> bool:
    head = _head(path) if head is None else head
    has_no_preamble = path.suffix.lower() == ".dcm" and head[:2] in (b"\x02\0", b"\x08\0")
    return head[128:132] == b"DICM" or has_no_preamble


def is_tiff(path: Path) -> bool:
    return _head(path)[:4] in _TIFF_MARKS


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            head = file.read(132)
    except OSError as error:
        raise UserError(f"{path} cannot be opened: {error.strerror}.") from None
    if not head:
        raise UserError(f"{path} is an empty file. Copy it again, or remove it.")
    return head


def _decode_picture(path: Path, head: bytes) -> Raster:
    with Image.open(path, formats=_PILLOW_FORMATS) as image:
        # A camera's MPO is a JPEG with previews appended.
        frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        check_extent(path, image.height, image.width, frames)
        image.load()
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        lossy = image.format in ("JPEG", "MPO") or (image.format == "WEBP" and _is_lossy_webp(path))
        if image.mode == "P":
            palette = np.zeros((256, 3), np.uint8)
            entries = np.reshape(image.getpalette("RGB") or [], (-1, 3))
            palette[: len(entries)] = entries
            has_alpha = image.has_transparency_data
            alpha = np.asarray(image.convert("RGBA").getchannel("A")) if has_alpha else None
            return Raster(np.asarray(image), palette, alpha, orientation=orientation)
        if image.format == "PNG" and head[_PNG_DEPTH_BYTE] == 16 and image.mode != "I;16":
            image.close()  # Pillow has dropped the low byte, so its copy is freed.
            pixels = imagecodecs.png_decode(path.read_bytes())
        elif image.mode in ("1", "CMYK", "YCbCr"):
            pixels = np.asarray(image.convert("L" if image.mode == "1" else "RGB"))
        else:
            pixels = _in_strips(image)
    return Raster(**split_channels(pixels), orientation=orientation, lossy=lossy)


def _in_strips(image: Image.Image) -> np.ndarray:
    """np.asarray would hold the pixels twice more."""
    first, step = np.asarray(image.crop((0, 0, 1, 1))), max(2**20 // image.width, 1)
    pixels = np.empty((image.height, image.width, *first.shape[2:]), first.dtype)
    for top in range(0, image.height, step):
        pixels[top : top + step] = image.crop((0, top, image.width, min(top + step, image.height)))
    return pixels


def _is_lossy_webp(path: Path) -> bool:
    return b"VP8L" not in path.read_bytes()


def tiff_planes(tiff: tifffile.TiffFile) -> tuple[list[tifffile.TiffPage], int]:
    """The pages, and a count of planes that is 1 for a picture of up to four channels."""
    # Thumbnails, pyramid levels and transparency masks are not pages, wherever they stand.
    pages = [each.aspage() for each in tiff.pages]
    pages = [each for each in pages if not (each.is_reduced or each.is_mask)] or pages[:1]
    page = pages[0]
    # ImageJ stacks may have a single header.
    sizes = (series.size for series in tiff.series if series.keyframe.offset == page.offset)
    channels = page.samplesperpixel if page.samplesperpixel > 4 else 1
    return pages, max(len(pages), max(sizes, default=0) // page.size, page.imagedepth, channels)


def _decode_tiff(path: Path) -> Raster:
    kinds = tifffile.PHOTOMETRIC
    with tifffile.TiffFile(path) as tiff:
        (page, *_), frames = tiff_planes(tiff)
        check_extent(path, page.imagelength, page.imagewidth, frames)
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        if max(ends) > tiff.filehandle.size:
            raise EOFError("the file is truncated")
        pixels = page.asarray()
        if page.axes.startswith("S"):
            pixels = np.moveaxis(pixels, 0, -1)
        orientation = int(page.tags.valueof("Orientation", 1))
        lossy = page.compression in (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG)
        if page.photometric == kinds.PALETTE and page.colormap is not None:
            colours = page.colormap.T
            palette = (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
            indices = split_channels(pixels)["pixels"]
            indices = indices.astype(np.uint8) if indices.dtype == bool else indices
            return Raster(indices, palette, orientation=orientation)
    if pixels.dtype.kind == "c":
        raise UserError(f"{path} holds complex numbers. Save their magnitude.")
    is_bilevel = pixels.dtype == bool
    if page.bitspersample < 8:
        pixels = pixels.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
    if page.photometric == kinds.SEPARATED:
        light = 1 - pixels.astype(np.float32) / np.iinfo(pixels.dtype).max
        pixels = np.rint(255 * light[..., :3] * light[..., 3:4]).astype(np.uint8)
    elif page.photometric == kinds.YCBCR and not lossy:
        ycbcr = Image.frombytes("YCbCr", pixels.shape[1::-1], pixels.tobytes())
        pixels = np.asarray(ycbcr.convert("RGB"))
    elif page.photometric not in (kinds.MINISWHITE, kinds.MINISBLACK, kinds.RGB, kinds.YCBCR):
        raise UserError(f"{path} is neither grey, RGB, palette nor CMYK. Export it as RGB.")
    # CVC-ClinicDB's colour TIFFs call themselves grey, so three samples are always RGB.
    # tifffile marks a boolean array as "white is zero", though its writer means True as white.
    inverted = page.photometric == kinds.MINISWHITE and not (is_bilevel and page.is_shaped)
    if page.extrasamples:
        has_alpha = page.extrasamples[-1] != tifffile.EXTRASAMPLE.UNSPECIFIED
    else:  # OpenCV writes RGBA without the tag.
        has_alpha = page.photometric == kinds.RGB
    fields = split_channels(pixels, has_alpha)
    return Raster(**fields, orientation=orientation, lossy=lossy, inverted=inverted)
