"""segmentation_models.pytorch's U-Net. That library has no data pipeline, so it borrows ours."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import segmentation_models_pytorch as smp
import torch
from jaxtyping import Float

from benchmarks.race.peer import DEVICE, clock, make_fast, scores
from benchmarks.race.settings import UNet as Settings
from hst_jax.config.augmentation import Augmentation
from hst_jax.config.data import DataSettings
from hst_jax.config.plan import DEVIATIONS, STANDARD, Plan
from hst_jax.data.dataset import Dataset, Sample
from hst_jax.data.pipeline import training_batches
from hst_jax.data.prepare import prepare
from hst_jax.data.sampling import Sampler
from hst_jax.data.working import working_levels
from hst_jax.inference.views import Case, Member, predict_cases
from hst_jax.inference.windows import Slices
from hst_jax.io.images import as_fractions
from hst_jax.labels import IGNORE

_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_STANDARDISED = 0.5, 0.5 / DEVIATIONS  # the mean and deviation that the plan's rule gives a channel
_ANATOMY = Augmentation(False, False, False, rotation=15, scale=0.15, saturation=0, hue=0)
_WARMUP = 0.05
_WINDOWS_AT_ONCE = 8


def train(
    folder: Path, settings: Settings, dataset: Dataset, seed: int, deadline: float
) -> dict[str, float]:
    torch.manual_seed(seed)
    scan, classes = dataset.splits["train"][0].scan(), dataset.classes.count
    plan = Plan(
        intensity=(STANDARD,) * scan.values.shape[-1] if settings.zoom else (),
        shape=tuple(settings.shape),
        crops=bool(settings.zoom),
        zoom=settings.zoom or 1,
        context=settings.context * scan.is_volume,
        foreground=0.5 if settings.zoom else 0,
    )
    source = prepare(dataset, DataSettings(), plan)["train"]
    sampler = Sampler(source, plan, _ANATOMY if scan.is_volume else Augmentation())
    batches = training_batches(sampler, seed, settings.batch, range(10**7), range(settings.batch))
    model = _model(settings, plan, classes, pretrained=True)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.8, 0.95), fused=True)
    steps, seconds = 0, deadline - time.time()
    for done, batch in zip(clock(deadline), batches, strict=False):
        share = min(done / _WARMUP, (1 - done) / (1 - _WARMUP))
        optimizer.param_groups[0]["lr"] = settings.rate * share
        logits = _logits(model, plan, as_fractions(batch["image"]))
        optimizer.zero_grad()
        _loss(logits, torch.from_numpy(batch["mask"]).to(DEVICE).long()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        steps += 1
    batches.close()
    torch.save((plan, classes, model.state_dict()), folder / "unet.pt")
    return {"steps": steps, "seconds_in_steps": seconds}


@torch.inference_mode()
def score(folder: Path, settings: Settings, samples: Sequence[Sample]) -> dict[str, float]:
    """Without mirroring. Crops are predicted by overlapping windows."""
    plan, classes, weights = torch.load(folder / "unet.pt", weights_only=False)
    model = _model(settings, plan, classes, pretrained=False).eval()
    model.load_state_dict(weights)

    def network(windows: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        windows = iter(windows)
        while batch := list(itertools.islice(windows, _WINDOWS_AT_ONCE)):
            yield from _logits(model, plan, np.stack(batch)).permute(0, 2, 3, 1).cpu().numpy()

    def case(sample: Sample) -> Case:
        levels = working_levels(sample.scan(), plan)
        return Case({plan: Slices(levels, range(len(levels)))}, sample.shape)

    members = [Member(network, plan, _WINDOWS_AT_ONCE)]
    predictions = predict_cases(members, classes, map(case, samples))
    return scores(samples, (prediction.labels for prediction in predictions))


def _model(settings: Settings, plan: Plan, classes: int, pretrained: bool) -> torch.nn.Module:
    model = smp.Unet(
        "tu-resnet18.a1_in1k",
        encoder_depth=settings.depth,
        encoder_weights=pretrained or None,
        decoder_channels=(256, 128, 64, 32, 16)[-settings.depth :],
        in_channels=plan.input_shape[-1],
        classes=1 if classes == 2 else classes,
    )
    make_fast(model)
    return model


def _logits(
    model: torch.nn.Module, plan: Plan, images: Float[np.ndarray, "b h w channels"]
) -> Float[torch.Tensor, "b k h w"]:
    mean, deviation = torch.tensor(_STANDARDISED if plan.intensity else _IMAGENET, device=DEVICE)
    inputs = (torch.from_numpy(images).to(DEVICE) - mean) / deviation
    return model(inputs.expand(-1, *plan.input_shape).permute(0, 3, 1, 2))


def _loss(logits: Float[torch.Tensor, "b k h w"], truth: torch.Tensor) -> torch.Tensor:
    """Cross-entropy plus Dice over the batch."""
    logits = logits.contiguous()
    if logits.shape[1] > 1:
        entropy = torch.nn.functional.cross_entropy(logits, truth, ignore_index=IGNORE)
        return entropy + smp.losses.DiceLoss("multiclass", ignore_index=IGNORE)(logits, truth)
    entropy = smp.losses.SoftBCEWithLogitsLoss(ignore_index=IGNORE)(logits[:, 0], truth.float())
    return entropy + smp.losses.DiceLoss("binary", ignore_index=IGNORE)(logits, truth)
