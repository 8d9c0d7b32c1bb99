import tracemalloc

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from hst_jax.config.plan import STANDARD, Plan
from hst_jax.data import working
from hst_jax.data.working import working_levels
from hst_jax.errors import UserError
from hst_jax.io.images import as_fractions
from hst_jax.io.scans import read_scan, scan_from_array

RANDOM = np.random.default_rng(0)
RGB = RANDOM.integers(256, size=(60, 60, 3), dtype=np.uint8)
VOLUME = RANDOM.normal(300, 40, (6, 20, 30))


def resized(pixels, shape):
    return as_fractions(working_levels(scan_from_array(pixels), Plan(shape=shape))[0])


def fractions(values, *rules, spacing=None, **keys):
    plan = Plan(intensity=rules, shape=(8, 8), crops=True, **keys)
    scan = scan_from_array(values, volume=True, spacing=spacing)
    return as_fractions(working_levels(scan, plan))


@given(st.integers(1, 90), st.integers(1, 90), st.integers(8, 64), st.integers(8, 64))
def test_resizing_keeps_range_and_mean(height, width, rows, columns):
    image = 0.4 + 0.2 * np.random.default_rng(0).random((height, width, 3))
    small = resized(image, (rows, columns))
    assert small.shape == (rows, columns, 3)
    assert abs(small.mean() - image.mean()) < 0.01
    assert image.min() - 0.002 <= small.min() <= small.max() <= image.max() + 0.002


@pytest.mark.parametrize("band", [2**24, 500])
def test_shrinking_averages_and_does_not_alias(monkeypatch, band):
    monkeypatch.setattr(working, "_BAND_PIXELS", band)
    expected = RGB.reshape(20, 3, 20, 3, 3).mean((1, 3)) / 255
    np.testing.assert_allclose(resized(RGB, (20, 20)), expected, atol=0.002)


@given(st.floats(0.01, 5000), st.floats(0, 1000))
def test_a_volume_is_standardised_as_a_whole_whatever_its_scale(gain, offset):
    graded = VOLUME + 20 * np.arange(6)[:, None, None]
    expected = (0.5 + (graded - graded.mean()) / graded.std() / 8).clip(0, 1)
    found = fractions(gain * (graded + offset), STANDARD)
    np.testing.assert_allclose(found[..., 0], expected, atol=1e-4)


def test_a_blanked_surround_does_not_change_the_standardised_values():
    padded = fractions(np.pad(VOLUME, 10), STANDARD)[10:-10, 10:-10, 10:-10]
    np.testing.assert_allclose(padded, fractions(VOLUME, STANDARD), atol=1e-4)


def test_each_channel_follows_its_own_rule():
    found = fractions(np.stack([VOLUME, VOLUME], -1), (200, 400), (0, 1000))
    np.testing.assert_allclose(found[..., 0], ((VOLUME - 200) / 200).clip(0, 1), atol=1e-4)
    np.testing.assert_allclose(found[..., 1], VOLUME / 1000, atol=1e-4)
    with pytest.raises(UserError, match=r"has 1 channel.*takes 2"):
        fractions(VOLUME, STANDARD, STANDARD)
    with pytest.raises(UserError, match=r"plan\.intensity=standard,standard"):
        fractions(np.stack([VOLUME, VOLUME], -1))


def test_slices_are_resampled_to_the_plans_spacing_along_its_axis():
    scan = scan_from_array(VOLUME, volume=True, spacing=(4, 1, 0.5))
    plan = Plan((STANDARD,), (8, 8), crops=True, spacing=(2, 2), zoom=0.1, axis=2)
    assert working_levels(scan, plan).shape == (30, 12, 10, 1)
    in_microns = scan_from_array(VOLUME, volume=True, spacing=(4000, 1000, 500))
    with pytest.raises(UserError, match="is in mm"):
        working_levels(in_microns, plan)


@pytest.mark.parametrize("channels", [1, 2, 3])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_a_deep_picture_is_never_floats_as_a_whole(tmp_path, monkeypatch, channels, orientation):
    pixels = RANDOM.integers(2000, size=(1500, 2000, channels), dtype=np.uint16)
    pixels[:500] += 2000  # so that a band's own range is not the picture's
    tags = [("Orientation", "H", 1, orientation)]
    kind = {"photometric": "rgb" if channels == 3 else "minisblack", "planarconfig": "contig"}
    tifffile.imwrite(tmp_path / "a.tif", pixels.squeeze(), extratags=tags, **kind)
    scan, plan = read_scan(tmp_path / "a.tif"), Plan(shape=(20, 20))
    whole = working_levels(scan, plan)

    monkeypatch.setattr(working, "_BAND_PIXELS", 2**15)
    tracemalloc.start()
    in_bands = working_levels(scan, plan)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(as_fractions(in_bands), as_fractions(whole), atol=1.01 / 255)
    assert peak < 3 * pixels.size  # float32 takes four bytes
