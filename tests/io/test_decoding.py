"""What a file's header says of its channels and pages, and files that are not read."""

import cv2
import numpy as np
import pytest
import tifffile

from hst_jax.data.masks import read_mask
from hst_jax.errors import UserError
from hst_jax.io.images import read_image
from tests.io.arrays import image_from_array

LEVELS = np.random.default_rng(0).integers(0, 256, (20, 30, 4), np.uint8)
LEVELS[0, 0], LEVELS[0, 1] = 0, 255


def write(path, pixels, extra, **options):
    count = pixels.shape[0 if options.get("planarconfig") == "separate" else 2]
    photometric = "rgb" if count == 4 else "minisblack"
    options.setdefault("planarconfig", "contig")
    tifffile.imwrite(path, pixels, photometric=photometric, extrasamples=[extra], **options)
    return path


def test_a_faint_second_channel_is_green_on_its_own_scale(tmp_path):
    pixels = LEVELS[..., :2] * np.array([200, 2], np.uint16)
    expected = LEVELS[..., :3] / 255 * [1, 1, 0]
    planes = np.moveaxis(pixels, 2, 0)
    for image in (
        read_image(write(tmp_path / "a.tif", pixels, "unspecified")),
        read_image(write(tmp_path / "b.tif", planes, "unspecified", planarconfig="separate")),
        image_from_array(pixels),
    ):
        np.testing.assert_allclose(image, expected, atol=1e-6)


def test_a_fourth_channel_shows_in_grey(tmp_path):
    expected = (2.0 * LEVELS[..., :3] + LEVELS[..., 3:]) / 3 / 255
    image = read_image(write(tmp_path / "a.tif", LEVELS, "unspecified"))
    np.testing.assert_allclose(image, expected, atol=1e-6)
    np.testing.assert_allclose(image_from_array(LEVELS * np.uint16(16)), expected, atol=1e-6)


def test_alpha_and_padding_are_dropped(tmp_path):
    padded = np.dstack([LEVELS[..., :3], np.full((20, 30), 255, np.uint8)])
    cv2.imwrite(str(tmp_path / "c.tif"), LEVELS[..., [2, 1, 0, 3]])
    write(tmp_path / "a.tif", LEVELS, "unassalpha")
    write(tmp_path / "b.tif", padded, "unspecified")
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(read_image(path), LEVELS[..., :3] / 255, atol=1e-6)
    np.testing.assert_allclose(image_from_array(padded / 255), LEVELS[..., :3] / 255, atol=1e-6)


def test_a_masks_second_channel_is_never_lost(tmp_path):
    first, second = np.zeros((2, 20, 30), np.uint8)
    first[4:9, 4:9] = second[12:17, 12:17] = 1
    one_hot = write(tmp_path / "a.tif", np.dstack([1 - second, second]), "unspecified")
    np.testing.assert_array_equal(read_mask(one_hot), second)
    with pytest.raises(UserError, match="several channels"):
        read_mask(write(tmp_path / "b.tif", np.dstack([first, second]), "unspecified"))


def test_a_thumbnail_may_come_first(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(LEVELS[::2, ::2, :3], subfiletype=1, metadata=None)
        writer.write(LEVELS[..., :3], metadata=None)
    np.testing.assert_allclose(read_image(tmp_path / "a.tif"), LEVELS[..., :3] / 255, atol=1e-6)


def test_a_window_applies_to_floats_near_the_unit_range(tmp_path):
    values = (LEVELS[..., 0] / 255).astype(np.float32)
    tifffile.imwrite(tmp_path / "a.tif", values)
    for image in (read_image(tmp_path / "a.tif", (-1, 3)), image_from_array(values, (-1, 3))):
        np.testing.assert_allclose(image[..., 0], (values + 1) / 4, atol=1e-6)


def test_sound_files_that_are_not_read_are_not_called_damaged(tmp_path):
    video = cv2.VideoWriter(str(tmp_path / "a.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 5, (30, 20))
    video.write(np.ascontiguousarray(LEVELS[..., :3]))
    video.release()
    np.save(tmp_path / "a.npy", LEVELS)
    cv2.imwrite(str(tmp_path / "a.ras"), LEVELS[..., :3])
    for name, said in {"a.avi": "video", "a.npy": "save it", "a.ras": "save it"}.items():
        with pytest.raises(UserError, match=said) as error:
            read_image(tmp_path / name)
        assert "damaged" not in str(error.value).replace(str(tmp_path), "")
