import io
import json

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hst_jax.config.data import DataSettings
from hst_jax.data.class_map import ClassMap
from hst_jax.data.masks import infer_classes, read_mask
from hst_jax.data.sources.synthetic import lesion
from hst_jax.errors import UserError
from hst_jax.io.names import mask_stem
from hst_jax.labels import IGNORE
from tests.data.builders import paletted, save, write_dicom

SHAPE = lesion(1)[1]
ONES = SHAPE.astype(np.uint8)
LABELS = np.zeros((64, 64), np.uint8)
LABELS[5:30, 6:40], LABELS[35:60, 20:55] = 1, 2
VOC = [(0, 0, 0), (128, 0, 0), (0, 128, 0)]


def coloured(labels, colours):
    return np.array(colours, np.uint8)[labels]


def through_jpeg(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG", quality=85)
    return np.asarray(Image.open(stream))


BINARY = {
    "0/1": ONES,
    "0/255": ONES * 255,
    "1-bit": SHAPE,
    "16-bit": ONES.astype(np.uint16) * 65535,
    "palette": paletted(ONES, VOC),
    "palette, white first": paletted(1 - ONES, [(255, 255, 255), (0, 0, 0)]),
    "palette, all black": paletted(ONES, [(0, 0, 0)] * 2),
    "RGB": coloured(ONES, [(0, 0, 0), (255, 255, 255)]),
    "RGB 0/1": coloured(ONES, [(0, 0, 0), (1, 1, 1)]),
    "dark blue": coloured(ONES, [(0, 0, 0), (0, 0, 100)]),
    "opaque alpha": coloured(ONES, [(0, 0, 0, 255), (255, 255, 255, 255)]),
    "grey and alpha": coloured(ONES, [(0, 255), (255, 255)]),
    "black on clear": coloured(ONES, [(0, 0, 0, 0), (0, 0, 0, 255)]),
    "overlay on clear": coloured(ONES, [(255, 255, 255, 0), (255, 0, 0, 100)]),
    "overlay on black": coloured(ONES, [(0, 0, 0, 255), (255, 0, 0, 100)]),
    "JPEG saved as PNG": through_jpeg(ONES * 255),
}


@pytest.mark.parametrize("kind", BINARY)
def test_binary_encodings_give_the_same_labels(tmp_path, kind):
    path = save(tmp_path / "a.png", BINARY[kind])
    assert infer_classes([path]) == ClassMap.binary()
    for classes in (None, ClassMap.binary()):
        np.testing.assert_array_equal(read_mask(path, classes), ONES, strict=True)


def test_binary_encodings_may_be_mixed_in_one_set(tmp_path):
    kinds = BINARY.keys() - {"palette", "dark blue"}  # These have other colours than red.
    paths = [save(tmp_path / f"{n}.png", BINARY[kind]) for n, kind in enumerate(kinds)]
    assert infer_classes([*paths, save(tmp_path / "empty.png", 0 * ONES)]) == ClassMap.binary()


@pytest.mark.parametrize("pixels", [SHAPE, ONES.astype(np.float32), ONES.astype(np.int64)])
def test_tiff_and_dicom_masks(tmp_path, pixels):
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="minisblack")
    np.testing.assert_array_equal(read_mask(tmp_path / "a.tif"), ONES)
    np.testing.assert_array_equal(read_mask(write_dicom(tmp_path / "a.dcm", ONES)), ONES)


def test_a_boolean_tiff_keeps_true_as_foreground(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", SHAPE)  # tifffile marks these as "white is zero"
    np.testing.assert_array_equal(read_mask(tmp_path / "a.tif"), ONES)


@pytest.mark.parametrize("colour", [(255, 255, 255), (128, 128, 128), (255, 0, 0), (0, 0, 255)])
@pytest.mark.parametrize("suffix", ["jpg", "webp"])
def test_ringing_is_cut_at_half_range(tmp_path, colour, suffix):
    path = save(tmp_path / f"a.{suffix}", coloured(ONES, [(0, 0, 0), colour]), quality=85)
    assert (np.asarray(Image.open(path)).any(axis=2) != SHAPE).sum() > 100
    assert (read_mask(path) != ONES).sum() < 20


@pytest.mark.parametrize("blur", [0.6, 1.5, 4])
def test_grey_edges_are_cut_at_half_range(tmp_path, blur):
    soft = cv2.GaussianBlur(ONES * 255, (0, 0), blur)
    np.testing.assert_array_equal(read_mask(save(tmp_path / "a.png", soft)), soft > 127)


def test_five_grey_values_and_a_blurred_speck_are_binary(tmp_path):
    halved = cv2.resize(ONES[:96, :96] * 255, (48, 48), interpolation=cv2.INTER_AREA)
    assert len(np.unique(halved)) == 5
    speck = np.zeros_like(halved)
    speck[4, 4:7] = 64, 191, 64
    paths = [save(tmp_path / f"{n}.png", m) for n, m in enumerate([halved, speck, ONES * 255])]
    assert infer_classes(paths) == ClassMap.binary()


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_photograph_among_the_masks_is_not_thresholded(tmp_path, suffix):
    photo = save(tmp_path / f"photo.{suffix}", lesion(0)[0][..., 1])
    with pytest.raises(UserError, match="photo"):
        infer_classes([save(tmp_path / "a.png", ONES * 255), photo])


def test_noise_in_an_empty_jpeg_is_no_foreground(tmp_path):
    noise = np.random.default_rng(0).integers(0, 6, (40, 40), np.uint8)
    assert not read_mask(save(tmp_path / "a.jpg", noise)).any()


@pytest.mark.parametrize(
    "encode",
    [
        lambda labels: labels,
        lambda labels: labels.astype(np.uint16) * 500,
        lambda labels: labels * 127,
        lambda labels: paletted(labels, VOC),
        lambda labels: coloured(labels, [(0, 0, 0), (0, 255, 0), (255, 0, 0)]),
        lambda labels: coloured(labels, [(255, 255, 255), (0, 255, 0), (255, 0, 0)]),
        lambda labels: Image.fromarray(coloured(labels, VOC[::2] + VOC[1:2])).quantize(),
    ],
)
def test_one_mapping_serves_files_that_lack_a_class(tmp_path, encode):
    truths = [np.where(LABELS == 1, 0, LABELS), np.where(LABELS == 2, 0, LABELS), 0 * LABELS]
    paths = [save(tmp_path / f"{n}.png", encode(truth)) for n, truth in enumerate(truths)]
    classes = ClassMap.from_json(json.loads(json.dumps(infer_classes(paths).to_json())))
    assert classes == infer_classes(paths[::-1])
    assert classes.count == 3
    for path, truth in zip(paths, truths, strict=True):
        np.testing.assert_array_equal(read_mask(path, classes), truth)


def test_palette_index_and_rgb_files_agree(tmp_path):
    forms = [paletted(LABELS, VOC), LABELS, coloured(LABELS, VOC)]
    paths = [save(tmp_path / f"{n}.png", form) for n, form in enumerate(forms)]
    classes = infer_classes(paths)
    paths.append(
        save(tmp_path / "other.png", paletted(LABELS, [(0, 0, 0), (9, 9, 200), (7, 99, 7)]))
    )
    for path in paths:
        np.testing.assert_array_equal(read_mask(path, classes), LABELS)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6, unique=True), st.integers(0, 99))
def test_any_indices_are_numbered_in_order(tmp_path_factory, indices, seed):
    values = np.array([0, *sorted(indices)], np.uint8)
    labels = np.random.default_rng(seed).permutation(np.arange(120) % len(values)).reshape(10, 12)
    path = save(tmp_path_factory.mktemp("mask") / "a.png", values[labels])
    np.testing.assert_array_equal(read_mask(path, infer_classes([path])), labels)
    np.testing.assert_array_equal(read_mask(path), values[labels])


@pytest.mark.parametrize("is_palette", [False, True])
@pytest.mark.parametrize("top", [1, 2])
def test_255_beside_indices_must_be_settled(tmp_path, is_palette, top):
    labels = np.minimum(LABELS, top)
    labels[:3] = 255
    colours = VOC + [(0, 0, 0)] * 252 + [(224, 224, 192)]
    path = save(tmp_path / "a.png", paletted(labels, colours) if is_palette else labels)
    with pytest.raises(UserError, match=r"data\.ignore=255"):
        infer_classes([path])
    names = ("liver", "tumour")[:top]
    classes = infer_classes([path], DataSettings(ignore=(255,), class_names=names))
    assert classes.names == ("background", *names)
    np.testing.assert_array_equal(read_mask(path, classes), labels)
    assert (read_mask(path, classes)[:3] == IGNORE).all()


def test_an_outline_could_be_a_class_or_blur(tmp_path):
    outlined = np.where(SHAPE, 255, cv2.dilate(ONES, np.ones((3, 3))) * 128).astype(np.uint8)
    path = save(tmp_path / "a.png", outlined)
    with pytest.raises(UserError, match=r"(?s)classes or blur.*data\.classes.*0,128,255"):
        infer_classes([path])
    for setting, expected in [
        ((0, 128, 255), (outlined + 1.0) // 128),
        (("binary",), outlined > 127),
        (("nonzero",), outlined > 0),
    ]:
        classes = infer_classes([path], DataSettings(classes=setting))
        np.testing.assert_array_equal(read_mask(path, classes), expected)


@pytest.mark.parametrize("values", [(0, 128, 255), ((0, 0, 0), (255, 0, 0), (0, 255, 0))])
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_blurred_classes_are_asked_for_and_then_read(tmp_path, values, suffix):
    pixels = coloured(LABELS, values)
    path = save(tmp_path / f"a.{suffix}", cv2.GaussianBlur(pixels, (0, 0), 0.7))
    with pytest.raises(UserError, match=r"data\.classes"):
        infer_classes([path])
    labels = read_mask(path, infer_classes([path], DataSettings(classes=values)))
    assert (labels != LABELS).mean() < 0.03
    assert not (labels[33:] == 1).any(), "the edge of class 2 was taken for class 1"


@pytest.mark.parametrize(
    ("classes", "pixels"),
    [
        (ClassMap.binary(), LABELS),
        (ClassMap(("a", "b"), values=(0, 1)), LABELS),
        (ClassMap(("a", "b"), values=(0, 255)), ONES),
        (ClassMap(("a", "b", "c"), values=(0, 100, 255)), LABELS * 100),
    ],
)
def test_a_value_outside_the_mapping_is_an_error(tmp_path, classes, pixels):
    with pytest.raises(UserError, match=r"a\.png holds"):
        read_mask(save(tmp_path / "a.png", pixels), classes)


@pytest.mark.parametrize(
    "name",
    ["a7.png", "a7_mask.png", "a7_Segmentation.png", "a7-GT.tif", "mask_a7.png", "a7.jpg.png"],
)
def test_mask_stems(name):
    assert mask_stem(name) == "a7"


@pytest.mark.parametrize(
    "keys",
    [
        {"window": (400, -1000)},
        {"window": (40,)},
        {"classes": ("liver", "tumour")},
        {"classes": (0, 1, 1)},
        {"fold": 5, "folds": 5},
        {"group_pattern": "("},
        {"source": "kvasr"},
        {"test_share": 10},
    ],
)
def test_wrong_settings_name_their_key(keys):
    with pytest.raises(UserError, match=f"data.{next(iter(keys))}"):
        DataSettings(**keys)


@pytest.mark.parametrize("others", [[(255, 0, 0), (0, 255, 0)], [(255, 0, 0), (128, 0, 0)]])
def test_one_class_a_file_in_white_and_several_colours_is_not_binary(tmp_path, others):
    masks = [coloured(ONES, [(0, 0, 0), colour]) for colour in [(255, 255, 255), *others]]
    paths = [save(tmp_path / f"{n}.png", mask) for n, mask in enumerate(masks)]
    classes = infer_classes(paths)
    assert sorted(read_mask(path, classes).max() for path in paths) == [1, 2, 3]
