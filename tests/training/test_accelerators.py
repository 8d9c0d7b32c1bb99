"""What can be shown about TPUs and GPUs without one."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from benchmarks.trainers import trainer_for
from hst_jax import sharding
from hst_jax.allocator import GPU_SHARE, start_devices
from hst_jax.ops.platforms import inference_options, tuned_for
from hst_jax.training import step
from tests.models.checking import mesh_on

pytestmark = pytest.mark.full
ALLOCATOR = "XLA_PYTHON_CLIENT_ALLOCATOR"


def benchmark(name, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    return subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)


@pytest.mark.parametrize("model", ["hst_mrf", "mt_unet"])
def test_the_full_size_step_lowers_for_tpu_and_cuda(model, monkeypatch):
    changes = ("train.steps=100", "compute.precision=bfloat16", "compute.sharding=fsdp")
    changes += ("compute.micro_batches=2", "compute.remat=on")
    overrides = [f"--config.{change}" for change in changes]
    for platform in ("tpu", "cuda"):
        stand_in = mesh_on("gpu" if platform == "cuda" else platform)
        monkeypatch.setattr(step, "tuned_for", lambda _, mesh=stand_in: tuned_for(mesh))
        trainer, _ = trainer_for(f"kvasir:{model}", overrides, sharding.global_mesh())
        export = jax.export.export(trainer.step, platforms=[platform])
        exported = export(trainer.abstract_state, trainer.abstract_batch(16))
        program = exported.mlir_module()
        assert (exported.platforms, exported.nr_devices) == ((platform,), 2)
        assert "callback" not in program
        assert re.search(r"stablehlo.dot_general.*xbf16>", program)
        # Norms take rsqrt, softmax and SoftPool a maximum, sampling floor, and the losses log.
        marks = r"stablehlo\.(?:rsqrt|maximum across|floor|log) .*x(\w+)>"
        assert set(re.findall(marks, program)) == {"f32"}


@pytest.mark.parametrize("model", ["hst_mrf", "mt_unet"])
@pytest.mark.parametrize("strategy", ["data", "fsdp"])
def test_eight_devices_exchange_weights_and_gradients_but_no_activations(model, strategy):
    # At this batch, every feature map is far larger than the slack allowed below.
    changes = (f"compute.sharding={strategy}", "train.batch_size=1024", "compute.micro_batches=2")
    arguments = [f"--config.{change}" for change in changes]
    found = json.loads(benchmark("communication", "compiled", f"demo:{model},tiny", *arguments))
    moved, parameters = found["moved"], found["parameters"]
    assert found["devices"] == 8
    assert (0 < moved.pop("all-gather", 0) <= parameters) == (strategy == "fsdp")
    assert set(moved) <= {"all-reduce", "reduce-scatter"}
    # Small things add 1.4% at any batch: position biases, for one, are summed before their gather.
    assert 0 < sum(moved.values()) <= 1.02 * parameters


def test_the_papers_config_is_estimated_to_fit_a_10_gb_card_in_float32():
    report = benchmark("step_memory", "kvasir", "--config.compute.memory_gib=10")
    assert float(re.search(r"total ([\d.]+) GiB", report)[1]) * 2**30 < GPU_SHARE * 10e9


def test_the_compiler_knows_a_gpus_inference_options():
    options = inference_options(mesh_on("gpu"))
    assert options
    assert "xla_gpu_autotune_level" not in options  # untuned convolutions take minutes
    assert jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2
    assert not inference_options(mesh_on("tpu"))


@pytest.mark.parametrize(
    ("chosen", "used"),
    [
        ({}, "cuda_async"),
        ({ALLOCATOR: "bfc"}, "bfc"),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, None),
    ],
)
def test_training_takes_cudas_allocator_by_default(chosen, used, monkeypatch):
    environment = dict(chosen)
    monkeypatch.setattr("os.environ", environment)
    start_devices()
    assert environment.get(ALLOCATOR) == used
