"""The manual's links lead somewhere, its keys and flags exist, and its jobs run as written."""

import argparse
import glob
import importlib
import re
import shlex
import shutil
from pathlib import Path

import cv2
import pytest

import hst_jax
from hst_jax import cli
from hst_jax.config.presets import MODELS
from hst_jax.config.settings import flatten
from tests.data import shapes_to_learn
from tests.environments import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# In the order in which one uses another's runs. Scaling needs other machines.
JOBS = ("images", "volumes", "papers", "cross-validation", "deploying")
FEWER = {"folds=5": "folds=2", " in 0 1 2;": " in 0 1;", "seeds=0,1,2": "seeds=0,1"}
BENCHMARK_PAGES = ("CHANGELOG", "gpu-check", "performance", "results")  # with flags of their own


def blocks(page, language=""):
    found = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())
    return [text for kind, text in found if kind == language]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_keys_exist():
    keys = {key for m in MODELS for key in flatten(hst_jax.get_config(f"kvasir:{m}").to_dict())}
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    text = "\n".join(page.read_text() for page in PAGES)
    named = set(re.findall(rf"(?:`|--config\.)((?:{sections})\.\w+)", text))
    assert named - keys <= {"data.json", "model.safetensors", "train.py", "train.txt"}


def test_flags_exist():
    helps = []
    for name in cli._COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"hst_jax.cli.{name}").add_arguments(parser)
        helps.append(parser.format_help())
    text = "\n".join(page.read_text() for page in PAGES if page.stem not in BENCHMARK_PAGES)
    flags = set(re.findall(r"--[\w-]+", "".join(helps)))
    assert set(re.findall(r"`(--[\w-]+)", text)) - flags == set()


def commands(page):
    def unrolled(loop):
        return "".join(loop[3].replace(f"${loop[1]}", value) for value in loop[2].split())

    script = re.sub("|".join(FEWER), lambda found: FEWER[found[0]], "".join(blocks(page)))
    script = re.sub(r"(?s)for (\w+) in ([^;]+); do\n(.*?)done", unrolled, script)
    for line in re.findall(r"(?m)^ *hst-jax (.+)", script):
        words = shlex.split(line, comments=True)
        yield [each for word in words for each in sorted(glob.glob(word)) or [word]]


def shrunk(words):
    """A config must load as written. Then one tiny U-Net, which downloads nothing, stands in."""
    specs = [word.removeprefix("--config=") for word in words if word.startswith("--config=")]
    if not specs:
        return words
    hst_jax.get_config(*specs, [word for word in words if word.startswith("--config.")])
    costly = ("--config=", "--config.train.minutes=", "--ablations", "--baselines")
    command, *rest = (word for word in words if not word.startswith(costly))
    tiny = ("--config=custom:unet,tiny", "--config.model.levels=1", "--config.data.root=my_images")
    return [command, *tiny, *rest]


def write_what_the_pages_name():
    images = shapes_to_learn.blobs(Path("my_images"), (96, 96))
    other = shapes_to_learn.blobs(Path("other_hospital"), (100, 100))
    shutil.copytree(other / "masks", "their_masks")
    shutil.copytree(other / "images", "new_images")
    video = cv2.VideoWriter("clip.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 25, (96, 96))
    for number in range(3):
        video.write(cv2.imread(f"{images}/images/{number}.png"))
    video.release()

    volumes = shapes_to_learn.volumes(Path("my_volumes"))
    shutil.copy(volumes / "images/case_0.nii.gz", "scan.nii.gz")
    for number in range(10):
        (case := Path(f"brains/b{number}")).mkdir(parents=True)
        for name, kind in (("t1", "images"), ("t2", "images"), ("seg", "labels")):
            source = volumes / kind / f"case_{number}.nii.gz"
            shutil.copy(source, case / f"{case.name}_{name}.nii.gz")


@pytest.mark.full
def test_the_jobs_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_what_the_pages_name()
    for page in (ROOT / "README.md", *(ROOT / f"docs/{job}.md" for job in JOBS)):
        ran = 0
        for words in commands(page):
            assert cli.main(shrunk(words)) == 0, words
            ran += 1
        assert ran, page.name
        for example in blocks(page, "python"):
            if "hst_jax" in example:  # test_export runs the one that needs no JAX
                exec(example, {})
    assert Path("organ_masks/scan.nii.gz").exists()
    assert Path("masks/overlays/clip.mp4").exists()
