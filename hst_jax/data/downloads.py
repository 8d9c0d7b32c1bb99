"""Fetching Kvasir-SEG and its authors' split lists."""

import zipfile
from pathlib import Path

import pooch

from hst_jax.console import has_live_display, say
from hst_jax.data.files import find_images
from hst_jax.data.store import built_once
from hst_jax.errors import UserError

KVASIR_URL = "https://datasets.simula.no/downloads/kvasir-seg.zip"
KVASIR_PAIRS = 1000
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


def kvasir_folder(cache: Path) -> Path:
    """The zip has no confirmed checksum, so its unpacked files are counted and decoded instead."""
    by_hand = (
        f"Fetch {KVASIR_URL} on any machine, unpack it, and pass --config.data.root=FOLDER. "
        "Without any data, --config=demo works offline."
    )

    def fetch(folder: Path) -> None:
        say(f"Downloading Kvasir-SEG (46 MB) from {KVASIR_URL}\n{KVASIR_TERMS}")
        archive = _retrieve(KVASIR_URL, None, folder, by_hand)
        try:
            with zipfile.ZipFile(archive) as opened:
                opened.extractall(folder)
        except zipfile.BadZipFile:
            raise UserError(f"{KVASIR_URL} did not send a whole zip file.\n{by_hand}") from None
        archive.unlink()
        folders = [path.parent.name for path in find_images(folder)]
        images, masks = folders.count("images"), folders.count("masks")
        if (images, masks) != (KVASIR_PAIRS, KVASIR_PAIRS):
            raise UserError(
                f"The download holds {images} images and {masks} masks, not {KVASIR_PAIRS} of "
                f"each.\n{by_hand}"
            )

    return built_once(cache / "downloads" / "kvasir-seg", fetch)


def kvasir_lists(cache: Path) -> dict[str, Path]:
    by_hand = (
        f"Scores are only comparable on the authors' 880/120 split. Fetch train.txt and val.txt "
        f"from {LISTS_URL}/ on any machine, and put them beside the images folder."
    )

    def fetch(folder: Path) -> None:
        say(f"Downloading Kvasir-SEG's split lists from {LISTS_URL}")
        for name, digest in LIST_HASHES.items():
            _retrieve(f"{LISTS_URL}/{name}", digest, folder, by_hand)

    folder = built_once(cache / "downloads" / "kvasir-seg-lists", fetch)
    return {"train": folder / "train.txt", "validation": folder / "val.txt"}


def _retrieve(url: str, digest: str | None, folder: Path, by_hand: str) -> Path:
    pooch.get_logger().setLevel("WARNING")
    name = url.rsplit("/", 1)[1]
    try:
        return Path(pooch.retrieve(url, digest, name, folder, progressbar=has_live_display()))
    except OSError as error:  # which includes every error of `requests`
        cause = f"{type(error).__name__}; is this machine offline?"
    except ValueError:
        cause = "its checksum is not the known one"
    raise UserError(f"Could not download {url} ({cause}).\n{by_hand}")
