import pytest

from benchmarks.trainers import trainer_for
from hst_jax import sharding
from hst_jax.allocator import GPU_SHARE
from hst_jax.training import memory


def fitted(gib, *changes):
    changes = ("model.levels=2", "data.size=128", "train.batch_size=16", *changes)
    overrides = [f"--config.{change}" for change in (*changes, f"compute.memory_gib={gib}")]
    trainer, settings = trainer_for("demo:unet,tiny", overrides, sharding.global_mesh())
    return memory.compile_to_fit(trainer, trainer.abstract_batch(16), settings.compute)


def plan_of(step):
    return step.trainer.micro_batches, step.trainer.model.remat


def test_the_plan_is_the_cheapest_that_xla_says_fits(capsys):
    whole = fitted(100)
    assert plan_of(whole) == (1, False)
    card = 0.45 * (whole.kept_bytes + whole.working_bytes)
    divided = fitted(card / memory.GIB)
    assert plan_of(divided) == (4, False)
    assert divided.kept_bytes + divided.working_bytes < GPU_SHARE * card
    assert (
        capsys.readouterr().out.count("Trying a smaller") == 1
    )  # two micro-batches were not tried


@pytest.mark.parametrize(
    ("changes", "plan"),
    [
        ((), (8, True)),
        (("model.norm=batch",), (1, True)),
        (("compute.micro_batches=2", "compute.remat=off"), (2, False)),
    ],
)
def test_where_nothing_fits_it_is_the_smallest_that_is_allowed(changes, plan):
    assert plan_of(fitted(1e-4, *changes)) == plan
