import numpy as np
from scipy import ndimage

from hst_jax.io import overlay


def test_an_overlay_in_bands_is_each_class_painted_whole(monkeypatch):
    monkeypatch.setattr(overlay, "_PIXELS_AT_ONCE", 1)
    random = np.random.default_rng(0)
    labels = ndimage.gaussian_filter(random.normal(size=(3, 500, 60)), (0, 6, 6)).argmax(0)
    expected = picture = random.integers(256, size=(500, 60, 3), dtype=np.uint8)
    for label in (1, 2):
        expected = overlay.paint(expected, labels == label, overlay.class_colours(3)[label])
    for image in (picture, picture / 255):
        np.testing.assert_allclose(
            overlay.overlay(image, np.uint8(labels)), np.int16(expected), atol=1
        )
