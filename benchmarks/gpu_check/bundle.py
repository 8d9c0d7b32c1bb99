"""All that the check needs on a node with no network: `make gpu-bundle`."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import hst_jax
from benchmarks.gpu_check import pieces, wheels
from hst_jax.errors import UserError
from hst_jax.models.pretrained import locate


def gather_data(root: str, folder: Path) -> None:
    """Kvasir-SEG's own files, so that scores are at the masks' own sizes, and its split."""
    config = hst_jax.get_config("kvasir")
    config.data.root = root
    splits = hst_jax.load_data(config).splits
    lists = {"train.txt": splits["train"] + splits["validation"], "val.txt": splits["test"]}
    for kind in ("images", "masks"):
        (folder / kind).mkdir()
    for name, samples in lists.items():
        (folder / name).write_text("".join(f"{sample.id}\n" for sample in samples))
        for sample in samples:
            shutil.copyfile(sample.image_path, folder / "images" / sample.image_path.name)
            shutil.copyfile(sample.mask_path, folder / "masks" / sample.mask_path.name)


def gather_weights(folder: Path) -> None:
    source = locate(hst_jax.get_config("kvasir:best").model.pretrained)
    shutil.copyfile(source, folder / "model.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", default="", help="Kvasir-SEG's folder (default: download it)")
    add("--installed", type=Path, help="the node's `pip freeze`; what it has is left out")
    add("--python", default="3.12", help="the node's version")
    add("--out", type=Path, default=Path("runs/gpu-bundle"))
    args = parser.parse_args()

    installed = wheels.names_in(args.installed.read_text()) if args.installed else set()
    missing = wheels.missing(installed, args.python)
    gatherers = {
        "wheels": lambda folder: wheels.fetch(missing, args.python, folder),
        "data": lambda folder: gather_data(args.data, folder),
        "weights": gather_weights,
    }
    args.out.mkdir(parents=True, exist_ok=True)
    for name, gather in gatherers.items():
        with tempfile.TemporaryDirectory() as folder:
            gather(Path(folder))
            pieces.pack(Path(folder), args.out, name)
    print(f"Wheels: {', '.join(missing)}")
    for path in sorted(args.out.iterdir()):
        print(f"{path.stat().st_size / 1e6:5.1f} MB  {path}")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
