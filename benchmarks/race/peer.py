"""Train segmentation_models.pytorch's U-Net for a given time, and score it.

From the config it takes the split, order, augmentation, batch, optimiser and number of validations.
Its schedule follows the clock, so it uses all of its time on any hardware.
"""

import argparse
import copy
import json
import math
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import segmentation_models_pytorch as smp
import torch
from hst_jax.inference.masks import labels_from_logits
from jaxtyping import Float, UInt, UInt8
from ml_collections import ConfigDict

import hst_jax
from hst_jax.allocator import keep_freed_memory
from hst_jax.config.augmentation import Augmentation
from hst_jax.config.data import DataSettings
from hst_jax.data.dataset import Sample, load_labelled
from hst_jax.data.pipeline import training_batches
from hst_jax.data.prepare import prepare
from hst_jax.io.images import working_levels
from hst_jax.labels import IGNORE
from hst_jax.metrics import dice, mean_over_cases

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=DEVICE)
MOST_STEPS = 10**6


def logits_of(
    model: torch.nn.Module, images: UInt[np.ndarray, "b s s channels"]
) -> Float[torch.Tensor, "b 1 s s"]:
    """A permuted NHWC array is channels-last already. Like us, it takes bfloat16 from Ampere on."""
    levels = torch.tensor(images, device=DEVICE).float()
    inputs = ((levels / np.iinfo(images.dtype).max - MEAN) / STD).permute(0, 3, 1, 2)
    halved = DEVICE == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=halved):
        return model(inputs).float()


@torch.no_grad()
def predict(
    model: torch.nn.Module, image: UInt[np.ndarray, "s s channels"], shape: tuple[int, int]
) -> UInt8[np.ndarray, "H W"]:
    logits = logits_of(model.eval(), image[None])[0]
    return labels_from_logits(logits.permute(1, 2, 0).cpu().numpy(), shape)


def validate(model: torch.nn.Module, source: Any) -> float:
    records = (source[i] for i in range(len(source)))
    pairs = ((predict(model, r["image"], r["mask"].shape), r["mask"]) for r in records)
    return mean_over_cases((dice(*pair, ignore=IGNORE) for pair in pairs), default=0.0)


def fit(
    config: ConfigDict, sources: Mapping[str, Any], deadline: float
) -> tuple[torch.nn.Module, dict[str, Any]]:
    """The best weights on validation, with their score and the steps taken."""
    train = config.train
    model = smp.Unet("tu-resnet18.a1_in1k", encoder_weights=True)
    model.to(DEVICE, memory_format=torch.channels_last)
    betas = (train.beta1, train.beta2)
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=betas, weight_decay=train.weight_decay, fused=True
    )
    dice_loss = smp.losses.DiceLoss("binary")
    batches = training_batches(
        sources["train"],
        Augmentation(**config.augment),
        config.seed,
        train.batch_size,
        range(MOST_STEPS),
        range(train.batch_size),
    )
    started, validations, best_dice = time.time(), 0, -1.0
    for step, batch in enumerate(batches, 1):
        done = min((time.time() - started) / max(deadline - started, 1e-3), 1)
        passed = (done - train.warmup) / (1 - train.warmup)
        decayed = {"cosine": (1 + math.cos(math.pi * passed)) / 2, "linear": 1 - passed}
        share = done / train.warmup if done < train.warmup else decayed[train.schedule]
        optimizer.param_groups[0]["lr"] = train.learning_rate * share

        if (batch["mask"] == IGNORE).any():
            sys.exit("The peer takes no ignored pixels.")
        logits = logits_of(model.train(), batch["image"])
        truth = torch.from_numpy(batch["mask"]).to(DEVICE)[:, None].float()
        entropy = torch.nn.functional.binary_cross_entropy_with_logits(logits, truth)
        optimizer.zero_grad()
        (entropy + dice_loss(logits, truth)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip_norm)
        optimizer.step()

        if int(done * train.validations) > validations:
            validations = int(done * train.validations)
            latest = validate(model, sources["validation"])
            print(f"step {step}  validation Dice {latest:.4f}", flush=True)
            if latest >= best_dice:
                best_dice, best = latest, copy.deepcopy(model)
        if done == 1:
            break
    batches.close()
    return best, {"steps": step, "validation_dice": best_dice}


def score(model: torch.nn.Module, samples: Sequence[Sample], size: int) -> dict[str, float]:
    """Each image's Dice at its own resolution, as `hst-jax eval` computes it."""
    scores = {}
    for sample in samples:
        truth = sample.mask()
        labels = predict(model, working_levels(sample.image(), size), truth.shape)
        scores[sample.id] = dice(labels, truth, ignore=IGNORE)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--config", required=True, help="as for `train`; its model is not used")
    parser.add_argument("--started", type=float, required=True, help="Unix time, before imports")
    parser.add_argument("--seconds", type=float, required=True, help="from then")
    parser.add_argument("--platform", choices=("cpu", "gpu"), required=True, help="that we ran on")
    parser.add_argument("--unseen", help="another labelled folder to score")
    parser.add_argument("--out", type=Path, required=True, help="a JSON file")
    args, overrides = parser.parse_known_args()
    if (args.platform == "gpu") != (DEVICE == "cuda"):
        parser.error(f"JAX ran on the {args.platform}, but PyTorch would run on the {DEVICE}")
    config = hst_jax.get_config(args.config, overrides)
    keep_freed_memory()
    torch.manual_seed(config.seed)
    torch.backends.cudnn.benchmark = True
    dataset = hst_jax.load_data(config)
    if dataset.classes.count != 2:
        parser.error("the peer takes one foreground class")
    sources = prepare(dataset, DataSettings(**config.data.to_dict()))
    model, record = fit(config, sources, args.started + args.seconds)
    record |= {"seconds": time.time() - args.started, "size": config.data.size}

    record["dice"] = {"test": score(model, dataset.splits["test"], config.data.size)}
    if args.unseen:
        unseen = load_labelled(DataSettings(root=args.unseen), dataset.classes)
        record["dice"]["unseen"] = score(model, unseen.splits["test"], config.data.size)
    args.out.write_text(json.dumps(record))


if __name__ == "__main__":
    main()
