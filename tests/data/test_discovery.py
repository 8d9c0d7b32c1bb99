"""Finding the masks among a folder's files: right, or by a line that is right when pasted."""

import shlex
import shutil
from pathlib import PurePath

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hst_jax.config.data import DataSettings
from hst_jax.config.overrides import data_settings
from hst_jax.data.dataset import load_dataset
from hst_jax.data.sources.families import looks_like_mask
from hst_jax.data.sources.matching import Name, match
from hst_jax.data.sources.pairs import list_pairs
from hst_jax.data.sources.patterns import Pattern, pattern_for
from hst_jax.errors import UserError
from hst_jax.io import png_marks
from tests.data.builders import ids, load, pair, samples, save, seed_of, write_pairs


def offers(root):
    """The lines of the question that this data raises."""
    with pytest.raises(UserError, match="Say which") as error:
        load(root)
    return [line for line in str(error.value).splitlines() if line.startswith("  --")]


def pasted(root, lines, word):
    (line,) = [line for line in lines if word in line]
    return load_dataset(data_settings(shlex.split(line, comments=True), root=str(root)))


def seeds(dataset):
    return sorted(map(seed_of, samples(dataset)))


def stripe(start):
    mask = np.zeros((40, 48), np.uint8)
    mask[start : start + 4, 5:40] = 255
    return mask


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("x{}.bmp", "x{}_lesion.bmp"),
        ("IMD{0}/IMD{0}_Dermoscopic_Image/IMD{0}.bmp", "IMD{0}/IMD{0}_lesion/IMD{0}_lesion.bmp"),
        ("trainx/imgx{}.png", "trainy/imgy{}.png"),
        ("imgx{}.png", "imgy{}.png"),
        ("images/{:02d}_test.tif", "1st_manual/{:02d}_manual1.gif"),
        ("Set_with_GT/benign/benign ({}).png", "Set_with_GT/benign/benign ({})_mask.png"),
        ("bilder/{}.png", "zeichnungen/{}.png"),
        ("labels/{}.png", "raw/{}.png"),
        ("case{}/ct.png", "case{}/liver.png"),
        ("images/p_image_{}.png", "masks/p_mask_{}.png"),
        ("images/{:03d}.png", "masks/{}.png"),
        ("images/{}.png", "images/vessels-{}.png"),
    ],
)
def test_names_need_no_known_word(tmp_path, image, mask):
    assert seeds(load(write_pairs(tmp_path, image, mask))) == list(range(12))


def test_x_and_y_folders_keep_their_split(tmp_path):
    for seed, split in enumerate(("train", "validation", "test")):
        write_pairs(tmp_path, f"{split}x/imgx{{}}.png", f"{split}y/imgy{{}}.png", (1, 2), 10 * seed)
    found = [[seed_of(each) for each in split] for split in load(tmp_path).splits.values()]
    assert found == [[0, 1], [10, 11], [20, 21]]


@pytest.mark.parametrize(
    ("image", "mask", "rival", "word"),
    [
        ("{}.png", "{}_1stHO.png", "{}_2ndHO.png", "1stHO"),
        ("images/{}.png", "vessels/{}.png", "mask/{}_mask.png", "vessels"),
        ("images/{}.png", "masks/rater1/{}.png", "masks/rater2/{}.png", "rater1"),
        ("images/{}.png", "masks/{}_mask.png", "masks/{}_mask_2.png", "_mask.png"),
        ("images/{}.png", "masks/{}.png", "old/masks/{}.png", "='masks/"),
        ("p{}/scan.png", "p{}/liver.png", "p{}/body.png", "liver"),
        ("p{}/images/a.png", "p{}/it's ours/a.png", "p{}/theirs/a.png", "ours"),
        ("images/{}.png", "masks/{}.png", "masks/{}_old.png", "{id}.png"),
        ("images/{}.png", "masks/{}.png", "masks/old/{}.png", "masks/{id}.png"),
        ("{}_ct.png", "{}.png", "{}_field.png", "{id}.png"),
        ("set/images/{}.png", "vessels/{}.png", "set/mask/{}.png", "vessels"),
        ("t1/{}.png", "masks/{}.png", "", "t1"),
    ],
)
def test_rivals_are_asked_about(tmp_path, image, mask, rival, word):
    write_pairs(tmp_path, image, mask)
    write_pairs(tmp_path, "" if rival else "t2/{}.png", rival, first_seed=50)
    assert seeds(pasted(tmp_path, offers(tmp_path), word)) == list(range(12))


def test_drives_layout(tmp_path):
    for split, numbers in (("test", range(1, 5)), ("training", range(21, 29))):
        root, first = tmp_path / split, numbers[0]
        write_pairs(root, f"images/{{}}_{split}.tif", "1st_manual/{}_manual1.gif", numbers, first)
        write_pairs(root, "", f"mask/{{}}_{split}_mask.gif", numbers, 50)
    write_pairs(tmp_path / "test", "", "2nd_manual/{}_manual2.gif", range(1, 5), 70)
    dataset = pasted(tmp_path, offers(tmp_path), "1st_manual")
    assert seeds(dataset) == [*range(1, 5), *range(21, 29)]
    assert [seed_of(each) for each in dataset.splits["test"]] == [1, 2, 3, 4]


def test_predictions_are_not_taken_for_the_missing_masks(tmp_path):
    write_pairs(tmp_path)
    write_pairs(tmp_path, mask="predicted/{}.png", names="abc", first_seed=50)
    assert seeds(pasted(tmp_path, offers(tmp_path), "='masks/")) == list(range(12))


@pytest.mark.parametrize(
    "added", ["fov/{}.png", "old/masks/{}.png", "masks/{}_old.png", "images/{}_lesion.png"]
)
def test_a_run_finds_its_pairs_again_beside_other_masks(tmp_path, added):
    settings = DataSettings(root=str(write_pairs(tmp_path)))
    before = list_pairs(settings).entries
    write_pairs(tmp_path, "", added, first_seed=50)
    assert list_pairs(settings).problems
    again = list_pairs(settings, again=True)
    assert (again.entries, again.problems) == (before, [])


@pytest.mark.parametrize("image", ["images/{}.png", "images/p{0}/{0}.png", "{}.png"])
def test_overlays_are_not_the_images(tmp_path, image):
    write_pairs(tmp_path, image, "masks/{}.png" if "/" in image else "{}_mask.png")
    write_pairs(tmp_path, "overlays/{}.png", "", first_seed=50)
    (tmp_path / image.format(11)).unlink()
    assert seeds(load(tmp_path)) == list(range(11))


def test_patients_are_never_crossed(tmp_path):
    write_pairs(tmp_path, "images/{}/a.png", "masks/{}/a.png", ["amy", "bob", "cy"])
    write_pairs(tmp_path, "images/{}/b.png", "", ["dee"])
    write_pairs(tmp_path, "", "masks/{}/b.png", ["eve"])
    listing = list_pairs(DataSettings(root=str(tmp_path)))
    assert [entry.mask.parent.name for entry in listing.entries] == ["amy", "bob", "cy"]


@given(st.randoms(use_true_random=False), st.sampled_from(["{}", "{}_mask", "mask_{}"]))
def test_files_that_lack_their_partner_stay_alone(random, mark):
    names = [(f"p{patient}", f"1.2.{n}") for patient in range(3) for n in range(4)]
    images = {key: Name.of("images/{}/{}.png".format(*key)) for key in random.sample(names, 9)}
    masks = {(p, n): Name.of(f"masks/{p}/{mark.format(n)}.png") for p, n in random.sample(names, 9)}
    found = {key: each.targets for key, each in match(masks, images).items()}
    assert found == {key: [key] for key in masks if key in images}


@pytest.mark.parametrize(
    ("image", "mask", "keys"),
    [
        ("set1/{}.png", "set2/{}.png", {"images": "set1/{id}.png", "masks": "set2/{id}.png"}),
        ("a{}b.png", "c{}d.png", {"images": "A{id}B.png", "masks": "c{id}d"}),
        ("{}_ct.png", "{}.png", {"images": "{id}_ct.png", "masks": "{id}.png"}),
        ("i/p{}/a.png", "m/p{}/a.png", {"images": "i/{id}.png", "masks": "m\\{id}.png"}),
        ("c{0}/images/c{0}.png", "c{}/masks/x.png", {"masks": "{id}/masks/*.png"}),
        ("a/b/{}.png", "masks/{}.png", {"images": "**/b/{id}.*"}),
    ],
)
def test_patterns_say_it_outright(tmp_path, image, mask, keys):
    assert seeds(load(write_pairs(tmp_path, image, mask), **keys)) == list(range(12))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"masks": "mask/{id}.png"}, "data.masks .* fits no file.* masks/"),
        ({"images": "{id}.jpg"}, "data.images .* fits no file"),
        ({"masks": "{name}.png"}, "no other fields"),
        ({"images": "/data/{id}.png"}, "from data.root"),
    ],
)
def test_mistaken_patterns_are_named(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        load(write_pairs(tmp_path), **keys)


@pytest.mark.parametrize(
    ("first", "further"),
    [("{}_mask.png", "{}_mask_1.png"), ("{}_tumor.png", "{}_tumor_2.png")],
)
@pytest.mark.parametrize("colour", [(255, 255, 255), (255, 0, 0)])
def test_a_further_mask_is_united_with_the_first(tmp_path, first, further, colour):
    write_pairs(tmp_path, "a{}.png", "", range(8))
    masks = {first.format(f"a{n}"): stripe(2) for n in range(8)} | {
        further.format("a3"): stripe(20)
    }
    for name, mask in masks.items():
        save(tmp_path / name, np.uint8((mask[..., None] > 0) * colour))
    for each in samples(load(tmp_path)):
        expected = stripe(2) | stripe(20) if each.id == "a3" else stripe(2)
        np.testing.assert_array_equal(each.mask(), expected > 0)


def test_nested_classes_and_unions_by_a_pasted_line(tmp_path):
    disc, cup = stripe(10) | stripe(14), stripe(12)
    write_pairs(tmp_path, mask="", names=range(8))
    for number in range(8):
        save(tmp_path / f"masks/{number}_disc.png", disc)
        save(tmp_path / f"masks/{number}_cup.png", cup)
    lines = offers(tmp_path)
    dataset = pasted(tmp_path, lines, "{class}")
    assert dataset.classes.names == ("background", "cup", "disc")
    np.testing.assert_array_equal(samples(dataset)[0].mask(), np.where(cup, 1, 2 * (disc > 0)))
    np.testing.assert_array_equal(samples(pasted(tmp_path, lines, "*"))[0].mask(), disc > 0)


def test_joined_masks_outlive_the_cache_and_follow_their_files(tmp_path):
    root, cache = tmp_path / "data", tmp_path / "cache"
    write_pairs(root, "{}.png", "{}_mask.png")
    save(root / "3_mask_1.png", stripe(20))
    before = load(root, cache_dir=cache)
    shutil.rmtree(cache)
    moved = load(root.rename(tmp_path / "moved"), cache_dir=cache)
    assert (moved.fingerprint, ids(moved)) == (before.fingerprint, ids(before))
    save(tmp_path / "moved/3_mask_1.png", stripe(30))
    assert load(tmp_path / "moved", cache_dir=cache).fingerprint != before.fingerprint


IDS = st.sets(st.from_regex(r"[kqz]{0,2}[1-9][0-9]{0,2}", fullmatch=True), min_size=3, max_size=12)
AFFIXES = st.sampled_from(["", "_lesion", "_manual1", "-1stHO", "_mask", " drawn by b"])


@given(IDS, st.sampled_from(["", "_test", "_img"]), AFFIXES)
def test_files_match_by_their_id_alone(names, ours, theirs):
    images, masks = ({n: Name.of(f"{n}{end}.png") for n in names} for end in (ours, theirs))
    assert {n: found.targets for n, found in match(masks, images).items()} == {
        n: [n] for n in names
    }


@given(IDS, AFFIXES, st.sampled_from(["", "gt/", "p{}/gt/", "a+b (1)/{}_gt/"]))
def test_a_written_pattern_reads_its_files_ids(names, end, folder):
    files = [(PurePath(f"{folder.format(name)}{name}{end}.png"), name) for name in sorted(names)]
    pattern = Pattern(pattern_for(files))
    assert [pattern.read(path)[0].stem for path, _ in files] == sorted(names)
    assert not pattern.joins


@pytest.mark.parametrize(
    "case",
    [
        "field-of-view-masks",
        "extra-mask-files",
        "a-folder-for-each-class",
        "image-and-label-in-one-npz",
    ],
)
def test_the_forms_that_users_bring(real_data, case):
    root = real_data / "cases" / case / "data"
    dataset = pasted(root, offers(root), "manual") if case.startswith("field") else load(root)
    assert len(samples(dataset)) == 8
    for each in samples(dataset):
        np.testing.assert_array_equal(each.mask(), Image.open(root.parent / f"right/{each.id}.png"))


@pytest.mark.full
def test_chase_db1s_two_observers(real_data):
    root = real_data / "CHASE_DB1"
    dataset = pasted(root, offers(root), "1stHO")
    assert len(samples(dataset)) == 28
    for each in samples(dataset):
        np.testing.assert_array_equal(each.mask(), Image.open(root / f"{each.id}_1stHO.png"))
    both = load(root, images="{id}.jpg", masks="{id}_1stHO.png")
    assert both.fingerprint == dataset.fingerprint


@pytest.mark.parametrize(
    ("folder", "count", "images", "masks"),
    [
        ("Kvasir-SEG", 1000, "images", "masks"),
        ("CVC-ClinicDB", 151, "Original", "Ground Truth"),
        ("CVC-ClinicDB-tif", 4, "Original", "Ground Truth"),
        ("ISIC-2017-small", 2750, "images", "masks"),
        ("isic-sample", 10, "images", "masks"),
        ("covid-ct", 98, "images", "masks"),
        ("covid-ct-classes", 98, "images", "masks"),
    ],
)
def test_real_sets_pair_and_their_pixels_tell_the_masks(real_data, folder, count, images, masks):
    listing = list_pairs(DataSettings(root=str(real_data / folder)))
    assert (len(listing.entries), listing.problems) == (count, [])
    for entry in listing.entries:
        assert (entry.image.parent.name, entry.mask.parent.name) == (images, masks)
        assert entry.mask.stem.removesuffix("_Segmentation") == entry.image.stem
    for entry in listing.entries[:: count // 4]:
        assert (looks_like_mask(entry.image), looks_like_mask(entry.mask)) == (False, True)


def test_blurred_masks_and_plain_images_go_by_their_folders(tmp_path):
    write_pairs(tmp_path, names=range(4))
    save(tmp_path / "images/plain.png", stripe(3))
    save(tmp_path / "masks/plain.png", stripe(3))
    save(tmp_path / "images/soft.png", pair(5)[0])
    save(tmp_path / "masks/soft.png", pair(6)[0])
    entries = list_pairs(DataSettings(root=str(tmp_path))).entries
    assert [(e.image.parent.name, e.mask.parent.name) for e in entries] == [("images", "masks")] * 6


def test_a_run_finds_its_further_lesions_again(tmp_path):
    settings = DataSettings(root=str(write_pairs(tmp_path, "a{}.png", "a{}_mask.png")))
    save(tmp_path / "a3_mask_1.png", stripe(30))
    assert list_pairs(settings, again=True).entries == list_pairs(settings).entries


def test_a_folder_of_objects_for_each_image_is_offered(tmp_path):
    for seed, name in enumerate("abcdefgh"):
        save(tmp_path / f"n{name}/images/n{name}.png", pair(seed)[0])
        for row in (5, 20):
            save(tmp_path / f"n{name}/masks/{seed * 977 + row:x}q.png", stripe(row))
    for each in samples(pasted(tmp_path, offers(tmp_path), "masks")):
        np.testing.assert_array_equal(each.mask(), (stripe(5) | stripe(20)) > 0)


@pytest.mark.parametrize("on_white", [True, False])
def test_class_files_on_white_differ_from_a_class_that_fills_the_frame(tmp_path, on_white):
    write_pairs(tmp_path, mask="")
    for name in range(12):
        save(tmp_path / f"masks/a/{name}.png", ~stripe(5))
        save(tmp_path / f"masks/b/{name}.png", ~stripe(20) if on_white else stripe(20))
    first = stripe(5) if on_white else ~stripe(5)
    for each in samples(load(tmp_path, masks="masks/{class}/{id}.png")):
        np.testing.assert_array_equal(each.mask(), np.where(stripe(20), 2, first > 0))


def test_an_untouched_prediction_is_no_truth_in_a_union_either(tmp_path):
    write_pairs(tmp_path, "a{}.png", "a{}_mask.png")
    predicted = png_marks.encode(Image.fromarray(stripe(30)), "mask", {})
    (tmp_path / "a3_mask_1.png").write_bytes(predicted)
    with pytest.raises(UserError, match=r"are no truth.*a3_mask_1"):
        load(tmp_path)
