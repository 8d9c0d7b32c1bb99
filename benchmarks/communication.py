"""What devices exchange in a train step.

python -m benchmarks.communication table kvasir       # bytes at 8, 64 and 256 chips
python -m benchmarks.communication compiled kvasir    # the collectives of an eight-device step
"""

import collections
import json
import math
import re
import sys

import jax
from jax.sharding import AbstractMesh

from benchmarks.trainers import trainer_for
from hst_jax import sharding

_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)


def table(spec: str, *overrides: str) -> None:
    """What each chip sends with ring collectives, for float32 weights and one micro-batch."""
    trainer, _ = trainer_for(spec, overrides, sharding.global_mesh())
    arrays = jax.tree.leaves(trainer.abstract_state.params)
    print("| Chips | Sent by each chip, MB | State a chip, `data` | State a chip, `fsdp` |")
    for chips in (8, 64, 256):
        mesh = AbstractMesh((chips,), (sharding.AXIS,))
        places = sharding.state_shardings(arrays, mesh, "fsdp")
        whole = 4 * sum(array.size for array in arrays)
        cut = 4 * sum(
            math.prod(p.shard_shape(a.shape)) for a, p in zip(arrays, places, strict=True)
        )
        # An all-reduce costs as much as FSDP's all-gather and reduce-scatter together.
        sent = 2 * whole * (chips - 1) / chips
        print(f"| {chips} | {sent / 1e6:.0f} | {3 * whole / 1e6:.0f} | {3 * cut / 1e6:.0f} |")


def compiled(spec: str, *overrides: str) -> None:
    """The number of elements that each kind of collective returns, beside the parameter count."""
    trainer, settings = trainer_for(spec, overrides, sharding.global_mesh())
    batch = trainer.abstract_batch(settings.train.batch_size)
    lowered = trainer.step.lower(trainer.abstract_state, batch)
    program = lowered.compile({"xla_backend_optimization_level": 0}).as_text()
    elements: collections.Counter[str] = collections.Counter()
    for results, kind in _COLLECTIVE.findall(program):
        for shape in re.findall(r"\w\[([\d,]*)\]", results):
            elements[kind] += math.prod(int(length) for length in shape.split(",") if length)
    parameters = sum(array.size for array in jax.tree.leaves(trainer.abstract_state.params))
    print(json.dumps({"devices": trainer.mesh.size, "parameters": parameters, "moved": elements}))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    {"table": table, "compiled": compiled}[sys.argv[1]](*sys.argv[2:])
