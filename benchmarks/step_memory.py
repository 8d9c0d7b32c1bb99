"""The plan that training would make for a config on one device, and XLA's analysis of its memory.

python -m benchmarks.step_memory kvasir --config.compute.memory_gib=10
"""

import sys

import jax

from benchmarks.trainers import trainer_for
from hst_jax import sharding
from hst_jax.training.memory import GIB, compile_to_fit


def main(spec: str, *overrides: str) -> None:
    trainer, settings = trainer_for(spec, overrides, sharding.mesh_of(jax.devices()[:1]))
    batch = trainer.abstract_batch(settings.train.batch_size)
    trainer, _, kept, working = compile_to_fit(trainer, batch, settings.compute)
    print(
        f"{spec} on {jax.devices()[0].device_kind}: {trainer.micro_batches} micro-batches, "
        f"remat {'on' if trainer.model.remat else 'off'}, state and batch {kept / GIB:.2f} GiB, "
        f"total {(kept + working) / GIB:.2f} GiB"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
