"""The memory of a config's compiled train step on one device, by XLA's own analysis.

    python benchmarks/step_memory.py kvasir --config.compute.memory_gib=10

On a CPU this estimates a GPU's need: the buffers are the same, the kernels' scratch space is not.
"""

import sys

import jax

import hst_jax
from hst_jax import sharding
from hst_jax.ops.platforms import default_forms
from hst_jax.training.memory import GIB, make_trainer, plan_memory


def main(spec: str, *overrides: str) -> None:
    config = hst_jax.get_config(spec, ["--config.compute.precision=float32", *overrides])
    config.train.steps = config.train.steps or 1000  # only the schedule's constants depend on it
    trainer = make_trainer(config, 2, sharding.mesh_of(jax.devices()[:1]))
    plan = plan_memory(config, trainer.model, devices=1)
    with default_forms():
        lowered = trainer.step.lower(trainer.abstract_state, trainer.abstract_batch)
    memory = lowered.compile({"xla_backend_optimization_level": 0}).memory_analysis()
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    print(
        f"{spec} on {jax.devices()[0].device_kind}: {plan.micro_batches} micro-batches, "
        f"remat {'on' if plan.remat else 'off'}, planned {plan.estimated_bytes / GIB:.2f} GiB, "
        f"state and batch {kept / GIB:.2f} GiB, "
        f"total {(kept + memory.temp_size_in_bytes) / GIB:.2f} GiB"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
