"""Time the train step that `hst-jax train` runs, and the forward pass, on one device."""

import time

import jax
import jax.numpy as jnp
import numpy as np

import hst_jax
from benchmarks.step_time.timing import (
    Figures,
    Job,
    peak_resident_bytes,
    random_batch,
    serve,
    time_calls,
)
from hst_jax import sharding
from hst_jax.allocator import start_devices
from hst_jax.models.registry import build_model
from hst_jax.training.start import first_state
from hst_jax.training.step import Trainer


def describe_machine() -> Figures:
    """The device, and the best rate of a large matrix product in the dtype that training uses."""
    device, dtype = start_devices()[0], sharding.compute_dtype()
    side = 2048 if device.platform == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (side, side), dtype)
    product = jax.jit(jnp.matmul)
    seconds, _ = time_calls(lambda: product(matrix, matrix).block_until_ready(), 2)
    return {
        "platform": device.platform,
        "device": device.device_kind,
        "dtype": np.dtype(dtype).name,
        "jax_version": jax.__version__,
        "matmul_flops": 2 * side**3 / seconds,
    }


def measure(job: Job) -> Figures:
    if not job:
        return describe_machine()
    device = start_devices()[0]
    config = hst_jax.get_config(job["config"])
    config.data.size, config.train.batch_size = job["pixels"], job["batch"]
    config.train.steps = 1000  # only the schedule's constants depend on it
    model = build_model(job["model"], 2, jnp.dtype(job["dtype"]))
    trainer = Trainer(config, model, sharding.mesh_of([device]))
    state = first_state(trainer, {})
    batch = jax.device_put(random_batch(job), sharding.batch_sharding(trainer.mesh))
    jax.block_until_ready((state, batch))

    started = time.perf_counter()
    lowered = trainer.step.lower(state, batch)
    step = lowered.compile()
    compiling = time.perf_counter() - started

    def train() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(step(state, batch))

    seconds, first_call = time_calls(train, job["seconds"])
    memory = device.memory_stats()
    figures = {
        "s": seconds,
        "compile_s": compiling + first_call,
        "peak_bytes": memory["peak_bytes_in_use"] if memory else peak_resident_bytes(),
        "activation_bytes": step.memory_analysis().temp_size_in_bytes,
    }
    if job["inference"]:
        figures["flops"] = lowered.cost_analysis()["flops"]
        forward = jax.jit(lambda variables, images: model.apply(variables, images).main)
        figures["inference_s"], _ = time_calls(
            lambda: forward(state.variables, batch["image"]).block_until_ready(), job["seconds"] / 2
        )
    return figures


if __name__ == "__main__":
    serve(measure)
