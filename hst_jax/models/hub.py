"""Weights from the Hugging Face hub. Those that the presets name are pinned by checksum."""

import hashlib
import re
from pathlib import Path

import huggingface_hub

from hst_jax.cache import ensure_user_cache
from hst_jax.config.presets import DINOV2_BASE, DINOV2_SMALL, SWIN_TINY, SWIN_TINY_22K
from hst_jax.console import say
from hst_jax.errors import UserError
from hst_jax.io.network import diagnose

FILE_NAME = "model.safetensors"
# By content and not by commit, because a mirror of the hub may serve only the main branch.
HASHES = {
    SWIN_TINY: "a941acf68a76b365d67738d6c6dce4f0db3ea5224b7cff856d3f8f3753502d29",
    SWIN_TINY_22K: "ccf222293c0b68831517657388e1adbb58094d6cf7c65938abd37f7bf782aa1f",
    DINOV2_SMALL: "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    DINOV2_BASE: "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
}


def is_name(source: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) is not None


def download(name: str) -> Path:
    """A model's weights in the hub's cache. A good copy there spares the network."""
    by_hand = (
        f"Fetch https://huggingface.co/{name}/resolve/main/{FILE_NAME} on any machine and pass "
        "--config.model.pretrained=FILE, or train a model that needs none: --config=custom:unet, "
        "or random weights with --config.model.pretrained="
    )
    ensure_user_cache()
    cached = huggingface_hub.try_to_load_from_cache(name, FILE_NAME)
    if isinstance(cached, str):
        if _is_as_pinned(name, cached):
            return Path(cached)
        say(f"{cached} has the wrong SHA-256 checksum. Downloading it again.")
    try:
        path = huggingface_hub.hf_hub_download(
            name, FILE_NAME, force_download=isinstance(cached, str)
        )
    except Exception as error:  # the hub lets through its HTTP library's errors, and Xet's
        raise UserError(
            f"Could not download the pretrained weights {name}: {diagnose(error).cause}\n{by_hand}"
        ) from error
    if not _is_as_pinned(name, path):
        raise UserError(
            f"The hub sent other weights for {name} than the presets were made with: the SHA-256 "
            f"checksum of {path} is not {HASHES[name]}.\nPass a copy that has this checksum as "
            "--config.model.pretrained=FILE, or start from random weights with "
            "--config.model.pretrained="
        )
    return Path(path)


def _is_as_pinned(name: str, path: str) -> bool:
    if name not in HASHES:
        return True
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == HASHES[name]
