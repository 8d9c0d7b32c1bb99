"""Part 3: `make bench` at the papers' widths. It needs no data or weights."""

import json
from collections.abc import Iterator

from benchmarks.gpu_check.context import Context, Row, aimed
from benchmarks.step_time.__main__ import MODELS
from benchmarks.step_time.worker import Figures

AIMS = {"eager": ("eager PyTorch", 2), "compiled": ("torch.compile", 1.2)}
AIMED_SHARE = 0.4  # of the matmul rate


def run(context: Context) -> Iterator[Row]:
    size = ("--parts=tiny", "--no-compile", "--turns=1") if context.small else ("--parts=paper",)
    places = (f"--out={context.folder}", f"--torch-python={context.torch_python}")
    for model in MODELS:  # a call that was stopped keeps those that it finished
        if model not in _measured(context):
            options = (f"--models={model}", "--no-inference", "--trace", *size, *places)
            context.run("bench", "benchmarks.step_time", *options)
        row = _measured(context)[model]
        case, seconds = f"{row['model']}, {row['batch']} x {row['pixels']} px", row["jax_s"]
        share = row["flops"] / seconds / row["matmul_flops"]
        yield Row(
            f"{case}: step, and share of the matmul rate",
            f"{1000 * seconds:.1f} ms, {share:.0%} of {row['matmul_flops'] / 1e12:.3g} TFLOP/s",
            aimed(share >= AIMED_SHARE, f"{AIMED_SHARE:.0%}"),
        )
        for side, (name, aim) in AIMS.items():
            if theirs := row[f"{side}_s"]:
                yield Row(
                    f"{case}: speed-up over {name}",
                    f"{theirs / seconds:.2f} (theirs {1000 * theirs:.1f} ms)",
                    aimed(theirs / seconds >= aim, str(aim)),
                )


def _measured(context: Context) -> dict[str, Figures]:
    path = context.folder / "step_time.json"
    return {row["model"]: row for row in json.loads(path.read_text())} if path.exists() else {}
