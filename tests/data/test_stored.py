"""What a run of version 0.1.0 stored of its data still serves."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hst_jax.config.data import DataSettings
from hst_jax.data.dataset import load_labelled, load_stored, seen_before
from hst_jax.data.patients import known_patients
from hst_jax.data.sources.synthetic import lesion
from hst_jax.errors import UserError
from tests.data.builders import ids, load, save, write_pairs

STORED = json.loads(Path(__file__).with_name("stored_by_0.1.0.json").read_text())
SPLITS, DATA = STORED["splits"], STORED["data"]
NAMES = [f"patient{number // 3}_slice{number % 3}" for number in range(12)]


def write(root, name, number, change=lambda image: image):
    side = 48 if number % 2 else 120
    for folder, pixels in zip(("images", "masks"), lesion(number), strict=True):
        save(root / folder / f"{name}.bmp", change(Image.fromarray(pixels).resize((side, side))))


@pytest.fixture
def own(tmp_path):
    for number, name in enumerate(NAMES):
        write(tmp_path / "own", name, number)
    return tmp_path / "own"


def stored(root, classes=None):
    return load_stored(DataSettings(root=str(root)), classes, SPLITS, DATA["fingerprint"])


def test_its_split_is_kept_though_another_would_be_drawn(own):
    fresh = load(own)
    assert ids(fresh) != SPLITS
    for classes in (None, fresh.classes):
        dataset = stored(own, classes)
        assert ids(dataset) == SPLITS
        assert dataset.notes[0].startswith("Leak: 1 of 1 test images share a group (file name)")


def test_what_changed_is_named(own):
    write(own, NAMES[0], 30)
    with pytest.raises(UserError, match="an image or a mask is not"):
        stored(own)
    write(own, "extra", 31)
    with pytest.raises(UserError, match="new: extra"):
        stored(own)
    for path in own.glob(f"*/{NAMES[1]}.bmp"):
        path.unlink()
    with pytest.raises(UserError, match=f"gone: {NAMES[1]}"):
        stored(own)


def test_its_images_and_patients_are_known_again(own, tmp_path):
    for number, name in enumerate(NAMES):
        write(tmp_path / "other", f"copy{number}", number, lambda image: image.rotate(4, 2))
        write(tmp_path / "other", f"{name.replace('t3', 't33')}9", 50 + number)
    other = load_labelled(DataSettings(root=str(tmp_path / "other")), stored(own).classes)
    copies = [f"copy{n}" for n, name in enumerate(NAMES) if name not in SPLITS["test"]]
    assert seen_before(other, DATA["signatures"]) == sorted(copies)
    assert known_patients(other, DATA, DataSettings()) == [f"{name}9" for name in NAMES[:9]]


def test_a_run_without_weights_keeps_classes_that_would_now_be_read_otherwise(tmp_path):
    write_pairs(tmp_path, mask="")
    mask = np.pad(np.ones((20, 28), np.uint8), 10, constant_values=2)
    for name in range(12):
        save(tmp_path / f"masks/{name}.png", mask)
    former = load(tmp_path, classes=(1, 2))
    assert load(tmp_path).classes.values == (2, 1)
    again = load_stored(DataSettings(root=str(tmp_path)), None, ids(former), former.fingerprint)
    assert again.classes.values == (1, 2)
