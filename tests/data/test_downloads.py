import functools
import hashlib
import http.server
import shutil
import threading

import pytest

from hst_jax.data import downloads
from hst_jax.errors import UserError
from tests.data.builders import ids, load, write_pairs

LISTS = {"train.txt": "0\n1\n2\n3\n4\n5\n6\n7\n8\n", "val.txt": "9\n10\n11\n"}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A small Kvasir-SEG and its lists on a loopback server."""
    folder = tmp_path / "site"
    write_pairs(tmp_path / "packed/Kvasir-SEG")
    shutil.make_archive(folder / "kvasir-seg", "zip", tmp_path / "packed")
    for name, text in LISTS.items():
        (folder / name).write_bytes(text.encode())
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        hashes = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in LISTS.items()}
        monkeypatch.setattr(downloads, "KVASIR_URL", f"{address}/kvasir-seg.zip")
        monkeypatch.setattr(downloads, "KVASIR_PAIRS", 12)
        monkeypatch.setattr(downloads, "LISTS_URL", address)
        monkeypatch.setattr(downloads, "LIST_HASHES", hashes)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HST_JAX_CACHE", str(tmp_path / "cache"))
        server.folder = folder
        yield server
        server.shutdown()


def test_kvasir_is_downloaded_once_with_its_lists_and_terms(site, capsys):
    dataset = load("", source="kvasir")
    assert ids(dataset)["test"] == ["10", "11", "9"]
    assert "research and education" in capsys.readouterr().out
    shutil.rmtree(site.folder)
    assert load("", source="kvasir").fingerprint == dataset.fingerprint


def test_missing_lists_are_fetched_but_not_into_the_users_folder(site, tmp_path):
    assert ids(load(tmp_path / "packed", source="kvasir"))["test"] == ["10", "11", "9"]
    assert not list((tmp_path / "packed").rglob("*.txt"))


def test_offline_says_what_to_do_and_never_splits_at_random(site, tmp_path):
    site.RequestHandlerClass = lambda *_: None  # hangs up on every request
    with pytest.raises(UserError, match=r"(?s)offline.*data\.root"):
        load("", source="kvasir")
    with pytest.raises(UserError, match=r"(?s)offline.*train\.txt and val\.txt"):
        load(tmp_path / "packed", source="kvasir")


@pytest.mark.parametrize(("name", "message"), [("kvasir-seg.zip", "zip"), ("val.txt", "checksum")])
def test_a_bad_download_is_not_kept(site, name, message):
    whole = (site.folder / name).read_bytes()
    (site.folder / name).write_bytes(whole[: len(whole) // 2])
    with pytest.raises(UserError, match=message):
        load("", source="kvasir")
    (site.folder / name).write_bytes(whole)
    assert len(ids(load("", source="kvasir"))["test"]) == 3


def test_the_unpacked_files_are_counted(site, monkeypatch):
    monkeypatch.setattr(downloads, "KVASIR_PAIRS", 13)
    with pytest.raises(UserError, match="12 images and 12 masks, not 13"):
        load("", source="kvasir")
