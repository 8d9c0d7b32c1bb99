import errno
import itertools
import os
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hst_jax.console import printable
from hst_jax.errors import UserError
from hst_jax.io.output_folder import EARLIER, LEDGER, OutputFolder
from hst_jax.io.privacy import without_folders
from hst_jax.io.writing import replace_file

OLD = {"a": "old a", "gone/b": "old b", "c": "old c"}
NEW = {"a": "new a", "gone/b": None, "c": "new c", "d": "new d"}


def put(folder, files, **options):
    with OutputFolder(folder, **options) as out:
        for name, text in files.items():
            out.write(name, text) if text else out.remove(name)


def texts(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != LEDGER)
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def test_our_files_are_replaced_and_others_stay(tmp_path):
    put(tmp_path, OLD)
    (tmp_path / "notes").write_text("mine")
    put(tmp_path, NEW)
    assert texts(tmp_path) == {"a": "new a", "c": "new c", "d": "new d", "notes": "mine"}
    assert sorted(os.listdir(tmp_path)) == [LEDGER, "a", "c", "d", "notes"]


@pytest.mark.parametrize("name", NEW)
def test_a_users_file_stops_all_and_the_remedy_works(tmp_path, name):
    folder = tmp_path / "my scores"
    put(folder, OLD)
    (folder / name).write_text("mine")
    with pytest.raises(UserError, match=name) as refusal:
        put(folder, NEW)
    put(shlex.split(str(refusal.value).rpartition("--out=")[2])[0], NEW)
    assert texts(folder) == OLD | {name: "mine"}


def test_an_edit_during_the_work_is_kept(tmp_path):
    put(tmp_path, OLD)

    def work():
        with OutputFolder(tmp_path) as out:
            out.write("a", "new a")
            (tmp_path / "a").write_text("mine")

    with pytest.raises(UserError, match="changed since"):
        work()
    assert texts(tmp_path) == OLD | {"a": "mine"}


def test_whichever_step_fails_all_stays_as_it_was(tmp_path, monkeypatch):
    put(tmp_path, OLD)
    replace = os.replace
    for failing in itertools.count():
        calls = itertools.count()

        def flaky(source, target, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            replace(source, target)

        monkeypatch.setattr(os, "replace", flaky)
        try:
            put(tmp_path, NEW)
            break
        except UserError as error:
            message = str(error)
        assert message.startswith(f"Could not write {tmp_path}/")
        assert texts(tmp_path) == OLD
    assert failing == 11  # three staged, three out, three in, and the ledger twice
    assert texts(tmp_path)["a"] == "new a"


def test_a_file_that_only_looks_ours_is_set_aside(tmp_path):
    (tmp_path / "a").write_text("ours, or edited")
    for _ in range(2):
        put(tmp_path, {"a": "new"}, looks_ours=lambda path: True)
    assert texts(tmp_path) == {"a": "new", f"{EARLIER}/copy-1/a": "ours, or edited"}


def test_a_bucket_is_guarded_alike(bucket):
    put("gs://bucket/out", OLD)
    put("gs://bucket/out", NEW)
    assert [name.rpartition("/")[2] for name in bucket.find("gs://bucket")] == [LEDGER, *"acd"]
    bucket.pipe("gs://bucket/out/a", b"mine")
    with pytest.raises(UserError, match="changed since"):
        put("gs://bucket/out", OLD)


def test_a_failed_write_names_its_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*history\.jsonl"):
        replace_file(tmp_path / "history.jsonl", b"x")
    assert not os.listdir(tmp_path)


def test_absolute_paths_lose_their_folders(tmp_path):
    home = tmp_path / "Doe, Jane/my data"
    home.mkdir(parents=True)
    texts = {
        f"{home}/masks/a b.png is not like images/a.png.": "a b.png is not like images/a.png.",
        f"{home} + {home}//run/": "my data + run/",
        "(model.pretrained='/gone/away/swin')": "(model.pretrained='swin')",
        "gs://bucket/run, 1 / 2, --pattern='/(p.)/'": "gs://bucket/run, 1 / 2, --pattern='/(p.)/'",
    }
    assert without_folders({"notes": list(texts), "n": 3}) == {"notes": [*texts.values()], "n": 3}
    assert without_folders(f"{home}/masks/a.png", below=home) == "masks/a.png"


@given(st.text("a é\n\r\x1b\x07\x9b\u202e\udcff"))
def test_only_printable_text_reaches_the_terminal(text):
    assert printable(text).replace("\r\n", "").replace("\n", "").isprintable()
    assert printable(text).count("é") == text.count("é")
