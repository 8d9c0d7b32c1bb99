"""Fetching Kvasir-SEG and its authors' split lists."""

import functools
import time
import warnings
import zipfile
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

import pooch
import requests
from urllib3.exceptions import InsecureRequestWarning

from hst_jax.console import has_live_display, say, track
from hst_jax.data.store import built_once
from hst_jax.errors import UserError
from hst_jax.io.network import Failure, diagnose

KVASIR_URL = "https://datasets.simula.no/downloads/kvasir-seg.zip"
KVASIR_HASH = "03b30e21d584e04facf49397a2576738fd626815771afbbf788f74a7153478f7"
KVASIR_TERMS = (
    "Kvasir-SEG (Jha et al., MMM 2020) is for research and education only, and work that uses it "
    "must cite its paper."
)
LISTS_URL = (
    "https://raw.githubusercontent.com/DebeshJha/Kvasir-SEG/"
    "6f375457209b27b1da42dbc5734ab271060b15dc/Data-split"
)
LIST_HASHES = {
    "train.txt": "49992c7c6c80abf02032050d4ae754236da3ba1041f609659ad0043ff6d1795c",
    "val.txt": "d9b48bd3d980324edb39df97764fdbb5489b2583f088fb49c659b76f6d20876b",
}
_PAUSES = (2, 8, 30)  # seconds before each further try
_TIMEOUT = 30
_CHUNK = 2**16


def kvasir_folder(cache: Path) -> Path:
    by_hand = (
        f"Fetch {KVASIR_URL} on any machine, unpack it, and pass --config.data.root=FOLDER. "
        "Without any data, --config=demo works offline."
    )

    def fetch(folder: Path) -> None:
        say(f"Downloading Kvasir-SEG (46 MB) from {KVASIR_URL}\n{KVASIR_TERMS}")
        with requests.Session() as session:
            # This server leaves out part of its certificate chain. The checksum vouches for it.
            session.mount(urljoin(KVASIR_URL, "/"), _Unverified())
            archive = _retrieve(session, KVASIR_URL, KVASIR_HASH, folder, by_hand)
        try:
            with zipfile.ZipFile(archive) as opened:
                opened.extractall(folder)
        except OSError as error:
            raise UserError(
                f"Could not unpack Kvasir-SEG in {cache}: {error.strerror}.\n"
                "Make room there, or pass another folder as --config.data.cache_dir=FOLDER."
            ) from error
        archive.unlink()

    return built_once(cache / "downloads" / "kvasir-seg", fetch)


def kvasir_lists(cache: Path) -> dict[str, Path]:
    by_hand = (
        f"Scores are only comparable on the authors' 880/120 split. Fetch train.txt and val.txt "
        f"from {LISTS_URL}/ on any machine, and put them beside the images folder."
    )

    def fetch(folder: Path) -> None:
        say(f"Downloading Kvasir-SEG's split lists from {LISTS_URL}")
        with requests.Session() as session:
            for name, digest in LIST_HASHES.items():
                _retrieve(session, f"{LISTS_URL}/{name}", digest, folder, by_hand)

    folder = built_once(cache / "downloads" / "kvasir-seg-lists", fetch)
    return {"train": folder / "train.txt", "validation": folder / "val.txt"}


class _Unverified(requests.adapters.HTTPAdapter):
    """Takes any certificate, and so tells the server nothing secret."""

    def send(self, request: requests.PreparedRequest, *args: Any, **options: Any) -> Any:
        request.headers.pop("Authorization", None)  # from ~/.netrc
        options["verify"] = False
        with warnings.catch_warnings(action="ignore", category=InsecureRequestWarning):
            return super().send(request, *args, **options)


def _retrieve(session: requests.Session, url: str, digest: str, folder: Path, by_hand: str) -> Path:
    pooch.get_logger().setLevel("WARNING")
    name = url.rsplit("/", 1)[1]
    downloader = functools.partial(_stream, session)
    # urllib3's retries miss a body that is cut, and pooch's would repeat a 404.
    for pause in (*_PAUSES, None):
        try:
            return Path(pooch.retrieve(url, digest, name, folder, downloader=downloader))
        except OSError as error:  # which includes every error of `requests`
            failure = diagnose(error)
        except ValueError:
            failure = Failure("what arrived has the wrong SHA-256 checksum, and was deleted")
        if pause is None or not failure.passing:
            break
        say(f"Trying again in {pause} seconds: {failure.cause}.")
        time.sleep(pause)
    raise UserError(f"Could not download {url} into {folder.parent}: {failure.cause}\n{by_hand}")


def _stream(session: requests.Session, url: str, path: str, _: object) -> None:
    with session.get(url, stream=True, timeout=_TIMEOUT) as response, open(path, "wb") as file:
        response.raise_for_status()
        chunks = response.iter_content(_CHUNK)
        if has_live_display():
            size = int(response.headers.get("Content-Length", 0))
            chunks = track(chunks, "Downloading", size // _CHUNK + 1)
        file.writelines(chunks)
