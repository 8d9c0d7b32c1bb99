"""`hst-jax export`: write a model as ONNX or StableHLO."""

import argparse

from hst_jax.console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workdir", required=True, help="a run folder, or its weights file")
    add("--format", choices=("onnx", "stablehlo"), default="onnx")
    add("--out", required=True, metavar="FILE")
    add("--raw", action="store_true", help="from an image as decoded, of any size, to its labels")
    add("--dtype", default="", help="of a raw image; by default, that of the training images")


def run(args: argparse.Namespace) -> None:
    from hst_jax.inference.export import export

    file = export(args.workdir, args.out, args.format, raw=args.raw, dtype=args.dtype)
    *axes, channels = map(str, file.input_shape)
    shape, names = ", ".join(axes), file.class_names
    say(f"Wrote {file.path}. Logits are within {file.largest_difference:.1e} of JAX's.")
    if args.raw:
        colours = "; C is 3 for RGB, or 1" if channels == "C" else ""
        say(f"On drawn images, {file.agreement:.2%} of the labels are the same.")
        say(f"Input `image`: {file.dtype} ({shape}, {channels}), as decoded{colours}.")
        say(f"Output `labels`: uint8 ({shape}), counting from 0: {', '.join(names)}.")
    else:
        names = names[1:] if len(names) == 2 else names
        say(f"Input: float32 (batch, {shape}, {channels}) in [0, 1].")
        say(f"Output: logits (batch, {shape}, {len(names)}) of {', '.join(names)}.")
    for note in file.notes:
        say(note)
