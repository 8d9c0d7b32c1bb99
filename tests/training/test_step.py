import jax
import numpy as np
import pytest
from flax import traverse_util

import hst_jax
from hst_jax import sharding
from hst_jax.models.registry import build_model
from hst_jax.training.memory import GIB, make_trainer, plan_memory
from hst_jax.training.optimizer import make_optimizer, rate_shares
from hst_jax.training.state import new_state
from tests.models.checking import noise, random_params

IMAGES = np.random.default_rng(0).random((8, 32, 32, 3), np.float32)
BATCH = {"image": IMAGES, "mask": (IMAGES[..., 0] > 0.6).astype(np.uint8)}
DIVIDED = ("compute.sharding=fsdp", "compute.micro_batches=2", "compute.remat=on")


def set_up(spec, devices, *changes):
    config = hst_jax.get_config(spec, [f"--config.{change}" for change in changes])
    trainer = make_trainer(config, 2, sharding.mesh_of(jax.devices()[:devices]))
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), trainer.abstract_state)
    state = zeros._replace(params=random_params(trainer.model, IMAGES))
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


@pytest.mark.full
@pytest.mark.parametrize("preset", ["best", "mt_unet"])
def test_updates_are_pytorchs_adamw_with_a_group_for_each_rate(preset):
    import torch

    changes = ["model.pretrained=swin", "train.steps=6", "train.level_rates=0,0.25"]
    config = hst_jax.get_config(f"demo:{preset},tiny", [f"--config.{c}" for c in changes])
    optimizer = make_optimizer(config, build_model(config.model.to_dict(), 2))
    slowed, betas = {"best": (0.5, (0.8, 0.95)), "mt_unet": (0.2, (0.9, 0.999))}[preset]
    shares = {"embedding": 0, "merging1": slowed / 4, "encoder2": slowed, "decoder0": slowed}
    shares |= {"head": 1}
    params = {name: {"kernel": noise(2, 2)} for name in shares}
    theirs = {name: torch.tensor(layer["kernel"]) for name, layer in params.items()}
    groups = [{"params": [theirs[name]], "lr": 2e-3 * share} for name, share in shares.items()]
    adamw = torch.optim.AdamW(groups, betas=betas, weight_decay=1e-2)
    decay = torch.optim.lr_scheduler
    schedule = (decay.PolynomialLR if preset == "best" else decay.CosineAnnealingLR)(adamw, 6)

    state, random = optimizer.init(params), np.random.default_rng(0)
    for _ in range(6):
        gradients = jax.tree.map(lambda x: random.normal(size=x.shape).astype("f"), params)
        updates, state = optimizer.update(gradients, state, params)
        params = jax.tree.map(np.add, params, updates)
        for name, tensor in theirs.items():
            tensor.grad = torch.tensor(gradients[name]["kernel"])
        torch.nn.utils.clip_grad_norm_(theirs.values(), 1.0)
        adamw.step()
        schedule.step()
    for name, tensor in theirs.items():
        np.testing.assert_allclose(params[name]["kernel"], tensor, atol=1e-6)


@pytest.mark.parametrize("compute", [(), pytest.param(DIVIDED, marks=pytest.mark.full)])
def test_a_frozen_level_keeps_its_bits_and_costs_no_backward_pass(compute):
    def program(*changes):
        trainer, state = set_up("demo:best,tiny", 2, "model.pretrained=swin", *compute, *changes)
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


def test_random_weights_are_never_frozen():
    config = hst_jax.get_config("demo:best,cpu", ["--config.model.pretrained="])
    params = {"embedding": {"kernel": 0}}
    model = build_model(config.model.to_dict(), 2)
    assert config.train.level_rates[0] == 0
    assert rate_shares(config, model, params) == {"embedding": {"kernel": 1}}


def test_the_first_update_is_adamw_with_a_lower_rate_for_pretrained_layers():
    config = hst_jax.get_config("demo:mt_unet,tiny", ["--config.model.pretrained=swin"])
    optimizer = make_optimizer(config, build_model(config.model.to_dict(), 2))
    layer = {"kernel": noise(2, 2), "bias": noise(2)}
    params = {"encoder0": layer, "encoder0_deformable": layer}
    state = new_state({"params": params}, optimizer)
    updates, _ = optimizer.update(jax.tree.map(np.ones_like, params), state.optimizer, params)
    for (module, name), update in traverse_util.flatten_dict(updates).items():
        rate = 2e-3 * (0.2 if module == "encoder0" else 1)
        decay = 1e-2 * layer[name] if name == "kernel" else 0
        np.testing.assert_allclose(update, -rate * (1 + decay), rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("compute.memory_gib=10", (16, True)),
        ("compute.memory_gib=400", (1, False)),
        ("compute.micro_batches=2", (2, True)),
        ("model.norm=batch", (1, True)),
    ],
)
def test_the_memory_plan_follows_the_device(change, expected):
    config = hst_jax.get_config("kvasir", ["--config.compute.memory_gib=10", f"--config.{change}"])
    plan = plan_memory(config, build_model(config.model.to_dict(), 2), devices=1)
    assert plan[:2] == expected
    assert plan.estimated_bytes > 3 * GIB


@pytest.mark.parametrize(
    ("platform", "capability", "dtype"),
    [("tpu", "", "bfloat16"), ("gpu", "8.0", "bfloat16"), ("gpu", "12.0", "bfloat16"),
     ("gpu", "7.5", "float32"), ("cpu", "", "float32")],
)  # fmt: skip
def test_bfloat16_only_where_the_hardware_has_it(monkeypatch, platform, capability, dtype):
    device = type("Device", (), {"platform": platform, "compute_capability": capability})
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert sharding.compute_dtype() == dtype
