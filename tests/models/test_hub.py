import hashlib
import itertools
import socket
import time

import pytest
from huggingface_hub import constants

from hst_jax.config.presets import DINOV2_BASE, MODELS, SWIN_TINY
from hst_jax.errors import UserError
from hst_jax.models import hub
from hst_jax.models.pretrained import locate
from tests.serving import serve, without_dns

WEIGHTS = b"the right weights"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The hub, on a loopback server."""
    with serve({hub.FILE_NAME: WEIGHTS}) as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(time, "sleep", lambda _: None)  # between the hub's own tries
        monkeypatch.setitem(hub.HASHES, SWIN_TINY, hashlib.sha256(WEIGHTS).hexdigest())
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


def test_every_presets_weights_are_pinned():
    named = {preset["model"]["pretrained"] for preset in MODELS.values()} - {""}
    assert named | {DINOV2_BASE} == set(hub.HASHES)


def test_other_weights_under_a_pinned_name_are_refused_also_from_the_cache(site):
    site.files[hub.FILE_NAME] = b"other weights"
    for _ in range(2):
        with pytest.raises(UserError, match="checksum"):
            locate(SWIN_TINY)
    assert locate("someone/unpinned").read_bytes() == b"other weights"


def test_a_good_copy_is_kept_and_a_damaged_one_is_fetched_again(site, monkeypatch):
    path = locate(SWIN_TINY)
    assert (locate(SWIN_TINY), len(site.requests)) == (path, 1)
    path.write_bytes(WEIGHTS[::-1])
    assert locate(SWIN_TINY).read_bytes() == WEIGHTS
    path.write_bytes(WEIGHTS[::-1])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="offline"):
        locate(SWIN_TINY)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(404, "answered 404"), (503, "answered 503"), ("cut", "closed"), ("hang up", "disconnected")],
)
def test_a_failed_download_names_its_cause(site, fault, cause):
    site.faults = itertools.repeat(fault)
    with pytest.raises(UserError, match=f"(?s){cause}.*model.pretrained=FILE"):
        locate(SWIN_TINY)


def test_offline_names_its_cause(site, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", without_dns)
    with pytest.raises(UserError, match="DNS"):
        locate(SWIN_TINY)
