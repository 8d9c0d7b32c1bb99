import jax
import pytest

import hst_jax
from hst_jax import sharding
from hst_jax.models.registry import build_model


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="accelerators go by another rule")
@pytest.mark.parametrize(
    ("presets", "flags", "dtype"),
    [("best,cpu", "avx512f avx512_bf16", "bfloat16"), ("best,cpu", "amx_bf16", "bfloat16"),
     ("best,cpu", "avx2 avx512f", "float32"), ("best,cpu", None, "float32"),
     ("best,tiny", "avx512_bf16", "float32"), ("mt_unet,cpu", "avx512_bf16", "float32")],
)  # fmt: skip
def test_a_cpu_takes_bfloat16_if_it_has_it_and_the_model_gains(
    monkeypatch, tmp_path, presets, flags, dtype
):
    monkeypatch.setattr(sharding, "_CPU_INFO", tmp_path / "cpuinfo")
    if flags:
        (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: fpu {flags}\n")
    model = build_model(hst_jax.get_config(f"kvasir:{presets}").model.to_dict(), 2)
    assert sharding.compute_dtype("auto", model) == dtype
    assert sharding.inference_dtype("bfloat16", model) == dtype
    assert sharding.compute_dtype("float32", model) == "float32"
    assert sharding.inference_dtype("float32", model) == "float32"
