"""What a run is: its model, recipe and data. A folder that holds another run is refused."""

import hashlib
import json
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from hst_jax.config.data import LOCATION_KEYS
from hst_jax.config.overrides import as_arguments, flatten
from hst_jax.config.sizes import POD_KEYS
from hst_jax.console import say
from hst_jax.data.dataset import Dataset, seen_before
from hst_jax.data.patients import patient_hashes
from hst_jax.errors import UserError
from hst_jax.runs.folder import Run
from hst_jax.runs.weights import FILE_NAME, load_weights

# These say only how or where a run executes, or what it is called.
_FREE_SECTIONS = ("compute", "checkpoint", "log", "name", "presets")
_FREE_KEYS = tuple(f"data.{key}" for key in LOCATION_KEYS)
_PATH_KEYS = ("init_from", "model.pretrained")


def holds_results(run: Run) -> bool:
    """A start that failed before it saved anything leaves a folder that takes a mended config."""
    names = (FILE_NAME, "checkpoints", "history.jsonl")
    results = [name for name in names if (run.path / name).exists()]
    if run.exists():
        run.config()  # refuses another program's config.json
    elif results:
        raise UserError(
            f"{run.path} holds {results[0]} but no config.json, so it cannot be resumed. "
            "Give another --workdir."
        )
    return bool(results)


def record(run: Run, config: ConfigDict, dataset: Dataset) -> None:
    data = {
        "fingerprint": dataset.fingerprint,
        "notes": list(dataset.notes),
        "signatures": dataset.signatures("train") | dataset.signatures("validation"),
        "patients": patient_hashes(dataset),
    }
    if config.init_from:
        data["init_from_digest"] = _digest(config.init_from)
        _inherit_seen_images(data, config.init_from, dataset)
    splits = {name: [sample.id for sample in samples] for name, samples in dataset.splits.items()}
    run.create(config.to_dict(), splits, data)


def check_same_run(run: Run, config: ConfigDict, dataset: Dataset) -> None:
    stored, wanted = flatten(run.config()), flatten(json.loads(json.dumps(config.to_dict())))
    changed = [
        key
        for key in sorted(stored.keys() | wanted.keys())
        if _identifying(key, stored.get(key)) != _identifying(key, wanted.get(key))
    ]
    advice = "Give another --workdir, or the same settings and data to resume."
    if "model.name" in changed:
        changed = ["model.name"]
    elif settable := {key: stored[key] for key in changed if key in stored and key in wanted}:
        advice += f" Its settings are:\n  {as_arguments(settable)}"
    differences = [
        f"{key} is {stored.get(key)!r} there and {wanted.get(key)!r} here" for key in changed
    ]
    data = run.data()
    if data["fingerprint"] != dataset.fingerprint:
        differences.append(f"the data differs: {_data_difference(run, dataset)}")
    renamed = config.init_from and stored["init_from"] not in ("", config.init_from)
    if renamed and data["init_from_digest"] != _digest(config.init_from):
        differences.append(f"init_from holds other weights than {stored['init_from']} did")
    if differences:
        listed = "".join(f"\n  {difference}" for difference in sorted(differences))
        raise UserError(f"{run.path} holds another run:{listed}\n{advice}")


def keep_pod_recipe(run: Run, config: ConfigDict) -> None:
    """A `pod` run that resumes on another device count keeps the recipe that it began with."""
    stored = run.config()["train"]
    if config.train.pod_devices and stored["pod_devices"] not in (0, config.train.pod_devices):
        say(f"Keeping the batch, rate and epochs chosen for {stored['pod_devices']} devices.")
        config.train.update({key: stored[key] for key in POD_KEYS})


def _identifying(key: str, value: Any) -> Any:
    # train.steps is stored resolved, and so speaks for the epochs.
    if key.partition(".")[0] in _FREE_SECTIONS or key in (*_FREE_KEYS, "train.epochs"):
        return None
    return bool(value) if key in _PATH_KEYS else value


def _data_difference(run: Run, dataset: Dataset) -> str:
    for name, ids in run.splits().items():
        if changed := set(ids) ^ {sample.id for sample in dataset.splits[name]}:
            return f"{len(changed)} images joined or left '{name}', such as {min(changed)}"
    return "the names are the same, but the content of an image or mask changed"


def _digest(source: str) -> str:
    digest = hashlib.sha256()
    for array in jax.tree.leaves(load_weights(source).variables):
        digest.update(array.tobytes())
    return digest.hexdigest()


def _inherit_seen_images(data: dict[str, Any], source: str, dataset: Dataset) -> None:
    """What the earlier run trained on has shaped these weights too."""
    path = epath.Path(source)
    earlier = Run(path.parent if path.name == FILE_NAME else path)
    if not (earlier.path.is_dir() and earlier.exists()):
        data["notes"].append("Fine-tuned from weights whose training images are not known.")
        return
    signatures = earlier.data()["signatures"]
    data["signatures"] |= {f"init_from/{name}": value for name, value in signatures.items()}
    data["patients"] = earlier.data().get("patients", {}) | data["patients"]
    if leaked := seen_before(dataset, signatures):
        data["notes"].append(
            f"Leak: the run that this one was fine-tuned from had seen {len(leaked)} of its "
            f"{len(dataset.splits['test'])} test images, or near copies."
        )
        say(data["notes"][-1])
