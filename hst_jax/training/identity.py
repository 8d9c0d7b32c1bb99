"""What a run was made from: its data and any earlier weights."""

import hashlib
from collections.abc import Collection
from typing import Any

import jax
from etils import epath

from hst_jax.config.settings import Settings
from hst_jax.console import say
from hst_jax.data.class_map import ClassMap
from hst_jax.data.dataset import Dataset, load_stored, seen_before
from hst_jax.data.patients import patient_hashes
from hst_jax.errors import UserError
from hst_jax.runs.folder import Run
from hst_jax.runs.weights import FILE_NAME, load_weights
from hst_jax.training.resuming import refuse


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


def record(run: Run, settings: Settings, chosen: Collection[str], dataset: Dataset) -> None:
    data = {
        "fingerprint": dataset.fingerprint,
        "notes": list(dataset.notes),
        "signatures": dataset.signatures("train") | dataset.signatures("validation"),
        "patients": patient_hashes(dataset),
    }
    if settings.init_from:
        data["init_from_digest"] = _digest(settings.init_from)
        _inherit_seen_images(data, settings.init_from, dataset)
    splits = {name: [sample.id for sample in samples] for name, samples in dataset.splits.items()}
    run.create(settings.to_dict() | {"command": {"chosen": sorted(chosen)}}, splits, data)


def own_data(run: Run, settings: Settings) -> Dataset:
    """In the run's own split and classes, whatever a new run would draw or infer."""
    try:
        classes = ClassMap.from_json(load_weights(run.path).classes)
    except UserError:  # it has no whole weights yet
        classes = None
    try:
        return load_stored(settings.data, classes, run.splits(), run.data()["fingerprint"])
    except UserError as error:
        raise UserError(
            f"{error}\nTo resume {run.path}, give the data that it began with as "
            "--config.data.root=FOLDER. For other data, give another --workdir."
        ) from error


def check_same_inputs(run: Run, settings: Settings, dataset: Dataset) -> None:
    data, source = run.data(), run.settings().init_from
    if data["fingerprint"] != dataset.fingerprint:
        refuse(run, ["the data differs"])
    if settings.init_from != source and data["init_from_digest"] != _digest(settings.init_from):
        refuse(run, [f"init_from holds other weights than {source} did"])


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
