"""The train step that `hst-jax train` runs, and the forward pass, on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import psutil

import hst_jax
from benchmarks.step_time.worker import (
    Figures,
    Job,
    Requests,
    peak_resident_bytes,
    random_batch,
    serve,
    timed,
)
from hst_jax import sharding
from hst_jax.allocator import start_devices
from hst_jax.models.registry import build_model
from hst_jax.ops.levels import to_unit_rgb
from hst_jax.ops.platforms import default_forms
from hst_jax.training.start import first_state
from hst_jax.training.step import Trainer


def prepare_machine() -> Requests:
    """The device, and a large matrix product in the dtype that training uses."""
    device, dtype = start_devices()[0], sharding.compute_dtype()
    side = 2048 if device.platform == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (side, side), dtype)
    product = timed(lambda: jnp.matmul(matrix, matrix).block_until_ready())
    machine = {"platform": device.platform, "device": device.device_kind}
    return {
        "describe": lambda: machine | {"dtype": np.dtype(dtype).name},
        "flops": lambda: 2 * side**3,
        "train": product,  # so that it takes its turns among the train steps
    }


def make_trainer(job: Job) -> Trainer:
    config = hst_jax.get_config(job["config"])
    config.data.size, config.train.batch_size = job["pixels"], job["batch"]
    config.train.level_rates = ()  # every side trains every layer
    config.train.steps = 1000  # only the schedule's constants depend on it
    model = build_model(job["model"], 2, jnp.dtype(job["dtype"]))
    return Trainer(config, model, sharding.mesh_of(start_devices()[:1]))


def count_flops(job: Job) -> float:
    """Only XLA's CPU backend counts. The ops' CPU forms would add products with zeros."""
    jax.config.update("jax_platforms", "cpu")
    trainer = make_trainer(job)
    with default_forms():
        lowered = trainer.step.lower(trainer.abstract_state, trainer.abstract_batch)
    return lowered.cost_analysis()["flops"]


def prepare_model(job: Job) -> Requests:
    trainer = make_trainer(job)
    state = first_state(trainer, {})
    batch = jax.device_put(random_batch(job), sharding.batch_sharding(trainer.mesh))
    jax.block_until_ready((state, batch))

    # It compiles in the first step, as torch.compile does.
    step = functools.cache(lambda: trainer.step.lower(state, batch).compile())
    forward = jax.jit(
        lambda variables, images: trainer.model.apply(variables, to_unit_rgb(images)).main
    )

    def train() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(step()(state, batch))

    def fits() -> bool:
        """A CPU's kernels need scratch space that XLA does not count."""
        memory = jax.devices()[0].memory_stats()
        room = 0.9 * memory["bytes_limit"] if memory else psutil.virtual_memory().total / 2
        return step().memory_analysis().temp_size_in_bytes < room

    def describe() -> Figures:
        memory = jax.devices()[0].memory_stats()
        return {
            "version": jax.__version__,
            "peak_bytes": memory["peak_bytes_in_use"] if memory else peak_resident_bytes(),
            "working_bytes": step().memory_analysis().temp_size_in_bytes,
        }

    return {
        "train": timed(train),
        "infer": timed(lambda: forward(state.variables, batch["image"]).block_until_ready()),
        "fits": fits,
        "describe": describe,
    }


def prepare(job: Job) -> Requests:
    if not job:
        return prepare_machine()
    return {"flops": lambda: count_flops(job)} if job.get("count") else prepare_model(job)


if __name__ == "__main__":
    serve(prepare)
