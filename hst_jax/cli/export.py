"""`hst-jax export`: write a model as ONNX or StableHLO."""

import argparse

from hst_jax.console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, help="a run folder, or its weights file")
    parser.add_argument("--format", choices=("onnx", "stablehlo"), default="onnx")
    parser.add_argument("--out", required=True, metavar="FILE")


def run(args: argparse.Namespace) -> None:
    from hst_jax.inference.export import export

    exported = export(args.workdir, args.out, args.format)
    (rows, columns, inputs), names = exported.input_shape, exported.class_names
    channels = names[1:] if len(names) == 2 else names
    say(
        f"Wrote {exported.path}. Logits are within {exported.largest_difference:.1e} of JAX's.\n"
        f"Input: float32 (batch, {rows}, {columns}, {inputs}) in [0, 1].\n"
        f"Output: logits (batch, {rows}, {columns}, {len(channels)}) of {', '.join(channels)}."
    )
