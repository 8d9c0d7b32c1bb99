import errno
import hashlib
import itertools
import shutil
import socket
import zipfile
from pathlib import Path

import pytest
import requests
import trustme

from hst_jax.data.sources import downloads
from hst_jax.errors import UserError
from tests.data.builders import ids, load, write_pairs
from tests.serving import serve, without_dns

LISTS = {"train.txt": b"0\n1\n2\n3\n4\n5\n6\n7\n8\n", "val.txt": b"9\n10\n11\n"}
ZIP = "kvasir-seg.zip"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A small Kvasir-SEG and its lists on a loopback server."""
    write_pairs(tmp_path / "packed/Kvasir-SEG")
    archive = shutil.make_archive(tmp_path / "kvasir-seg", "zip", tmp_path / "packed")
    files = LISTS | {ZIP: Path(archive).read_bytes()}
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    with serve(files) as server:
        monkeypatch.setattr(downloads, "KVASIR_URL", f"{server.url}/{ZIP}")
        monkeypatch.setattr(downloads, "KVASIR_HASH", hashes.pop(ZIP))
        monkeypatch.setattr(downloads, "LISTS_URL", server.url)
        monkeypatch.setattr(downloads, "LIST_HASHES", hashes)
        monkeypatch.setattr(downloads, "_PAUSES", (0, 0))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HST_JAX_CACHE", str(tmp_path / "cache"))
        yield server


@pytest.fixture
def broken_chain(site, tmp_path, monkeypatch):
    """Kvasir's server, whose root is trusted but which leaves out the certificate in between."""
    root = trustme.CA()
    root.cert_pem.write_to_path(tmp_path / "root.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "root.pem"))
    certificate = root.create_child_ca().issue_cert("127.0.0.1")
    with serve(site.files, certificate) as whole:
        assert requests.get(f"{whole.url}/{ZIP}").ok
    certificate.private_key_and_cert_chain_pem = trustme.Blob(
        certificate.private_key_pem.bytes() + certificate.cert_chain_pems[0].bytes()
    )
    with serve(site.files, certificate) as server:
        monkeypatch.setattr(downloads, "KVASIR_URL", f"{server.url}/{ZIP}")
        server.certificate = certificate
        yield server


def pictures(cache):
    return len(list(downloads.kvasir_folder(cache).rglob("*.png")))


def test_kvasir_is_downloaded_once_with_its_lists_and_terms(site, capsys):
    dataset = load("", source="kvasir")
    assert ids(dataset)["test"] == ["10", "11", "9"]
    assert "research and education" in capsys.readouterr().out
    site.files.clear()
    assert load("", source="kvasir").fingerprint == dataset.fingerprint


def test_missing_lists_are_fetched_but_not_into_the_users_folder(site, tmp_path):
    assert ids(load(tmp_path / "packed", source="kvasir"))["test"] == ["10", "11", "9"]
    assert not list((tmp_path / "packed").rglob("*.txt"))


def test_offline_says_what_to_do_and_never_splits_at_random(site, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", without_dns)
    with pytest.raises(UserError, match=r"(?s)DNS.*offline.*data\.root"):
        load("", source="kvasir")
    with pytest.raises(UserError, match=r"(?s)DNS.*offline.*train\.txt and val\.txt"):
        load(tmp_path / "packed", source="kvasir")


@pytest.mark.parametrize("name", [ZIP, "val.txt"])
def test_bytes_that_miss_the_checksum_are_not_kept(site, name, tmp_path):
    right = site.files[name]
    site.files[name] += b"\n"  # still a good zip, and a good list
    with pytest.raises(UserError, match="checksum"):
        load("", source="kvasir")
    assert len(site.requests) == (1 if name == ZIP else 3)
    assert not list((tmp_path / "cache").rglob(name))
    site.files[name] = right
    assert len(ids(load("", source="kvasir"))["test"]) == 3


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (503, "503 Service Unavailable"),
        (429, "429 Too Many Requests"),
        ("cut", "was cut"),
        ("hang up", "was cut"),
    ],
)
def test_a_passing_failure_is_tried_again_and_then_named(site, tmp_path, fault, cause):
    site.faults = iter([fault] * 5)
    with pytest.raises(UserError, match=cause):
        pictures(tmp_path)
    assert len(site.requests) == 3
    assert pictures(tmp_path) == 24


def test_a_silent_server_is_tried_again(site, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(downloads, "_TIMEOUT", 0.05)
    site.faults = itertools.repeat("stall")
    with pytest.raises(UserError, match="timed out"):
        pictures(tmp_path)
    assert capsys.readouterr().out.count("Trying again") == 2


@pytest.mark.parametrize("status", [403, 404])
def test_a_lasting_failure_is_named_at_once(site, tmp_path, status):
    site.faults = iter([status])
    with pytest.raises(UserError, match=f"answered {status}"):
        pictures(tmp_path)


def test_a_full_disk_is_not_blamed_on_the_network(site, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(downloads, "open", lambda *_: open("/dev/full", "wb"), raising=False)  # noqa: SIM115
        with pytest.raises(UserError, match="No space left"):
            pictures(tmp_path)
    assert len(site.requests) == 1
    monkeypatch.setattr(zipfile.ZipFile, "extractall", full)
    with pytest.raises(UserError, match=r"(?s)No space left.*cache_dir"):
        pictures(tmp_path)


@pytest.mark.filterwarnings("error::urllib3.exceptions.InsecureRequestWarning")
def test_the_checksum_stands_in_for_an_incomplete_chain(broken_chain, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert pictures(tmp_path) == 24
    assert "Authorization" not in broken_chain.requests[0]
    broken_chain.files[ZIP] += b"\n"
    with pytest.raises(UserError, match="checksum"):
        pictures(tmp_path / "other")


def test_every_other_connection_still_needs_a_whole_chain(broken_chain, tmp_path, monkeypatch):
    pictures(tmp_path)
    monkeypatch.setattr(downloads, "LISTS_URL", broken_chain.url)
    with pytest.raises(UserError, match=r"certificate.*local issuer"):
        downloads.kvasir_lists(tmp_path)
    with serve(broken_chain.files, broken_chain.certificate) as elsewhere:
        broken_chain.faults = iter([f"{elsewhere.url}/{ZIP}"])
        with pytest.raises(UserError, match=r"certificate.*local issuer"):
            pictures(tmp_path / "other")


def test_a_terminal_gets_the_same_bytes_under_a_progress_bar(site, tmp_path, monkeypatch):
    monkeypatch.setattr("hst_jax.console.console._force_terminal", True)
    assert pictures(tmp_path) == 24
