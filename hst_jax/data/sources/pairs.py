"""From the `data.*` keys to a list of pairs with their ids, groups and given splits."""

import contextlib
import dataclasses
import os
from pathlib import Path

from hst_jax.config.data import DataSettings
from hst_jax.data.groups import assign_groups
from hst_jax.data.listing import Listing
from hst_jax.data.sources import downloads, known
from hst_jax.data.sources.folder_names import place_of
from hst_jax.data.sources.layouts import list_folder
from hst_jax.data.sources.manifests import is_manifest, read_manifest
from hst_jax.data.sources.split_lists import apply_list_groups, apply_split_lists, find_split_lists
from hst_jax.data.sources.synthetic import synthetic_folder
from hst_jax.data.sources.tfds_source import list_tfds
from hst_jax.data.store import local_cache
from hst_jax.errors import UserError
from hst_jax.io.names import has_volume_suffix, image_ids, some
from hst_jax.io.volumes.files import is_volume
from hst_jax.io.writing import is_remote


def list_pairs(settings: DataSettings, again: bool = False) -> Listing:
    """`again` is for a run's own data, which its stored fingerprint and split will check.

    A question then has the answer that the usual names give, so files that were added since, such
    as predictions, do not stop the run.
    """
    listing = list_tfds(settings) if settings.tfds_name else _list_files(settings, again)
    paths = [entry.alias or entry.image for entry in listing.entries]
    for entry, name in zip(listing.entries, image_ids(paths), strict=True):
        entry.id = name
    listing.entries.sort(key=lambda entry: entry.id)
    if not listing.entries:
        return listing

    with contextlib.suppress(UserError):  # The audit names it, with all other unreadable files.
        listing.noun = "volume" if is_volume(listing.entries[0].mask) else "image"
    lists = find_split_lists(listing.lists)
    if settings.source == "kvasir":
        listing.notes.append(downloads.KVASIR_TERMS)
        if "train" not in lists or len(lists) < 2:
            lists = downloads.kvasir_lists(local_cache(settings))
    elif settings.source == "synthetic":
        listing.notes.append("The images are synthetic: scores say nothing about real data.")
    is_own = settings.source == "folder"
    source = known.recognise(listing) if is_own else settings.source
    if is_own and source != "folder":
        listing.remarks.append(f"Recognised the {source} data set, and used its known groups.")
    known.apply_known(listing, source, settings)
    in_folders = {entry.split for entry in listing.entries} - {""}
    if lists and (len(in_folders) < 2 or lists.keys() - in_folders):
        apply_split_lists(listing, lists, again)
    apply_list_groups(listing, lists)
    _check_unsplit(listing)
    assign_groups(listing, settings)
    return listing


def _list_files(settings: DataSettings, again: bool) -> Listing:
    root = _root(settings)
    has_patterns = bool(settings.images or settings.masks)
    if root.is_file() and root.suffix.lower() == ".json":
        root, settings = root.parent, dataclasses.replace(settings, masks=root.name)
    elif root.is_file() and has_patterns:
        raise UserError(f"{root} is a manifest. With data.images or data.masks, give a folder.")
    elif root.is_file():
        return read_manifest(root)
    listing = list_folder(root, settings, again)
    # A manifest in the folder knows groups and splits that the file names do not.
    manifests = [
        path
        for path in listing.lists
        if path.parent == root
        and path.suffix.lower() in (".csv", ".tsv")
        and not find_split_lists([path])
        and settings.source == "folder"
        and not has_patterns
        and is_manifest(path, or_empty=not again)
    ]
    if len(manifests) > 1:
        raise UserError(f"{some(manifests)} are all manifests. Give one of them as data.root.")
    if not manifests:
        return listing
    listed = read_manifest(manifests[0])
    if listed.problems and listing.entries:
        listed.problems.append(f"To pair by file name instead, move {manifests[0].name} away.")
    listed.lists, listed.modalities = listing.lists, listing.modalities
    listed.remarks.append(f"Read the pairs from {manifests[0]}.")
    left_out = {entry.image for entry in listing.entries} - {e.image for e in listed.entries}
    if left_out:
        names = some(sorted(path.name for path in left_out))
        listed.remarks.append(f"Left out {len(left_out)} pairs that it does not list: {names}.")
    return listed


def _root(settings: DataSettings) -> Path:
    if settings.source == "synthetic":
        return synthetic_folder(settings)
    if not settings.root and settings.source == "kvasir":
        return downloads.kvasir_folder(local_cache(settings))
    if not settings.root:
        where = known.WHERE_TO_GET.get(settings.source)
        first = f"Download {where}, unpack it, and pass" if where else "Pass"
        raise UserError(f"data.root is not set. {first} --config.data.root=FOLDER.")
    root = Path(os.path.abspath(os.path.expanduser(settings.root)))
    if is_remote(settings.root):
        raise UserError(f"data.root is {settings.root}. Copy or mount it as a local folder first.")
    if not root.exists():
        raise UserError(f"{root} does not exist. data.root is a folder or a CSV manifest.")
    if has_volume_suffix(root):
        raise UserError(f"{root} is one volume. Give the folder that holds all scans and masks.")
    if root.is_file() and root.suffix.lower() in (".zip", ".gz", ".tar", ".tgz", ".rar", ".7z"):
        raise UserError(f"{root} is an archive. Unpack it, and give the folder.")
    return root


def _check_unsplit(listing: Listing) -> None:
    """Beside a given split, a folder such as test_external/ must never be trained on."""
    splits = {entry.split for entry in listing.entries}
    if "" not in splits or len(splits) == 1:
        return
    top = os.path.commonpath([entry.image.parent for entry in listing.entries])
    loose = [entry.image.parent.relative_to(top) for entry in listing.entries if not entry.split]
    folders = sorted({Path(*folder.parts[:1]).as_posix() for folder in loose})
    # A lone images/ beside test/ can only be the training set.
    if "train" in splits or len(folders) > 1 or place_of(Path(folders[0]).parts).folders:
        listing.problems.append(
            f"The data under {top} is split by {listing.split_origin}, but {len(loose)} pairs are "
            f"in no split: those in {some(folders)}. Move them into train/, val/ or test/, or out "
            "of the data. A further test set can be scored on its own, with eval --data."
        )
