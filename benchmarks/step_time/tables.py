"""The benchmark's rows as Markdown."""

from benchmarks.step_time.worker import Figures
from hst_jax.evaluation.report.tables import Table

SIDES = {"jax": "hst-jax", "eager": "PyTorch eager", "compiled": "torch.compile"}
GIB = 2**30


def render(machine: Figures, steps: list[Figures], scaling: list[Figures]) -> str:
    heading = f"On {machine['device']}, in {machine['dtype']}.\n"
    tables = (
        [_step_row(row, side) for row in steps for side in SIDES if row[f"{side}_s"]],
        [_scaling_row(row) for row in scaling],
    )
    rendered = (
        Table(list(rows[0]), [list(row.values()) for row in rows]).render("markdown")
        for rows in tables
        if rows
    )
    return "\n".join([heading, *rendered])


def _step_row(row: Figures, side: str) -> dict[str, str]:
    seconds, inference = row[f"{side}_s"], row.get(f"{side}_inference_s")
    flops, peak = row["flops"] / seconds, row["matmul_flops"]
    case = f"{row['model']}, {row['size']}, {row['batch']} x {row['pixels']} px"
    return {
        "Model, size, input": case if side == "jax" else "",
        "Side": SIDES[side],
        "Step, s": f"{seconds:.3g}",
        "Our speed-up": "" if side == "jax" else f"{seconds / row['jax_s']:.2f}",
        "Training, images/s": f"{row['batch'] / seconds:.2f}",
        "Share of matmul rate": f"{flops / peak:.0%} of {peak / 1e9:.0f} GFLOP/s",
        "Inference, images/s": f"{row['batch'] / inference:.2f}" if inference else "",
        "Peak, GiB": f"{row[f'{side}_peak_bytes'] / GIB:.1f}",
        "Compile, s": f"{row[f'{side}_compile_s']:.0f}",
    }


def _scaling_row(row: Figures) -> dict[str, str]:
    megapixels = row["pixels"] ** 2 / 1e6
    return {
        "Model": row["model"],
        "Size, px": str(row["pixels"]),
        "Step, s": f"{row['s']:.3g}" if row["s"] else "does not fit",
        "s a megapixel": f"{row['s'] / megapixels:.3g}" if row["s"] else "",
        "Working memory, GiB": f"{row['working_bytes'] / GIB:.2f}",
        "GiB a megapixel": f"{row['working_bytes'] / GIB / megapixels:.1f}",
    }
