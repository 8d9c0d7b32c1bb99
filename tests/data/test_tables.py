import csv
import io
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hst_jax.data.sources.manifests import read_manifest
from hst_jax.errors import UserError
from hst_jax.io.text_tables import read_text, rows_of
from tests.data.builders import (
    groups_are_apart,
    ids,
    load,
    pair,
    samples,
    save,
    seed_of,
    write_dicom,
    write_pairs,
)

NAMES = [f"bé {number}" for number in range(8)]
SPLITS = ["train"] * 4 + ["validation"] * 2 + ["test"] * 2
MANIFEST = "image,mask,group,split\n" + "".join(
    f"pics/{name}.png,drawn/m{number}.png,0{number // 2},{SPLITS[number]}\n"
    for number, name in enumerate(NAMES)
)


@pytest.fixture
def folder(tmp_path):
    return write_pairs(tmp_path, "pics/{1}.png", "drawn/m{0}.png", list(enumerate(NAMES)))


@pytest.mark.parametrize(
    "content",
    [
        MANIFEST.encode(),
        MANIFEST.replace("test\n", "test,股堵棵爆\n", 1).encode(),
        MANIFEST.replace("\n", "\r\n").encode("utf-8-sig"),
        MANIFEST.replace("\n", "\r").encode(),
        MANIFEST.replace(",", ";").encode("cp1252"),
        MANIFEST.replace(",", "\t").encode("utf-16"),
        ("sep=;\nStudy 4;;;\n;;;\n" + MANIFEST.replace(",", ";") + ";;;\n").encode(),
        MANIFEST.replace(",", " , ").replace("/", "\\").encode(),
        MANIFEST.replace("pics/", "C:\\Users\\me\\data\\pics\\").encode(),
        MANIFEST.replace("pics/", "Pics/").replace("validation", "Val").encode(),
        MANIFEST.replace("image,mask,group", "Image Path,MASK_FILE,Patient ID").encode(),
        MANIFEST.replace(",01,", ",1.0,", 1).encode(),
    ],
)
def test_manifests_as_they_are_saved(folder, content):
    (folder / "pairs.csv").write_bytes(content)
    for root in (folder / "pairs.csv", folder):
        dataset = load(root)
        assert ids(dataset) == {"train": NAMES[:4], "validation": NAMES[4:6], "test": NAMES[6:]}
        assert [seed_of(sample) for sample in samples(dataset)] == list(range(8))
        assert [sample.group for sample in samples(dataset)] == list("00112233")


def test_a_manifest_without_splits_is_split_by_its_groups(folder):
    rows = [row.rsplit(",", 1)[0] for row in MANIFEST.splitlines()]
    (folder / "a.csv").write_text("\n".join(rows), "utf-8")
    (folder / "b.csv").write_text("\n".join(rows[:1] + rows[:0:-1]), "utf-8")
    assert groups_are_apart(load(folder / "a.csv"))
    assert load(folder / "a.csv").fingerprint == load(folder / "b.csv").fingerprint


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("m3.png", "m33.png", "line 5: there is no file 'drawn/m33.png'"),
        (",03,test", ",,test", "line 8: the group is empty"),
        (",03,test", ",03,tset", "line 8: the split is 'tset'"),
        ("bé 7", "bé 6", "line 9: .* is listed before"),
        ("image,mask", "a,b", "no header row"),
    ],
)
def test_manifest_mistakes_name_their_line(folder, old, new, message):
    (folder / "pairs.csv").write_text(MANIFEST.replace(old, new), "utf-8")
    with pytest.raises(UserError, match=message):
        load(folder / "pairs.csv")


@pytest.mark.parametrize(
    ("name", "heading", "line", "encoding"),
    [
        ("{}.txt", "", "{0:03d}\n", "utf-8"),
        ("{}.txt", "", "{0:03d}.jpg \r\n\r\n", "utf-8-sig"),
        ("splits/{}_list.txt", "", "D:\\set\\images\\{0:03d}.png\r\n", "utf-16"),
        ("{}.txt", "", "images/{0:03d}.png masks/{0:03d}.png\n", "utf-8"),
        ("{}.csv", "Image ID;finding\n", "{0};1\n", "utf-8"),
        ("{}.csv", ",0\n", "{1},{0:03d}\n", "utf-8"),
        ("{}.csv", "image,mask\n", '"{0:03d}.png","{0:03d}.png"\n', "utf-8"),
    ],
)
def test_split_lists_as_they_are_saved(tmp_path, name, heading, line, encoding):
    write_pairs(tmp_path, "images/{:03d}.png", "masks/{:03d}.png", range(8))
    lists = {"train": [4, 5, 6, 7], "val": [2, 3], "test": [0, 1]}
    (tmp_path / "splits").mkdir()
    for split, numbers in lists.items():
        text = heading + "".join(line.format(number, row) for row, number in enumerate(numbers))
        (tmp_path / name.format(split)).write_bytes(text.encode(encoding))
    found = [[seed_of(sample) for sample in split] for split in load(tmp_path).splits.values()]
    assert found == list(lists.values())


def test_with_two_lists_the_second_is_the_test_set(tmp_path):
    write_pairs(tmp_path)
    (tmp_path / "train.txt").write_text("\n".join(map(str, range(9))))
    (tmp_path / "val.txt").write_text("9\n10\n99")
    dataset = load(tmp_path)
    assert ids(dataset)["test"] == ["10", "9"]
    assert len(ids(dataset)["train"] + ids(dataset)["validation"]) == 9
    assert any("in no list: 11" in note for note in dataset.notes)


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [("1\n2\n3", "4\n3", "line 2: 3 is also in train.txt"), ("x", "y", "none of the images")],
)
def test_split_list_mistakes(tmp_path, train, test, message):
    write_pairs(tmp_path)
    (tmp_path / "train.txt").write_text(train)
    (tmp_path / "test.txt").write_text(test)
    with pytest.raises(UserError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["", "é_1°\n", "Ærø ñ\nß\n" * 200, "a\n" * 999 + "Müller"])
def test_text_is_read_as_it_was_written(tmp_path, text, encoding):
    (tmp_path / "list.txt").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "list.txt") == text


@pytest.mark.parametrize("table", ["pairs.csv", "test.txt"])
@pytest.mark.parametrize(
    ("word", "encoding"),
    [
        ("画像、", "shift_jis"),
        ("患者", "gbk"),
        ("肝", "gbk"),
        ("снимок", "cp1251"),
        ("환자", "cp949"),
    ],
)
def test_another_encoding_is_named(tmp_path, table, word, encoding):
    names = [*map(str, range(6)), f"{word}6", f"{word}7"]
    write_pairs(tmp_path, names=names)
    splits = ["train"] * 5 + ["test"] * 3
    rows = [f"images/{n}.png,masks/{n}.png,{s}" for n, s in zip(names, splits, strict=True)]
    text = "\n".join(["image,mask,split", *rows] if table == "pairs.csv" else names[5:])
    (tmp_path / table).write_bytes(text.encode(encoding))
    with pytest.raises(UserError, match=f"{table} is not UTF-8.* Save it as UTF-8"):
        load(tmp_path)
    (tmp_path / table).write_bytes(text.encode())
    assert ids(load(tmp_path))["test"] == names[5:]


@pytest.mark.parametrize(
    "notes",
    [
        {1: '"large'},
        {1: '"large', 5: 'about 2"'},
        {0: '"a', 2: '"b', 7: '"c'},
        {1: '"two\nlines, closed"', 6: '"say ""hello"""'},
    ],
)
@pytest.mark.parametrize("is_last", [True, False])
def test_quotes_in_notes_cost_no_row(folder, notes, is_last):
    rows = [row.split(",") for row in MANIFEST.splitlines()]
    for number, row in enumerate(rows, -1):
        row.insert(4 if is_last else 2, notes.get(number, "") if number >= 0 else "notes")
    (folder / "pairs.csv").write_text("\n".join(map(",".join, rows)), "utf-8")
    assert ids(load(folder)) == {"train": NAMES[:4], "validation": NAMES[4:6], "test": NAMES[6:]}


@given(st.lists(st.lists(st.text('ab ,;"').map("a{}b".format), min_size=1)))
def test_rows_are_what_the_csv_module_wrote(rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    assert rows_of(text.getvalue(), ",") == list(enumerate(rows, 1))


@pytest.mark.parametrize("table", ["pairs.csv", "test.txt"])
def test_a_name_may_start_as_a_comment_does(tmp_path, table, capsys):
    names = ["#0", "#1", *"234567"]
    write_pairs(tmp_path, names=names)
    rows = [f"{n}.png,{n}.png,{'test' if n in ('#0', '#1', '2') else 'train'}" for n in names]
    lines = ["image,mask,split", "# checked", *rows]
    lines = lines if table == "pairs.csv" else ["#0", "# 3", "#1.png", "2"]
    (tmp_path / table).write_text("\n".join(lines))
    assert ids(load(tmp_path))["test"] == names[:3]
    assert "taken as comments: 2." in capsys.readouterr().out


@pytest.mark.parametrize("text", ["", "\n", "image\n", "# to do\n", "others\n"])
def test_a_test_list_without_images_is_no_random_split(tmp_path, text):
    (write_pairs(tmp_path) / "test.txt").write_text(text)
    with pytest.raises(UserError, match=r"test\.txt (is empty|names none)"):
        load(tmp_path)


def test_a_manifest_without_rows_is_no_random_split(tmp_path):
    (write_pairs(tmp_path) / "pairs.csv").write_text("image,mask,split\n")
    with pytest.raises(UserError, match=r"pairs\.csv lists no image"):
        load(tmp_path)


def test_a_manifest_outranks_masks_that_cannot_be_joined(folder):
    (folder / "pairs.csv").write_text(MANIFEST, "utf-8")
    write_pairs(folder / "more", "{}.png", "{}_mask.png", "ab")
    save(folder / "more/a_mask_1.png", pair(0)[1][:20])
    assert ids(load(folder))["test"] == NAMES[6:]


def test_the_patient_outranks_other_columns(folder, capsys):
    rows = [f"pics/{name}.png,drawn/m{n}.png,T1,a,{n // 2},venous" for n, name in enumerate(NAMES)]
    header = "image,mask,sequence,group,patient_id,phase"
    (folder / "pairs.csv").write_text("\n".join([header, *rows]), "utf-8")
    assert sorted(sample.group for sample in samples(load(folder))) == list("00112233")
    assert "'patient_id' as the group; unused: sequence, group, phase" in capsys.readouterr().out
    (folder / "pairs.csv").write_text(MANIFEST.replace("split", "phase"), "utf-8")
    assert ids(load(folder))["test"] == NAMES[6:]


@pytest.mark.parametrize(("column", "cell"), [("sequence", "T{1}"), ("study", "{0}")])
def test_patient_ids_join_a_manifests_groups(tmp_path, column, cell):
    rows = [f"image,mask,{column}"]
    for n in range(8):
        write_dicom(tmp_path / f"scans/IM{n}", pair(n)[0], "RGB", PatientID=f"p{n // 2}")
        save(tmp_path / f"drawn/{n}.png", pair(n)[1])
        rows.append(f"scans/IM{n},drawn/{n}.png,{cell.format(n, n % 2)}")
    (tmp_path / "pairs.csv").write_text("\n".join(rows))
    groups = {(seed_of(sample) // 2, sample.group) for sample in samples(load(tmp_path))}
    assert len(groups) == len({group for _, group in groups}) == 4


@pytest.mark.parametrize("mask", ["", "NA"])
def test_a_manifest_is_found_though_its_first_image_has_no_mask(folder, mask):
    (folder / "pairs.csv").write_text(MANIFEST.replace("drawn/m0.png", mask), "utf-8")
    assert [sample.group for sample in samples(load(folder))] == list("0112233")


def test_split_lists_keep_their_patients(tmp_path):
    write_pairs(tmp_path)
    for split, numbers in (("train", range(9)), ("test", range(9, 12))):
        rows = [f"images/{n}.png,masks/{n}.png,p{n // 3}" for n in numbers]
        (tmp_path / f"{split}.csv").write_text("\n".join(["image,mask,patient", *rows]))
    dataset = load(tmp_path)
    assert all(sample.group == f"p{seed_of(sample) // 3}" for sample in samples(dataset))
    assert groups_are_apart(dataset)


def test_misspelt_paths_list_no_folder_twice(folder, monkeypatch):
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
    (folder / "a.csv").write_text(MANIFEST.replace("pics/", "PICS/").replace("/m", "/x"), "utf-8")
    (problem,) = read_manifest(folder / "a.csv").problems
    assert "line 2: there is no file 'drawn/x0.png'" in problem
    assert "7 more lines" in problem
    assert len(listed) == len(set(listed))
