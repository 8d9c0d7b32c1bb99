"""`eval --predictions --truth`, on files as other tools save them."""

import csv

import numpy as np
import pytest
import tifffile
from PIL import Image

from hst_jax.data.class_map import ClassMap
from hst_jax.inference.marked_png import mask_png
from hst_jax.io.writing import replace_file
from tests.data.builders import write_dicom
from tests.evaluation.drawing import bar, folder_flags, save

TRUTHS = {"a": bar(0, 20), "b": bar(0, 2)}
PREDICTIONS = {"a": bar(10, 30), "b": bar(0, 2)}  # Dice 0.5 and 1


def palette_image(labels, colours):
    picture = Image.fromarray(labels)
    picture.putpalette(np.array(colours, np.uint8).tobytes())
    return picture


def test_standard_averages_images_and_pooled_sums_pixels(tmp_path, run_eval, capsys):
    flags = folder_flags(tmp_path, PREDICTIONS, TRUTHS)
    assert run_eval(*flags)["dice"] == {"mean": 0.75, "low": 0.5, "high": 1}
    pooled = run_eval(*flags, "--protocol=pooled")
    assert pooled["dice"]["mean"] == pytest.approx(120 / 220)
    assert pooled["protocol"] == "pooled"
    assert "pooled" in capsys.readouterr().out
    assert "pooled" in (tmp_path / "eval/report.html").read_text()
    with (tmp_path / "eval/per_image.csv").open() as file:
        rows = [(row["id"], float(row["dice"]), row["protocol"]) for row in csv.DictReader(file)]
    assert rows == [("a", 0.5, "pooled"), ("b", 1, "pooled")]


def test_a_missed_lesion_stays_in_every_mean(tmp_path, run_eval):
    truths = {"hit": bar(0, 9), "miss": bar(0, 9), "alarm": bar(0, 0), "none": bar(0, 0)}
    predictions = {"hit": bar(0, 9), "miss": bar(0, 0), "alarm": bar(0, 9), "none": bar(0, 0)}
    metrics = run_eval(*folder_flags(tmp_path, predictions, truths))
    assert (metrics["dice"]["mean"], metrics["hd95"]["mean"]) == pytest.approx((1 / 3, 100 / 3))
    assert metrics["empty"] == {"both_empty": 1, "missed": 1, "false_alarm": 1, "kept_empty": 0.5}


SAVED_AS = {
    "zero_one": lambda mask: ("", Image.fromarray(mask)),
    "zero_127": lambda mask: ("", Image.fromarray(mask * 127)),
    "zero_76": lambda mask: ("", Image.fromarray(mask * 76)),
    "nnunet_channel": lambda mask: ("_0000", Image.fromarray(mask)),
    "one_bit": lambda mask: ("", Image.fromarray(mask > 0)),
    "grey_map": lambda mask: ("", Image.fromarray(np.where(mask, 128, 127).astype(np.uint8))),
    "rgb_map": lambda mask: ("", Image.fromarray(mask * 100 + 80).convert("RGB")),
    "sixteen_bit_map": lambda mask: ("", Image.fromarray(mask * np.uint16(30000) + 9000)),
    "sixteen_bit_0_255": lambda mask: ("", Image.fromarray(mask * np.uint16(255))),
    "float_map": lambda mask: (".tif", Image.fromarray(mask * np.float32(0.3) + 0.4)),
    "dark_red": lambda mask: ("", Image.fromarray(np.dstack([mask * 128, 0 * mask, 0 * mask]))),
    "palette": lambda mask: ("", palette_image(mask, [(0, 0, 0), (128, 0, 0)])),
    "suffix": lambda mask: ("_mask", Image.fromarray(mask * 255)),
    "pred_suffix": lambda mask: ("_pred", Image.fromarray(mask * 255)),
}


@pytest.mark.parametrize("kind", SAVED_AS)
def test_every_way_of_saving_a_prediction_scores_the_same(tmp_path, run_eval, kind):
    saved = {name: SAVED_AS[kind](mask) for name, mask in PREDICTIONS.items()}
    files = {name + ending: picture for name, (ending, picture) in saved.items()}
    assert run_eval(*folder_flags(tmp_path, files, TRUTHS))["dice"]["mean"] == 0.75


def test_a_faint_map_among_others_is_not_taken_for_a_zero_one_mask(tmp_path, run_eval):
    maps = {"a": Image.fromarray(TRUTHS["a"] * 240 + 10), "b": Image.fromarray(TRUTHS["b"])}
    assert run_eval(*folder_flags(tmp_path, maps, TRUTHS))["empty"]["missed"] == 1


def test_logits_are_refused(tmp_path, refusal):
    logits = {f"{name}.tif": Image.fromarray(m * np.float32(9) - 4) for name, m in TRUTHS.items()}
    message = refusal("eval", *folder_flags(tmp_path, logits, TRUTHS), f"--out={tmp_path}/e")
    assert "a.tif" in message
    assert "0 to 1" in message


def test_a_mask_without_a_prediction_is_an_error_unless_asked(tmp_path, run_eval, refusal):
    flags = folder_flags(tmp_path, PREDICTIONS, {**TRUTHS, "forgotten": bar(0, 5)})
    assert "forgotten" in refusal("eval", *flags, f"--out={tmp_path}/eval")
    assert not (tmp_path / "eval").exists()
    metrics = run_eval(*flags, "--only-predicted")
    assert metrics["n"] == 2
    assert "1 of 3" in " ".join(metrics["notes"])


def test_another_size_is_an_error_unless_asked(tmp_path, run_eval, refusal):
    halved = {name: mask[::2, ::2] for name, mask in PREDICTIONS.items()}
    flags = folder_flags(tmp_path, halved, TRUTHS)
    assert "--resize" in refusal("eval", *flags, f"--out={tmp_path}/eval")
    assert run_eval(*flags, "--resize")["dice"]["mean"] == 0.75


def test_repeated_stems_pair_by_folder_and_are_never_guessed(tmp_path, run_eval, refusal):
    truths = {"p1/0": bar(0, 20), "p2/0": bar(0, 2)}
    flags = folder_flags(tmp_path, {"p1/0": bar(10, 30), "p2/0": bar(0, 2)}, truths)
    assert run_eval(*flags)["dice"]["mean"] == 0.75
    flags = folder_flags(tmp_path / "2", {"x/a": bar(0, 2), "y/a": bar(0, 9)}, {"a": bar(0, 2)})
    assert "x/a.png" in refusal("eval", *flags, f"--out={tmp_path}/eval")


def test_spacing_and_scoring_size(tmp_path, run_eval):
    flags = folder_flags(tmp_path, {"a": bar(0, 30)}, {"a": bar(0, 20)})
    assert run_eval(*flags)["hd95"]["mean"] == 10
    in_mm = run_eval(*flags, "--spacing=0.5")
    assert (in_mm["hd95"]["mean"], in_mm["unit"]) == (5, "mm")
    assert run_eval(*flags, "--size=120")["hd95"]["mean"] == 30


def test_dicom_spacing_is_used_only_if_every_image_has_it(tmp_path, run_eval):
    masks = dict.fromkeys("ab", bar(0, 30)), dict.fromkeys("ab", bar(0, 20))
    flags = [*folder_flags(tmp_path, *masks), f"--images={tmp_path}/images"]
    (tmp_path / "images").mkdir()
    write_dicom(tmp_path / "images/a.dcm", bar(0, 9), PixelSpacing=[3, 0.5])
    write_dicom(tmp_path / "images/b.dcm", bar(0, 9))
    mixed = run_eval(*flags)
    assert (mixed["hd95"]["mean"], mixed["unit"]) == (10, "px")
    assert "1 of 2 images give no spacing" in mixed["notes"][0]
    write_dicom(tmp_path / "images/b.dcm", bar(0, 9), PixelSpacing=[3, 0.25])
    known = run_eval(*flags)
    assert (known["hd95"]["mean"], known["unit"]) == ((5 + 2.5) / 2, "mm")


def test_classes_can_be_settled_by_flags(tmp_path, run_eval):
    truth = Image.fromarray(bar(0, 20) + 255 * bar(20, 30))
    flags = folder_flags(tmp_path, {"a": bar(0, 30)}, {"a": truth})
    assert run_eval(*flags, "--ignore=255")["dice"]["mean"] == 1
    assert run_eval(*flags, "--config.data.classes=nonzero")["hd95"]["mean"] == 0


def test_groups_widen_the_interval(tmp_path, run_eval):
    names = [f"{patient}{slice_}" for patient in "abcd" for slice_ in range(6)]
    predictions = {name: bar(0, 5 + 5 * "abcd".index(name[0])) for name in names}
    flags = folder_flags(tmp_path, predictions, dict.fromkeys(names, bar(0, 20)))
    grouped = run_eval(*flags, "--group-pattern=^(.)")
    assert "4 groups" in grouped["intervals"]
    assert grouped["dice"]["low"] < run_eval(*flags)["dice"]["low"] - 0.05


def test_each_of_several_classes_is_scored(tmp_path, run_eval, refusal):
    colours = [(0, 0, 0), (255, 0, 0), (0, 255, 0)]
    truth = palette_image(bar(0, 10) + 2 * bar(20, 30), colours)
    predicted = palette_image(bar(0, 10) + 2 * bar(25, 35), colours)
    flags = folder_flags(tmp_path, {"a": predicted}, {"a": truth})
    metrics = run_eval(*flags)
    assert [scores["dice"]["mean"] for scores in metrics["classes"].values()] == [1, 0.5]
    assert metrics["dice"]["mean"] == 0.75
    assert "one foreground" in refusal("eval", *flags, "--protocol=pranet", f"--out={tmp_path}/e")


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--protocol=pranett", "Did you mean 'pranet'"),
        ("--spacing=0", "positive"),
        ("--size=100000", "8192"),
        ("--tolerance=nan", "tolerance"),
        ("--group-pattern=(", "pattern"),
        ("--flips", "--flips"),
        ("--truth=nowhere", "nowhere"),
    ],
)
def test_mistakes_are_named(tmp_path, refusal, flag, expected):
    flags = folder_flags(tmp_path, PREDICTIONS, TRUTHS)
    assert expected in refusal("eval", *flags, flag, f"--out={tmp_path}/eval")


def test_a_damaged_prediction_is_named(tmp_path, refusal):
    flags = folder_flags(tmp_path, PREDICTIONS, TRUTHS)
    (tmp_path / "predictions/b.png").write_bytes(b"not a picture")
    assert "b.png" in refusal("eval", *flags, f"--out={tmp_path}/eval")


@pytest.mark.parametrize(
    ("colours", "flags"),
    [
        ([255, 0], ["--classes=255,0"]),
        ([1, 2], ["--classes=1,2"]),
        ([(255, 255, 255), (255, 0, 0)], []),
    ],
)
def test_a_background_that_is_not_black(tmp_path, run_eval, colours, flags):
    truths, predictions = (
        {name: Image.fromarray(np.array(colours, np.uint8)[mask]) for name, mask in masks.items()}
        for masks in (TRUTHS, PREDICTIONS)
    )
    folders = folder_flags(tmp_path, predictions, truths)
    assert run_eval(*folders, *flags)["dice"]["mean"] == 0.75
    for name, mask in PREDICTIONS.items():
        path = tmp_path / f"predictions/{name}.png"
        path.write_bytes(mask_png(mask, ClassMap.binary(), ""))
    assert run_eval(*folders, *flags)["dice"]["mean"] == 0.75


@pytest.mark.parametrize("flag", ["--classes=nonzero", "--ignore=2"])
def test_masks_of_several_values_score_one_against_themselves(tmp_path, run_eval, flag):
    masks = {"a": Image.fromarray(bar(0, 20) + 2 * bar(20, 30))}
    assert run_eval(*folder_flags(tmp_path, masks, masks), flag)["dice"]["mean"] == 1


def test_white_is_zero_tiffs_are_read_as_they_are_shown(tmp_path, run_eval):
    flags = folder_flags(tmp_path, {}, TRUTHS)
    (tmp_path / "predictions").mkdir()
    for name, mask in PREDICTIONS.items():
        tifffile.imwrite(
            tmp_path / f"predictions/{name}.tif", ~(255 * mask), photometric="miniswhite"
        )
    assert run_eval(*flags)["dice"]["mean"] == 0.75


@pytest.mark.parametrize("flag", ["--ignore=255", "--class-names=liver,tumour"])
def test_a_runs_mapping_survives_names_and_ignore(tmp_path, run_eval, refusal, flag):
    flags = folder_flags(tmp_path, {}, {"a": Image.fromarray(2 * bar(0, 20))})
    classes = ClassMap(("background", "one", "two"), values=(0, 1, 2))
    content = mask_png(2 * bar(10, 30), classes, "")
    replace_file(tmp_path / "predictions/a.png", content)
    scores = run_eval(*flags, flag)["classes"]
    assert [each["dice"]["mean"] for each in scores.values()] == [None, 0.5]
    assert ("tumour" in scores) == ("tumour" in flag)
    assert "3 classes" in refusal("eval", *flags, "--ignore=2", f"--out={tmp_path}/e")


@pytest.mark.parametrize(
    ("top", "names", "units"),
    [
        ("set", ["benign/a", "benign/b", "malignant/c", "malignant/d"], "4 images"),
        ("set", ["masks/p1/a", "masks/p1/b", "masks/p2/c", "masks/p3/d"], "3 groups"),
        ("CVC-ClinicDB", ["1", "2", "3", "26"], "2 groups"),
    ],
)
def test_groups_are_those_of_training(tmp_path, run_eval, top, names, units):
    masks = dict.fromkeys(names, bar(0, 20))
    assert units in run_eval(*folder_flags(tmp_path / top, masks, masks))["intervals"]


def test_names_pair_in_any_case_and_unicode_form(tmp_path, run_eval):
    flags = folder_flags(tmp_path, {"CAFE\u0301": bar(10, 30)}, {"caf\u00e9": bar(0, 20)})
    images = save(tmp_path / "imagesTs", {"Caf\u00e9_0000": bar(0, 5)})
    assert run_eval(*flags, f"--images={images}")["dice"]["mean"] == 0.5
