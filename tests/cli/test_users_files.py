"""No command replaces a user's work, or tells more than it must."""

import json
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from hst_jax.cli import main
from hst_jax.errors import UserError
from hst_jax.inference.outputs import predict_files
from hst_jax.inference.segmenter import Segmenter
from hst_jax.io.output_folder import EARLIER, LEDGER
from tests.evaluation.drawing import bar, folder_flags
from tests.evaluation.stored_runs import labelled
from tests.evaluation.test_runs import make_run
from tests.inference.stored import THREE_CLASSES, random_weights, weights_file

MASKS = {"a": bar(0, 20)}


@pytest.fixture(scope="module")
def model():
    return Segmenter([random_weights()])


@pytest.fixture
def images(tmp_path):
    return labelled(tmp_path / "data", range(3)) / "images"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def resave(path, flip=False, drop=""):
    """As an editor that keeps text chunks would."""
    with Image.open(path) as picture:
        pixels, chunks = np.array(picture), PngImagePlugin.PngInfo()
        for key in picture.text.keys() - {drop}:
            chunks.add_text(key, picture.text[key])
    pixels[0, 0] ^= 255 * flip
    Image.fromarray(pixels).save(path, pnginfo=chunks)


@pytest.mark.parametrize(("command", "name"), [("eval", "report.html"), ("check", "check.json")])
def test_own_files_are_refused_and_unrecorded_outputs_replaced(tmp_path, images, command, name):
    out = tmp_path / "out"
    flags = folder_flags(tmp_path, MASKS, MASKS) if command == "eval" else [f"--data={images}/.."]
    arguments = [command, *flags, f"--out={out}"]
    assert main(arguments) == 0
    (out / name).write_text((out / name).read_text() + "my remark")
    before = contents(out)
    assert main(arguments) == 1
    assert contents(out) == before

    (out / LEDGER).unlink()  # as version 0.1.0 left the folder
    assert main(arguments) == 0
    assert (out / EARLIER / "copy-1" / name).read_text().endswith("my remark")
    (out / LEDGER).unlink()
    (out / name).write_text("all my own")
    assert main(arguments) == 1


def test_export_keeps_a_runs_config_and_holds_no_folder(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    flags = ["export", f"--workdir={weights_file(tmp_path)}", "--format=stablehlo"]
    assert main([*flags, f"--out={tmp_path}/config.json"]) == 1
    assert (tmp_path / "config.json").read_text() == "{}"
    assert main([*flags, f"--out={tmp_path}/model"]) == 0
    content = (tmp_path / "model").read_bytes()
    assert b"unet.py" in content
    assert b"/unet.py" not in content


@pytest.mark.parametrize("released", [False, True])
def test_a_corrected_mask_is_kept(model, images, tmp_path, released):
    out = tmp_path / "out"
    predict_files(model, images, out)

    def as_released():
        if released:
            (out / LEDGER).unlink()
            for path in out.glob("*.png"):
                resave(path, drop="hst-jax pixels")

    as_released()
    assert len(predict_files(model, images, out).rows) == 3
    as_released()
    resave(out / "i1.png", flip=True)
    before = contents(out)
    with pytest.raises(UserError, match=r"Would replace.*i1\.png\.\n"):
        predict_files(model, images, out)
    assert contents(out) == before


def test_only_another_models_extras_go(model, images, tmp_path):
    out, other = tmp_path / "out", Segmenter([random_weights(classes=THREE_CLASSES)])
    predict_files(other, images, out, extras=["overlays", "probabilities"])
    predict_files(model, images / "i0.png", out, extras=["probabilities"])
    predict_files(model, images / "i0.png", out)
    assert sorted(out.rglob("i0.png")) == [out / "i0.png", out / "probabilities/i0.png"]
    assert len(list(out.rglob("i1.png"))) == 5


def test_untouched_predictions_are_no_truth_until_accepted(model, images, tmp_path, capsys):
    predict_files(model, images, tmp_path / "out")
    masks = images.parent / "masks"
    for name in ("i0.png", "i1.png"):
        shutil.copy(tmp_path / "out" / name, masks)
    resave(masks / "i0.png", flip=True)
    pixels = np.array(Image.open(masks / "i1.png"))
    commands = [
        ["check", f"--data={images.parent}", f"--out={tmp_path}/check"],
        ["eval", f"--predictions={tmp_path}/out", f"--truth={masks}", f"--out={tmp_path}/eval"],
    ]
    for command in commands:
        assert main(command) == 1
        message = capsys.readouterr().err
        assert f"There are 1: {masks}/i1.png" in message
    assert main(shlex.split(message.rpartition("hst-jax ")[2])) == 0
    assert [main(command) for command in commands] == [0, 0]
    np.testing.assert_array_equal(Image.open(masks / "i1.png"), pixels)


@pytest.mark.full
def test_no_output_holds_the_folders_above(tmp_path):
    home = tmp_path / "Jane Doe"
    run, out = make_run(home), tmp_path / "out"
    (run / "history.jsonl").unlink()  # for the note that names an unfinished run
    test = home / "data/test"
    for command in [
        ["eval", f"--workdir={run}", f"--data={test}", f"--out={out}/run"],
        ["predict", f"--workdir={run}", f"--images={test}/images", f"--out={out}/masks"],
        ["eval", f"--predictions={out}/masks", f"--truth={test}/masks", f"--out={out}/eval"],
    ]:
        assert main(command) == 0
    (test / "masks/i5.png").write_bytes(b"")
    assert main(["check", f"--data={test}", f"--out={out}/check"]) == 1
    assert json.loads((out / "check/check.json").read_text())["problems"][0].startswith("masks/i5")
    for path, content in contents(out).items():
        assert b"Jane Doe" not in content, path
        assert tmp_path.name.encode() not in content, path


def test_escape_codes_in_names_are_spelt_out(tmp_path, capsys):
    flags = folder_flags(
        tmp_path, MASKS | {"spare\x1b[2J": bar(0, 5)}, MASKS | {"b\x1b[2J": bar(0, 5)}
    )
    assert main(["eval", *flags, f"--out={tmp_path}/e"]) == 1
    assert main(["eval", *flags, f"--out={tmp_path}/e", "--only-predicted"]) == 0
    assert main(["compare", f"{tmp_path}/e", f"{tmp_path}/e"]) == 0
    printed = "".join(capsys.readouterr())
    assert "\x1b" not in printed
    assert printed.count(r"\x1b") >= 3
