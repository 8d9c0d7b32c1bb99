"""Run folders with real data and random weights, made without training."""

import numpy as np
from PIL import Image

from hst_jax.config.data import DataSettings
from hst_jax.data.dataset import load_dataset
from hst_jax.data.patients import patient_hashes
from hst_jax.runs.folder import Run
from tests.evaluation.drawing import save
from tests.inference.stored import photograph, weights_file


def labelled(folder, seeds, classes=2):
    for seed in seeds:
        pixels = photograph(seed, (40 + seed % 5, 52))
        labels = np.digitize(pixels[..., 0], [120, 160][: classes - 1]).astype(np.uint8)
        save(folder / "images", {f"i{seed}": Image.fromarray(pixels)})
        save(folder / "masks", {f"i{seed}": labels}, scale=255 // (classes - 1))
    return folder


def stand_in_for_training(config, workdir, seed=0):
    dataset = load_dataset(DataSettings(**config.data.to_dict()))
    run = Run(workdir)
    weights_file(run.path, classes=dataset.classes, seed=seed)
    run.create(
        config.to_dict(),
        {split: [sample.id for sample in samples] for split, samples in dataset.splits.items()},
        {
            "fingerprint": dataset.fingerprint,
            "notes": dataset.notes,
            "signatures": dataset.signatures("train") | dataset.signatures("validation"),
            "patients": patient_hashes(dataset),
        },
    )
    run.write_history([{"step": config.train.steps, "loss": 1.0, "validation_dice": 0.5}])
