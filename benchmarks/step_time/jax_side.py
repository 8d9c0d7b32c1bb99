"""The train step that `hst-jax train` runs, and the forward pass, on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jaxtyping import PyTree

from benchmarks.step_time.worker import (
    Figures,
    Job,
    Requests,
    peak_resident_bytes,
    random_batch,
    serve,
    timed,
)
from benchmarks.trainers import trainer_for
from hst_jax import sharding
from hst_jax.allocator import start_devices
from hst_jax.losses import deeply_supervised
from hst_jax.models.calling import training_pass
from hst_jax.ops.levels import to_unit_range
from hst_jax.ops.platforms import inference_options, tuned_for
from hst_jax.training.step import Trainer


def prepare_machine() -> Requests:
    """The device, and a large matrix product in the dtype that training uses."""
    device, dtype = start_devices()[0], sharding.compute_dtype()
    side = 2048 if device.platform == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (side, side), dtype)
    product = timed(lambda: jnp.matmul(matrix, matrix), jax.block_until_ready, device.platform)
    machine = {"platform": device.platform, "device": device.device_kind}
    return {
        "describe": lambda: machine | {"dtype": np.dtype(dtype).name},
        "flops": lambda: 2 * side**3,
        "train": product,  # so that it takes its turns among the train steps
    }


def make_trainer(job: Job) -> Trainer:
    keys = {"data.size": job["pixels"], "train.level_rates": ""}  # every side trains every layer
    keys |= {"compute.precision": job["dtype"]} if job["dtype"] == "bfloat16" else {}
    overrides = [f"--config.{key}={value}" for key, value in keys.items()]
    return trainer_for(job["config"], overrides, sharding.mesh_of(start_devices()[:1]))[0]


def count_flops(job: Job) -> float:
    """Of the plain forms' forward and backward pass. Only XLA's CPU backend counts."""
    jax.config.update("jax_platforms", "cpu")
    trainer = make_trainer(job)

    def loss(params: PyTree, batch: dict[str, jax.Array]) -> jax.Array:
        keys = jax.random.split(jax.random.key(0), job["batch"])
        images = to_unit_range(batch["image"])
        logits, auxiliary, _ = training_pass(trainer.model, {"params": params}, images, keys)
        return deeply_supervised(trainer.loss, logits, auxiliary, batch["mask"]).mean()

    shapes = trainer.abstract_state.params, trainer.abstract_batch(job["batch"])
    return jax.jit(jax.grad(loss)).lower(*shapes).cost_analysis()["flops"]


def prepare_model(job: Job) -> Requests:
    trainer = make_trainer(job)
    state = trainer.init()
    batch = jax.device_put(random_batch(job), sharding.batch_sharding(trainer.mesh))
    jax.block_until_ready((state, batch))

    # It compiles in the first step, as torch.compile does.
    step = functools.cache(lambda: trainer.step.lower(state, batch).compile())

    @functools.partial(jax.jit, compiler_options=inference_options(trainer.mesh))
    def forward(variables: PyTree, images: jax.Array) -> jax.Array:
        with tuned_for(trainer.mesh):
            return trainer.model.apply(variables, images)

    def train() -> PyTree:
        nonlocal state
        state, _ = step()(state, batch)
        return state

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

    def trace() -> None:
        with jax.profiler.trace(job["trace"]):
            jax.block_until_ready(train())

    clock = functools.partial(timed, wait=jax.block_until_ready, platform=job["platform"])
    return {
        "train": clock(train),
        "infer": clock(lambda: forward(state.variables, batch["image"])),
        "fits": fits,
        "trace": trace,
        "describe": describe,
    }


def prepare(job: Job) -> Requests:
    if not job:
        return prepare_machine()
    return {"flops": lambda: count_flops(job)} if job.get("count") else prepare_model(job)


if __name__ == "__main__":
    serve(prepare)
