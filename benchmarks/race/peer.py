"""What both peers share, and the way into their environment: `jobs.PeerJob` leaves a call here."""

import importlib
import json
import pickle
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from hst_jax.labels import IGNORE
from hst_jax.metrics import dice

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def make_fast(network: torch.nn.Module) -> None:
    """Channels last, and bfloat16 where the hardware has it. The logits stay float32."""
    if DEVICE.type == "cuda":
        halved = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        halved = torch.cpu._is_avx512_bf16_supported()
    forward = network.to(DEVICE, memory_format=torch.channels_last).forward

    def fast(images: Float[torch.Tensor, "b c h w"]) -> Any:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=halved):
            logits = forward(images.contiguous(memory_format=torch.channels_last))
        return [each.float() for each in logits] if isinstance(logits, list) else logits.float()

    network.forward = fast


def clock(deadline: float) -> Iterator[float]:
    """Before each step, the share that has passed of the time that was left for steps."""
    started = time.time()
    if started >= deadline:
        sys.exit("The peer's time ran out while it prepared its data. Give more --minutes.")
    while (done := (time.time() - started) / (deadline - started)) < 1:
        yield done


def scores(samples: Sequence[Any], masks: Iterable[np.ndarray]) -> dict[str, float]:
    """Each case's Dice at its own resolution, as `hst-jax eval` computes it."""
    pairs = zip(samples, masks, strict=True)
    return {sample.id: dice(mask, sample.mask(), ignore=IGNORE) for sample, mask in pairs}


def main(folder: Path) -> None:
    side, function, settings, arguments, on_gpu = pickle.loads(
        (folder / "call.pickle").read_bytes()
    )
    if on_gpu != (DEVICE.type == "cuda"):
        sys.exit(f"PyTorch would run on the {DEVICE}, but JAX would not.")
    torch.backends.cudnn.benchmark = True
    module = importlib.import_module(f"benchmarks.race.{side}")
    answer = getattr(module, function)(folder, module.Settings(**settings), *arguments)
    (folder / "answer.json").write_text(json.dumps(answer))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
