"""Time a twin's train step and forward pass, eager or compiled."""

import functools

import torch

from benchmarks.step_time.worker import (
    Job,
    Requests,
    peak_resident_bytes,
    random_batch,
    serve,
    timed,
)
from benchmarks.twins import losses
from benchmarks.twins.hst_mrf import HSTMRF
from benchmarks.twins.mt_unet import MultiTransformerUNet

TWINS = {
    "hst_mrf": (HSTMRF, losses.structure),
    "mt_unet": (MultiTransformerUNet, losses.dice_ce),
}


def prepare(job: Job) -> Requests:
    device = "cuda" if job["platform"] == "gpu" else "cpu"
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")
    autocast = functools.partial(
        torch.autocast, device, torch.bfloat16, enabled=job["dtype"] == "bfloat16"
    )
    build, criterion = TWINS[job["model"]["name"]]
    model = build(job["model"], job["pixels"]).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    batch = random_batch(job)
    images = torch.from_numpy(batch["image"]).to(device).permute(0, 3, 1, 2) / 255
    truth = torch.from_numpy(batch["mask"]).to(device)[:, None].float()

    def loss() -> torch.Tensor:
        with autocast():
            heads = model(images)
        return criterion(heads, truth)

    def logits() -> torch.Tensor:
        with autocast():
            return model(images)[0]

    if job["compiled"]:
        mode = "reduce-overhead" if device == "cuda" else None  # CUDA graphs
        loss, logits = torch.compile(loss, mode=mode), torch.compile(logits, mode=mode)

    def train() -> None:
        optimizer.zero_grad()
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    def infer() -> None:
        """Is asked for after all training."""
        if model.training:
            model.eval()
        with torch.no_grad():
            logits()

    def wait(_: None) -> None:
        torch.get_device_module(device).synchronize()

    peak = torch.cuda.max_memory_allocated if device == "cuda" else peak_resident_bytes
    return {
        "train": timed(train, wait, job["platform"]),
        "infer": timed(infer, wait, job["platform"]),
        "describe": lambda: {"version": torch.__version__, "peak_bytes": peak()},
    }


if __name__ == "__main__":
    serve(prepare)
