"""Evaluation knows a run's patients again, and shows nobody who they are."""

import csv
import hashlib
import json

import pytest

import hst_jax
from hst_jax.cli import main
from hst_jax.runs.folder import Run
from tests.data.builders import pair, save, write_dicom
from tests.evaluation.stored_runs import stand_in_for_training


def write(root, form, patients, first_seed=0):
    """Two images of each patient. Only `form` tells whose they are."""
    rows = ["image,mask,patient"]
    for seed, patient in enumerate(2 * list(patients), first_seed):
        image, mask = pair(seed)
        name = {"folder": f"MRN{patient}/i{seed}", "name": f"knee_{patient}_{seed}"}
        name = name.get(form, f"i{seed}")
        if form == "dicom":
            write_dicom(root / f"images/{name}.dcm", image, "RGB", PatientID=f"MRN{patient}")
        else:
            save(root / f"images/{name}.png", image)
        save(root / f"masks/{name}.png", mask)
        rows.append(f"images/{name}.png,masks/{name}.png,MRN{patient}")
    if form == "manifest":
        (root / "pairs.csv").write_text("\n".join(rows))
    return root


def trained(root, form):
    flags = [f"--config.data.root={write(root / 'own', form, range(6))}"]
    stand_in_for_training(hst_jax.get_config("custom:unet,tiny", flags), root / "run")
    return Run(root / "run")


def leaks(metrics):
    return [note for note in metrics["notes"] if note.startswith("Leak")]


@pytest.mark.parametrize("form", ["dicom", "manifest", "folder", "name"])
def test_known_patients_are_noticed_and_never_shown(tmp_path, form):
    run, out = trained(tmp_path, form), tmp_path / "out"
    other = write(tmp_path / "other", form, range(9), first_seed=100)
    (leak,) = leaks(hst_jax.evaluate(run.path, data=other, out=out / "eval"))
    assert leak.startswith("Leak: 10 of these 18 images are of a patient")  # one was held out
    with (out / "eval/per_image.csv").open() as file:
        found = {(int(row["id"][-3:]) % 9, row["group"]) for row in csv.DictReader(file)}
    assert len(found) == len({group for _, group in found}) == 9

    assert main(["check", f"--data={other}", f"--out={out}/check"]) == 0
    few = write(tmp_path / "few", form, [0, 1, 0, 1], first_seed=200)
    assert main(["check", f"--data={few}", f"--out={out}/few"]) == 0
    assert "only 2 group" in (out / "few/check.json").read_text()
    shown = b"".join(path.read_bytes() for path in out.glob("*/*")).decode("latin-1")
    assert not any(h in shown for hashes in run.data()["patients"].values() for h in hashes)
    shown += json.dumps(run.data())
    for secret in (f"MRN{patient}" for patient in range(9)):
        assert hashlib.sha256(secret.encode()).hexdigest()[:16] not in shown
        assert f"{secret.lower()}," not in shown.lower()


def test_one_patient_is_noticed_alone_and_a_stranger_is_not(tmp_path):
    run = trained(tmp_path, "folder")
    known = 0 if "i0" in run.splits()["train"] else 1
    for patient, count in ((known, 1), (7, 0)):
        other = write(tmp_path / f"other{patient}", "folder", [patient], first_seed=100)
        assert len(leaks(hst_jax.evaluate(run.path, data=other))) == count


def test_an_older_runs_claim_gives_way_to_its_leak(tmp_path):
    flags = [f"--config.data.root={write(tmp_path / 'own', 'name', range(9))}"]
    config = hst_jax.get_config("custom:unet,tiny", [*flags, "--config.data.use_groups=False"])
    stand_in_for_training(config, tmp_path / "run")
    run, config.data.use_groups = Run(tmp_path / "run"), True
    claim = "No duplicate, near duplicate or known group crosses the split."
    run.create(config.to_dict(), run.splits(), run.data() | {"notes": [claim]})
    metrics = hst_jax.evaluate(run.path)
    assert claim not in metrics["notes"]
    assert "test images share a group (file name)" in leaks(metrics)[0]
