import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from hst_jax.cache import cache_folder
from hst_jax.config.data import DataSettings
from hst_jax.config.overrides import data_settings
from hst_jax.config.settings import Settings
from hst_jax.data.dataset import load_labelled, seen_before
from hst_jax.data.listing import Entry, Listing
from hst_jax.data.sources.synthetic import lesion
from hst_jax.data.splits import make_splits
from hst_jax.errors import UserError
from hst_jax.runs.folder import Run
from hst_jax.training import identity
from tests.data.builders import (
    groups_are_apart,
    ids,
    load,
    pair,
    samples,
    save,
    write_dicom,
    write_lesions,
    write_pairs,
)


def listing_of(group_sizes):
    return Listing(
        [
            Entry(Path(), Path(), f"{group}-{frame}", group=str(group))
            for group, size in enumerate(group_sizes)
            for frame in range(size)
        ]
    )


def drawn(listing, copies, **keys):
    """The split, for the sizes that allow one."""
    try:
        return make_splits(listing, copies, DataSettings(**keys))[0]
    except UserError as error:
        assume("were asked for" not in str(error))
        raise


@given(st.lists(st.integers(1, 30), min_size=7, max_size=30), st.integers(0, 999), st.randoms())
def test_a_split_is_a_partition_that_keeps_relatives_together(sizes, seed, random):
    listing, copies = listing_of(sizes), [["0-0", "1-0"]]
    splits = drawn(listing, copies, split_seed=seed)
    side = {name: split for split, names in splits.items() for name in names}
    assert sum(map(len, splits.values())) == len(side) == sum(sizes)
    assert all(splits.values())
    assert all(side[entry.id] == side[f"{entry.group}-0"] for entry in listing.entries)
    assert side["0-0"] == side["1-0"]
    random.shuffle(listing.entries)
    assert make_splits(listing, copies, DataSettings(split_seed=seed))[0] == splits


@given(st.lists(st.integers(1, 9), min_size=6, max_size=30), st.integers(2, 5))
def test_folds_test_every_image_once(sizes, folds):
    tested = []
    for fold in range(folds):
        splits = drawn(listing_of(sizes), [], folds=folds, fold=fold)
        groups = [{name.split("-")[0] for name in names} for names in splits.values()]
        assert all(groups)
        assert sum(map(len, groups)) == len(sizes)
        tested.append(splits["test"])
    assert len(set().union(*tested)) == sum(map(len, tested)) == sum(sizes)
    assert max(map(len, tested)) - min(map(len, tested)) <= max(sizes)


def test_shares_and_seed():
    listing = listing_of([1] * 200)
    splits, _ = make_splits(listing, [], DataSettings(test_share=0.2))
    assert [len(names) for names in splits.values()] == [140, 20, 40]
    assert splits != make_splits(listing, [], DataSettings(test_share=0.2, split_seed=1))[0]


@given(st.integers(6, 40), st.integers(1, 40), st.sampled_from([0, 2, 3, 5]), st.integers(0, 99))
def test_groups_of_one_size_can_always_be_split(count, size, folds, seed):
    settings = DataSettings(folds=folds, split_seed=seed)
    assert all(make_splits(listing_of([size] * count), [], settings)[0].values())


@pytest.mark.parametrize(
    ("sizes", "keys", "said"),
    [
        ([720] + [10] * 28, {"folds": 5, "fold": 3}, "A fold would hold 720 of 1000 .* 200 were"),
        ([720] + [10] * 28, {"folds": 2}, "A fold would hold 720 of 1000"),
        ([960] + [10] * 4, {}, "The test set would hold 30 of 1000 .* 100 were"),
        ([880] + [10] * 12, {}, "The validation set would hold 20 of 900"),
    ],
)
def test_a_lopsided_split_is_refused_with_one_that_works(sizes, keys, said):
    with pytest.raises(UserError, match=said) as refusal:
        make_splits(listing_of(sizes), [], DataSettings(**keys))
    flags = re.search("keeps them together: (.*)", str(refusal.value))[1].split()
    settings = data_settings([f"--config.data.{key}={keys[key]}" for key in keys] + flags)
    splits, _ = make_splits(listing_of(sizes), [], settings)
    assert 0.5 <= len(splits["test"]) / (1000 * settings.test_share) <= 2


def test_a_tiny_group_does_not_stand_for_a_whole_part():
    splits, _ = make_splits(listing_of([100] * 4 + [2]), [], DataSettings())
    assert [len(names) for names in splits.values()] == [200, 100, 102]


def test_too_little_data_gets_a_message(tmp_path):
    with pytest.raises(UserError, match="4 images are too few"):
        load(write_pairs(tmp_path / "few", names=range(4)))
    root = write_pairs(tmp_path / "one", "images/p1_{}.png", "masks/p1_{}.png")
    with pytest.raises(UserError, match="only 1 group"):
        load(root, group_pattern=r"^(p\d+)_")
    with pytest.raises(UserError, match="does not match p1_0"):
        load(root, group_pattern="patient")
    assert any("Split by image" in note for note in load(root).notes)


def test_a_name_pattern_gives_groups(tmp_path):
    names = [f"p{patient}_{frame}" for patient in range(5) for frame in range(3)]
    dataset = load(write_pairs(tmp_path, names=names), group_pattern=r"^(p\d+)_")
    assert groups_are_apart(dataset)
    assert all(sample.id.startswith(f"{sample.group}_") for sample in samples(dataset))


def test_dicom_patients_are_groups_and_are_stored_only_hashed(tmp_path, capsys):
    for seed in range(12):
        image, mask = pair(seed)
        write_dicom(tmp_path / f"images/{seed}.dcm", image, "RGB", PatientID=f"SECRET{seed % 4}")
        save(tmp_path / f"masks/{seed}.png", mask)
    dataset = load(tmp_path)
    assert groups_are_apart(dataset)
    assert len({(sample.group, int(sample.id) % 4) for sample in samples(dataset)}) == 4
    stored = "".join(path.read_text() for path in cache_folder().glob("surveys/*.json"))
    assert stored
    assert "SECRET" not in stored + repr(dataset) + capsys.readouterr().out


COPIES = {
    "exact.bmp": lambda image: image,
    "compressed.jpg": lambda image: image,
    "resized.png": lambda image: image.resize((200, 170)),
    "brighter.png": lambda image: image.point(lambda value: value * 0.8 + 30),
    "moved.png": lambda image: image.crop((8, 5, image.width, image.height)),
    "mirrored.png": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
}


def write_copies(root):
    for seed, (name, change) in enumerate(COPIES.items()):
        image = change(Image.fromarray(lesion(seed)[0]))
        save(root / "images" / name, image)
        save(root / "masks" / f"{name}.png", Image.fromarray(lesion(seed)[1]).resize(image.size))
    return [name.split(".")[0] for name in COPIES]


def test_copies_stay_with_their_originals(tmp_path):
    names = write_copies(write_lesions(tmp_path, 20))
    for seed in range(4):
        splits = ids(load(tmp_path, split_seed=seed, test_share=0.3, validation_share=0.3))
        side = {name: split for split, found in splits.items() for name in found}
        assert [side[name] for name in names] == [side[str(n)] for n in range(len(names))]


def test_a_given_split_is_kept_and_its_leak_stated(tmp_path):
    write_lesions(tmp_path / "train", 20)
    write_pairs(tmp_path / "val", names=["v0", "v1"], first_seed=1)
    names = write_copies(tmp_path / "test")
    write_pairs(tmp_path / "test", names=["new"])
    dataset = load(tmp_path)
    assert ids(dataset) == {
        "train": sorted(map(str, range(20))),
        "validation": ["v0", "v1"],
        "test": sorted([*names, "new"]),
    }
    assert [note[:24] for note in dataset.notes if "Leak" in note] == ["Leak: 6 of 7 test images"]
    assert not any("to cross the split" in note for note in dataset.notes)


def test_a_runs_record_knows_copies_of_its_images(tmp_path):
    dataset = load(write_lesions(tmp_path / "own", 12), test_share=0, validation_share=0.4)
    run = Run(tmp_path)
    identity.record(run, Settings(), (), dataset)
    names = write_copies(write_pairs(tmp_path / "other", names=["new"]))
    other = load_labelled(DataSettings(root=str(tmp_path / "other")), dataset.classes)
    assert set(ids(dataset)["validation"]) & set(map(str, range(len(names))))
    assert seen_before(other, run.data()["signatures"]) == sorted(names)


def test_plain_shapes_are_not_taken_for_copies(tmp_path, capsys):
    random = np.random.default_rng(0)
    for number in range(30):
        image = Image.new("L", (64, 64))
        ImageDraw.Draw(image).circle(random.uniform(20, 44, 2).tolist(), random.uniform(8, 16), 255)
        save(tmp_path / f"images/{number}.png", image.point(lambda value: 60 + value // 2))
        save(tmp_path / f"masks/{number}.png", image)
    load(tmp_path)
    assert "duplicates, in" not in capsys.readouterr().out


def test_the_fingerprint_follows_content_and_not_place(tmp_path):
    root = write_pairs(tmp_path / "here")
    first = load(root).fingerprint
    assert load(shutil.copytree(root, tmp_path / "there"), size=64).fingerprint == first
    for keys in ({"split_seed": 1}, {"window": (0, 9)}, {"classes": (255, 0)}):
        assert load(root, **keys).fingerprint != first
    dates = (root / "masks/3.png").stat()
    save(root / "masks/3.png", pair(4)[1])
    os.utime(root / "masks/3.png", ns=(dates.st_atime_ns, dates.st_mtime_ns))
    assert load(root).fingerprint != first


def test_nothing_is_claimed_of_near_duplicates_that_were_not_searched_for(tmp_path):
    notes = " ".join(load(write_pairs(tmp_path), duplicate_threshold=1).notes)
    assert "not searched for" in notes
    assert "No duplicate or near duplicate" not in notes


def test_nothing_is_claimed_of_patients_that_are_not_known(tmp_path):
    notes = " ".join(load(write_pairs(tmp_path / "none")).notes)
    assert "patients of the images are not known" in notes
    assert "no group" not in notes
    names = [f"p{patient}_{frame}" for patient in range(5) for frame in range(2)]
    assert "no group (file name)" in load(write_pairs(tmp_path / "all", names=names)).notes[-1]
    notes = " ".join(load(write_pairs(tmp_path / "some", names=[*names, "x"])).notes)
    assert "patients of 1 of 11 images are not known" in notes
    assert "no group" not in notes
