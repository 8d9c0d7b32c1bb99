"""nnU-Net 2D: its own fingerprint, preprocessing, network, augmentation, loss and predictor.

Its plan is cut to a CPU's size, and its loop of epochs gives way to the clock.
"""

import functools
import itertools
import json
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.experiment_planning.dataset_fingerprint import fingerprint_extractor
from nnunetv2.experiment_planning.experiment_planners.resampling import resample_with_torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from benchmarks.race.peer import DEVICE, clock, make_fast, scores
from benchmarks.race.settings import NnUNet as Settings

_MODEL = "Dataset001_Race/nnUNetTrainer__nnUNetPlans_torchres__2d"
_CASES_HELD = 4000


def train(
    folder: Path, settings: Settings, raw: Path, seed: int, deadline: float
) -> dict[str, float]:
    np.random.seed(seed)
    torch.manual_seed(seed)
    os.environ.update(nnUNet_raw=str(raw), nnUNet_results=str(folder))
    os.environ.update(nnUNet_preprocessed=os.environ["HST_JAX_CACHE"])
    plans, description = _preprocess(settings)
    if DEVICE.type == "cpu":
        os.environ.update(nnUNet_n_proc_DA="0")  # workers would take the step's cores
    trainer = nnUNetTrainer(plans | {"continue_training": False}, "2d", "all", description, DEVICE)
    trainer.enable_deep_supervision = settings.deep_supervision
    trainer.on_train_start()
    make_fast(trainer.network.train())
    if settings.adam:
        trainer.optimizer = torch.optim.AdamW(
            trainer.network.parameters(),
            weight_decay=trainer.weight_decay,
            amsgrad=True,
            fused=True,
        )
    if DEVICE.type == "cpu":
        _hold_in_memory(trainer.dataloader_train.data_loader._data)
    steps, seconds = 0, deadline - time.time()
    for done in clock(deadline):
        trainer.optimizer.param_groups[0]["lr"] = settings.rate * (1 - done) ** 0.9
        trainer.train_step(next(trainer.dataloader_train))
        steps += 1
    trainer.on_train_end()
    return {
        "steps": steps,
        "seconds_in_steps": seconds,
        "patch": trainer.configuration_manager.patch_size,
    }


def predict(folder: Path, settings: Settings, images: Path, out: Path, mirrored: bool) -> None:
    """From files to files. On few cores, its sequential way saves starting workers."""
    predictor = nnUNetPredictor(use_mirroring=mirrored, device=DEVICE, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(folder / _MODEL), ("all",))
    make_fast(predictor.network)
    cases = itertools.groupby(sorted(map(str, images.iterdir())), lambda f: f.rpartition("_")[0])
    predictor.predict_from_files_sequential([list(files) for _, files in cases], str(out))


def score(
    folder: Path, settings: Settings, samples: Sequence[Any], images: Path, mirrored: bool = True
) -> dict[str, float]:
    """Mirrored along both axes, as nnU-Net does by default."""
    with tempfile.TemporaryDirectory() as out:
        predict(folder, settings, images, Path(out), mirrored)
        files = sorted(Path(out).glob("case*"))
        return scores(samples, (sitk.GetArrayFromImage(sitk.ReadImage(file)) for file in files))


def _preprocess(settings: Settings) -> tuple[dict[str, Any], dict[str, Any]]:
    """The plans and dataset.json. Of its planners, this one resamples fastest."""
    cores = torch.get_num_threads()
    extractor = fingerprint_extractor.DatasetFingerprintExtractor(1, cores)
    extractor.num_foreground_voxels_for_intensitystats = 10**6  # a hundredth of its own
    extractor.run()
    planner = resample_with_torch.nnUNetPlanner_torchres(1)
    planner.UNet_base_num_features = settings.width
    planner.UNet_max_features_2d = 8 * settings.width
    plans = planner.plan_experiment()

    own = plans["configurations"]["2d"]
    median = np.array(own["median_image_size_in_voxels"])
    shrink = max(median.max() / settings.size, 1) if settings.size else 1
    patch = np.minimum(np.rint(median / shrink), settings.patch).astype(int)
    spacing = shrink * np.array(own["spacing"])
    own |= planner.get_plans_for_configuration(spacing, patch, own["data_identifier"], 0, {})
    own["batch_size"] = settings.batch
    if settings.batch_norm:
        own["architecture"]["arch_kwargs"]["norm_op"] = "torch.nn.BatchNorm2d"
    for kind in ("data", "seg"):  # each worker has one core
        own[f"resampling_fn_{kind}_kwargs"]["num_threads"] = 1
    own["resampling_fn_probabilities_kwargs"]["num_threads"] = cores
    planner.save_plans(plans)
    DefaultPreprocessor(verbose=False).run(1, "2d", planner.plans_identifier, cores)
    return json.loads(json.dumps(plans)), planner.dataset_json


def _hold_in_memory(cases: Any) -> None:
    """Opening three files for each example would take longer than a small step."""
    load = cases.load_case

    @functools.lru_cache(_CASES_HELD)
    def held(name: str) -> tuple[Any, ...]:
        image, labels, *rest = load(name)
        return image[...], labels[...], *rest

    cases.load_case = held
