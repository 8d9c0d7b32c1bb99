import numpy as np
import pytest

from hst_jax.config.plan import STANDARD, Plan
from hst_jax.data import working
from hst_jax.inference import spilling
from hst_jax.io.scans import scan_from_array
from tests.inference.stored import photograph


@pytest.mark.parametrize("channels", [[0, 1, 2], [1, 1, 1], 0])
def test_an_image_at_its_own_size_keeps_its_levels(channels):
    pixels = photograph(0)[..., channels]
    levels = working.working_levels(scan_from_array(pixels), Plan(shape=(8, 8), crops=True))[0]
    expected = pixels if channels == [0, 1, 2] else np.atleast_3d(pixels)[..., :1] * np.uint16(257)
    np.testing.assert_array_equal(levels, expected, strict=True)


def test_levels_made_in_bands_and_spilled_are_the_same(monkeypatch):
    scan, plan = scan_from_array(photograph(0)), Plan((STANDARD,) * 3, (8, 8), crops=True)
    whole = working.working_levels(scan, plan)
    monkeypatch.setattr(working, "_BAND_PIXELS", 400)
    monkeypatch.setattr(spilling, "_HELD_BYTES", 0)
    mapped = spilling.spilled(working.working_levels(scan, plan))
    spilling.let_go(mapped)
    assert isinstance(mapped, np.memmap)
    np.testing.assert_array_equal(mapped, whole)
