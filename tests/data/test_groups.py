"""Patients and scans that only the files' names tell."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hst_jax.config.data import DataSettings
from hst_jax.data.groups import assign_groups, public_names
from hst_jax.data.listing import Entry, Listing
from hst_jax.errors import UserError
from hst_jax.io.names import stem
from tests.data.builders import ids, load, pair, samples, save, write_dicom, write_pairs


def groups_of(names, **keys):
    entries = [Entry(Path(name), Path(), name, folders=Path(name).parts[:-1]) for name in names]
    assign_groups(Listing(entries), DataSettings(**keys))
    return [entry.group for entry in entries]


@pytest.mark.parametrize(
    "form",
    [
        "patient{p:03}_frame{f:02}_slice{s:02}",
        "patient{p}frame{f}slice{s}",
        "slice{s}_study{f}_Subject-{p}",
        "phase{f}/patient{p}_{s}",
        "case{p:04}_slice{f}{s}",
        "frame{f}{s}_video{p}",
        "hippocampus_{p:03}_{f}{s}",
        "BraTS20_Training_{p:03}_slice_{f}{s}",
        "BraTS-GLI-{p:05}-0{f}{s}/BraTS-GLI-{p:05}-0{f}{s}",
        "TCGA_{word}_49{p}_1996_{f}{s}",
        "{p}_{f}{s}",
        "y70{p}_jpg.rf.{f}a{s}",
        "Image_{p:02}{eye}",
        "{word}_slice{f}{s}",
    ],
)
@given(patients=st.lists(st.integers(0, 120), min_size=2, max_size=8, unique=True))
def test_names_that_tell_the_patient(form, patients):
    truth = {
        form.format(p=p, f=f, s=s, eye="LR"[f], word=chr(65 + p // 26) + chr(65 + p % 26)): p
        for p in patients
        for f in range(2)
        for s in range(3)
    }
    groups = groups_of(truth)
    assert None not in groups
    assert len(set(zip(groups, truth.values(), strict=True))) == len(set(groups)) == len(patients)


@pytest.mark.parametrize(
    "form",
    ["{n}", "ISIC_{n:07}", "CHNCXR_{n:04}_{f}", "kind{word} ({n})", "slice{f}_{n}", "a1_frame{n}"],
)
def test_names_that_only_count_images(form):
    names = [form.format(n=n, f=n % 2, word="AB"[n % 2]) for n in range(30)]
    assert set(groups_of(names)) == {None}


def test_real_names(real_data):
    def found(files):
        return set(groups_of([stem(path) for path in real_data.glob(files)]))

    assert found("Kvasir-SEG/images/*") == found("ISIC-2017-small/*/images/*") == {None}
    assert len(found("CHASE_DB1/*.jpg")) == 14  # children


def test_no_test_slice_has_its_patient_in_training(tmp_path):
    names = [f"patient{p:03}_frame01_slice{s:02}" for p in range(10) for s in range(3)]
    write_pairs(tmp_path, names=names)
    sides = [{name[:10] for name in found} for found in ids(load(tmp_path)).values()]
    assert [len(side) for side in sides] == [8, 1, 1]
    assert {sample.group for sample in samples(load(tmp_path, use_groups=False))} == {None}


def test_patient_ids_outrank_a_scanners_numbering(tmp_path):
    for seed in range(12):
        image, mask = pair(seed)
        name = f"IM-{seed % 3}-{seed}"
        write_dicom(tmp_path / f"images/{name}.dcm", image, "RGB", PatientID=str(seed // 3))
        save(tmp_path / f"masks/{name}.png", mask)
    found = {(s.group, int(s.id.split("-")[2]) // 3) for s in samples(load(tmp_path))}
    assert len(found) == len({group for group, _ in found}) == 4


@given(st.lists(st.integers(0, 5), min_size=1), st.permutations(range(6)))
def test_public_names_keep_the_grouping_and_nothing_else(patients, others):
    shown = public_names({f"i{n}": f"MRN{p}" for n, p in enumerate(patients)})
    assert shown == public_names({f"i{n}": f"MRN{others[p]}" for n, p in enumerate(patients)})
    pairs = {(shown[f"i{n}"], p) for n, p in enumerate(patients)}
    assert len(pairs) == len(set(shown.values())) == len(set(patients))


def test_three_numbers_that_may_be_classes_do_not_become_the_three_splits(tmp_path):
    write_pairs(tmp_path / "a", names=[f"{n % 3}_{n}" for n in range(30)])
    with pytest.raises(UserError, match=r"(?s)10 of 30 images.*use_groups=False"):
        load(tmp_path / "a")
    write_pairs(tmp_path / "b", names=[f"patient{n % 3}_{n}" for n in range(30)])
    assert list(map(len, ids(load(tmp_path / "b")).values())) == [10, 10, 10]
