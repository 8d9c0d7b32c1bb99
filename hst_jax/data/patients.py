"""What a run remembers of its patients, to know them again among other images."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from hst_jax.config.data import DataSettings
from hst_jax.data.dataset import Dataset, Sample
from hst_jax.data.groups import BY_NAME, NAMED_PATIENT, group_in, name_pattern
from hst_jax.io.names import plain, stem

_ROUNDS = 10_000  # Runs store these hashes, so a change needs a migration.


def patient_hashes(dataset: Dataset) -> dict[str, list[str]]:
    """The groups and PatientIDs that shaped the model, hashed, under their salt.

    Whoever holds them can still test a guess, so they belong in the run folder and in no output.
    Groups that were found in file names are left out: the stored ids tell those.
    """
    samples = dataset.splits["train"] + dataset.splits["validation"]
    keys = {sample.group for sample in samples if dataset.group_kind != BY_NAME}
    patients = {sample.patient for sample in samples} - {None}
    if len(patients) > 1:  # One for all is an anonymiser's.
        keys |= patients
    hashes = _hashed(filter(None, keys), dataset.fingerprint)
    return {dataset.fingerprint: sorted(hashes.values())} if hashes else {}


def known_patients(dataset: Dataset, stored: Mapping[str, Any], own: DataSettings) -> list[str]:
    """The test ids whose patient a run has seen. `stored` is its data.json, `own` its settings."""
    samples = dataset.splits["test"]
    keys = {sample.id: _keys(sample) for sample in samples}
    patients = stored.get("patients", {})
    known = set()
    for salt, hashes in patients.items():
        seen = set(hashes)
        hashed = _hashed(set().union(*keys.values()), salt)
        known |= {name for name in keys if any(hashed[key] in seen for key in keys[name])}

    ids, pattern = list(stored["signatures"]), own.group_pattern
    if not pattern and own.use_groups and stored["fingerprint"] not in patients:
        pattern = name_pattern(ids) or NAMED_PATIENT
    groups = {group_in(stem(name), pattern) for name in ids} - {None}
    return sorted(known | {name for name in keys if group_in(stem(name), pattern) in groups})


def _keys(sample: Sample) -> set[str]:
    """A lone patient's folder makes no group, so the nearest folders are tried too."""
    return set(filter(None, (sample.group, sample.patient, *sample.image_path.parts[-4:-1])))


def _hashed(keys: Iterable[str], salt: str) -> dict[str, str]:
    def stretch(key: str) -> str:
        text = plain(key).encode(errors="surrogateescape")
        return hashlib.pbkdf2_hmac("sha256", text, salt.encode(), _ROUNDS, 12).hex()

    return {key: stretch(key) for key in keys}
