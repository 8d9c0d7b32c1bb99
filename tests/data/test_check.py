import json
import shlex
import shutil

import cv2
import numpy as np
from PIL import Image

from hst_jax.cli import main
from tests.data.builders import pair, save, write_pairs


def check(root, out, *options):
    status = main(["check", f"--data={root}", f"--out={out}", *options])
    return status, json.loads((out / "check.json").read_text())


def test_the_report_and_the_contact_sheet(tmp_path):
    root = write_pairs(tmp_path / "data", names=[f"p{n // 2}_{n}" for n in range(12)])
    for folder in ("images", "masks"):
        shutil.copy(root / folder / "p0_0.png", root / folder / "p9_copy.png")
    save(root / "images/p9_lone.png", pair(50)[0])
    save(root / "masks/p1_2.png", 0 * pair(2)[1])
    status, report = check(root, tmp_path / "out", r"--config.data.group_pattern=^(p\d)_")
    assert (status, report["problems"]) == (0, [])
    assert (report["pairs"], report["groups"], report["sizes"]) == (13, 7, {"48x40": 13})
    assert (report["duplicates"], report["near_duplicates"]) == ([["p0_0", "p9_copy"]], [])
    assert (report["unpaired"], report["empty_masks"]) == (["p9_lone"], ["p1_2"])
    masks = np.array([Image.open(path) for path in (root / "masks").iterdir()])
    assert report["classes"]["foreground"] == {"share": (masks > 0).mean(), "images": 12}
    assert np.asarray(Image.open(tmp_path / "out/contact_sheet.png")).std() > 10


def test_problems_are_written_and_fail_the_command(tmp_path, capsys):
    root = write_pairs(tmp_path / "data")
    (root / "images/3.png").write_bytes(b"")
    status, report = check(root, tmp_path / "out")
    assert (status, len(report["problems"])) == (1, 1)
    assert "3.png is an empty file" in capsys.readouterr().err


def test_the_suggested_classes_can_be_pasted(tmp_path, capsys):
    root = write_pairs(tmp_path / "data", mask="")
    mask = np.zeros((40, 48, 3), np.uint8)
    mask[4:16, :, 0] = mask[24:36, :, 1] = 255
    for number in range(12):
        save(root / f"masks/{number}.png", cv2.GaussianBlur(mask, (0, 0), 1))
    assert check(root, tmp_path / "out")[0] == 1
    suggestion = shlex.split(capsys.readouterr().err.splitlines()[1])[-1]
    status, report = check(root, tmp_path / "out", suggestion)
    assert (status, list(report["classes"])) == (0, ["background", "class_00ff00", "class_ff0000"])


def test_a_few_pairs_can_be_checked_though_not_split(tmp_path):
    status, report = check(write_pairs(tmp_path / "data", names="ab"), tmp_path / "out")
    assert (status, report["splits"]) == (0, None)
    assert "too few" in report["notes"][0]


def test_the_default_output_is_never_among_the_input(tmp_path, monkeypatch):
    before = set(write_pairs(tmp_path).rglob("*"))
    monkeypatch.chdir(tmp_path)
    assert main(["check", "--data=."]) == 0
    assert set(tmp_path.rglob("*")) == before
