import functools

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import hst_jax
from benchmarks.trainers import trainer_for
from hst_jax import losses, sharding
from hst_jax.config.settings import Recipe
from hst_jax.errors import UserError
from hst_jax.training.optimizer import make_optimizer
from tests.models.checking import random_params

IMAGES = np.random.default_rng(0).random((8, 32, 32, 3), np.float32)
BATCH = {"image": IMAGES, "mask": (IMAGES[..., 0] > 0.6).astype(np.uint8)}
DIVIDED = ("compute.sharding=fsdp", "compute.micro_batches=2", "compute.remat=on")


def set_up(spec, devices, *changes):
    overrides = [f"--config.{change}" for change in changes]
    trainer, _ = trainer_for(spec, overrides, sharding.mesh_of(jax.devices()[:devices]))
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), trainer.abstract_state)
    state = zeros._replace(params=random_params(trainer.model, IMAGES), length=np.int32(4))
    return trainer, jax.device_put(state, trainer.shardings)


def three_steps(trainer, state):
    results = []
    for _ in range(3):
        state, result = trainer.step(state, BATCH)
        results.append((result.loss, result.gradient_norm))
    return np.array(results), state


def test_devices_fsdp_micro_batches_and_remat_give_one_result():
    """HST-MRF has dropout, so this also shows that each example keeps its own draws."""
    plain, _ = three_steps(*set_up("demo:tiny", 1))
    divided, state = three_steps(*set_up("demo:tiny", 2, *DIVIDED))
    np.testing.assert_allclose(divided, plain, rtol=1e-3)
    assert plain[2, 0] < plain[0, 0]
    for tree in (state.params, state.optimizer):
        held = sum(x.addressable_shards[0].data.size for x in jax.tree.leaves(tree))
        assert held < 0.65 * sum(x.size for x in jax.tree.leaves(tree))


@pytest.mark.parametrize(("dtype", "channels"), [("u1", 3), ("u2", 1)])
def test_integers_train_as_the_floats_that_they_stand_for(dtype, channels):
    white = np.iinfo(dtype).max
    levels = (IMAGES[..., :channels] * white).astype(dtype)
    results = []
    for images in (levels, np.broadcast_to(levels / np.float32(white), IMAGES.shape)):
        trainer, state = set_up("demo:unet,tiny", 2, "model.levels=1")
        results.append(trainer.step(state, BATCH | {"image": images})[1][:2])
    np.testing.assert_allclose(*results, rtol=1e-4)


def test_batch_norm_takes_its_statistics_from_all_devices():
    changes = ("model.norm=batch", "model.levels=1", "compute.remat=on")
    (one, first), (two, second) = (
        three_steps(*set_up("demo:unet,tiny", n, *changes)) for n in (1, 2)
    )
    np.testing.assert_allclose(two, one, rtol=1e-4)
    for pair in zip(*map(jax.tree.leaves, (first.batch_stats, second.batch_stats)), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)
        assert np.asarray(pair[0]).any()


def spoil_last_number(updates, _):
    return updates | {"kernel": updates["kernel"].at[-1, -1, -1, -1].set(np.inf)}


@pytest.mark.parametrize(
    ("optimizer", "bounded"),
    [
        (optax.stateless(spoil_last_number), False),
        (make_optimizer(Recipe(), lambda _: 1), True),  # of no steps
    ],
)
def test_a_non_finite_update_of_finite_gradients_is_not_applied(optimizer, bounded):
    trainer = hst_jax.Trainer(nn.Conv(1, (1, 1)), optimizer, (32, 32, 3), bounded_updates=bounded)
    state = trainer.init()
    before = jax.tree.map(lambda x: np.array(x + 0), state.params)
    after, result = trainer.step(state, BATCH)
    assert np.isfinite([result.loss, result.gradient_norm]).all()
    assert not result.applied
    jax.tree.map(np.testing.assert_array_equal, after.params, before)


@pytest.mark.parametrize("loss", [losses.dice, losses.batch_dice_ce])
def test_micro_batches_are_plain_gradient_descent_for_any_module_and_loss(loss):
    images, model = IMAGES[..., :2], nn.Conv(1, (3, 3))
    trainer = hst_jax.Trainer(model, optax.sgd(0.1), (32, 32, 2), loss, micro_batches=2)
    params = random_params(model, images)
    batch = {"image": images, "mask": BATCH["mask"] * (np.arange(8) % 2)[:, None, None]}
    value, gradients = jax.value_and_grad(
        lambda p: loss(model.apply({"params": p}, images), batch["mask"]).mean()
    )(params)
    after, result = trainer.step(trainer.init({"params": params}), batch)
    assert float(result.loss) == pytest.approx(float(value), rel=1e-5)
    for name, param in params.items():
        np.testing.assert_allclose(after.params[name], param - 0.1 * gradients[name], atol=1e-6)


def test_a_non_finite_step_changes_nothing_and_the_state_is_donated():
    trainer, state = set_up("demo:unet,tiny", 2, "model.levels=1")
    before = jax.tree.map(np.array, jax.tree.map(lambda x: x + 0, (state.params, state.optimizer)))
    broken = IMAGES.copy()
    broken[5, 3, 3] = np.nan
    after, result = trainer.step(state, BATCH | {"image": broken})
    assert jax.tree.leaves(state.params)[0].is_deleted()
    assert (bool(result.applied), int(after.step), int(after.skipped)) == (False, 1, 1)
    jax.tree.map(np.testing.assert_array_equal, (after.params, after.optimizer), before)
    after, result = trainer.step(after, BATCH)
    assert (bool(result.applied), int(after.skipped)) == (True, 0)


@pytest.mark.parametrize("compute", [(), pytest.param(DIVIDED, marks=pytest.mark.full)])
def test_a_frozen_level_keeps_its_bits_and_costs_no_backward_pass(compute):
    def program(*changes):
        trainer, state = set_up("demo:swin,tiny", 2, "model.pretrained=swin", *compute, *changes)
        return trainer.step.lower(state, BATCH), state

    frozen, state = program("train.level_rates=0")
    assert frozen.cost_analysis()["flops"] < 0.9 * program()[0].cost_analysis()["flops"]
    before = jax.tree.map(lambda x: np.array(x + 0), state.params)
    after = frozen.compile()(state, BATCH)[0].params
    kept = {
        name
        for name in before
        if jax.tree.all(jax.tree.map(np.array_equal, before[name], after[name]))
    }
    assert kept == {"embedding", "encoder0"}


@pytest.mark.parametrize(
    ("platform", "capability", "dtype"),
    [("tpu", "", "bfloat16"), ("gpu", "8.0", "bfloat16"), ("gpu", "12.0", "bfloat16"),
     ("gpu", "7.5", "float32"), ("cpu", "", "float32")],
)  # fmt: skip
def test_bfloat16_only_where_the_hardware_has_it(monkeypatch, platform, capability, dtype):
    device = type("Device", (), {"platform": platform, "compute_capability": capability})
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert sharding.compute_dtype() == dtype


def test_frozen_weights_do_not_decay():
    optimizer = optax.adamw(0.1, weight_decay=0.5)
    trainer = hst_jax.Trainer(nn.Conv(1, (1, 1)), optimizer, (32, 32, 3), frozen=("kernel",).__eq__)
    params = random_params(trainer.model, IMAGES)
    after = trainer.step(trainer.init({"params": params}), BATCH)[0].params
    np.testing.assert_array_equal(after["kernel"], params["kernel"])
    assert after["bias"] != params["bias"]


def test_mistakes_with_a_trainer_are_named():
    model = nn.Conv(1, (1, 1))
    make = functools.partial(hst_jax.Trainer, model, optax.sgd(1), (32, 32, 3))
    with pytest.raises(UserError, match=r"bias is .* unknown in the model"):
        make().init(random_params(model, IMAGES))
    for trainer, message in (
        (make(micro_batches=3), "does not divide"),
        (make(loss=lambda logits, labels: logits[..., 0] - labels), "one for each image"),
    ):
        with pytest.raises(UserError, match=message):
            trainer.step.lower(trainer.abstract_state, BATCH)
