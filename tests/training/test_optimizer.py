import jax
import numpy as np
import optax
import pytest
from flax import traverse_util
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.trainers import trainer_for
from hst_jax import sharding
from hst_jax.config.settings import Recipe
from hst_jax.training.optimizer import clip_to_norm, make_optimizer, rate_schedule
from tests.models.checking import noise


def trainer(spec, *changes):
    return trainer_for(spec, [f"--config.{c}" for c in changes], sharding.global_mesh())[0]


def test_the_rate_warms_up_linearly_then_follows_a_cosine():
    def warmup_cosine(peak, steps, warmup):
        return rate_schedule(Recipe(learning_rate=peak, warmup=warmup), steps)

    rates = np.asarray(warmup_cosine(2.0, 100, 0.04)(np.arange(100)))
    np.testing.assert_allclose(rates[:5], [0.4, 0.8, 1.2, 1.6, 2.0], rtol=1e-6)
    np.testing.assert_allclose(rates[4:], 1 + np.cos(np.pi * np.arange(96) / 96), atol=1e-6)
    np.testing.assert_allclose(warmup_cosine(1.0, 2, 0.05)(np.arange(2)), [1, 0.5], atol=1e-6)


@pytest.mark.parametrize("scale", [0.0, 0.01, 100.0])
def test_clipping_is_as_optaxs(scale):
    gradients = {"a": scale * noise(3, 4), "b": scale * noise(5)}
    ours, theirs = clip_to_norm(2.0), optax.clip_by_global_norm(2.0)
    assert ours.init(gradients) == theirs.init(gradients)  # stored checkpoints hold the latter
    found, expected = (each.update(gradients, each.init(gradients))[0] for each in (ours, theirs))
    for key in gradients:
        np.testing.assert_allclose(found[key], expected[key], rtol=1e-6)


@pytest.mark.full
@pytest.mark.parametrize("preset", ["swin", "mt_unet"])
def test_updates_are_pytorchs_adamw_with_a_group_for_each_rate(preset):
    import torch

    changes = ["model.pretrained=swin", "train.steps=6", "train.level_rates=0,0.25"]
    optimizer = trainer(f"demo:{preset},tiny", *changes).optimizer
    slowed, betas = {"swin": (0.5, (0.8, 0.95)), "mt_unet": (0.2, (0.9, 0.999))}[preset]
    shares = {"embedding": 0, "merging1": slowed / 4, "encoder2": slowed, "decoder0": slowed}
    shares |= {"head": 1}
    params = {name: {"kernel": noise(2, 2)} for name in shares}
    theirs = {name: torch.tensor(layer["kernel"]) for name, layer in params.items()}
    groups = [{"params": [theirs[name]], "lr": 2e-3 * share} for name, share in shares.items()]
    adamw = torch.optim.AdamW(groups, betas=betas, weight_decay=1e-2)
    decay = torch.optim.lr_scheduler
    schedule = (decay.PolynomialLR if preset == "swin" else decay.CosineAnnealingLR)(adamw, 6)

    state, random = optimizer.init(params), np.random.default_rng(0)
    for _ in range(6):
        gradients = jax.tree.map(lambda x: random.normal(size=x.shape).astype("f"), params)
        updates, state = optimizer.update(gradients, state, params, length=np.int32(6))
        params = jax.tree.map(np.add, params, updates)
        for name, tensor in theirs.items():
            tensor.grad = torch.tensor(gradients[name]["kernel"])
        torch.nn.utils.clip_grad_norm_(theirs.values(), 1.0)
        adamw.step()
        schedule.step()
    for name, tensor in theirs.items():
        np.testing.assert_allclose(params[name]["kernel"], tensor, atol=1e-6)


def test_the_first_update_is_adamw_with_a_lower_rate_for_pretrained_layers():
    optimizer = trainer("demo:mt_unet,tiny", "model.pretrained=swin").optimizer
    layer = {"kernel": noise(2, 2), "bias": noise(2)}
    params = {"encoder0": layer, "encoder0_deformable": layer}
    updates, _ = optimizer.update(
        jax.tree.map(np.ones_like, params), optimizer.init(params), params, length=np.int32(4)
    )
    for (module, name), update in traverse_util.flatten_dict(updates).items():
        rate = 2e-3 * (0.2 if module == "encoder0" else 1)
        decay = 1e-2 * layer[name] if name == "kernel" else 0
        np.testing.assert_allclose(update, -rate * (1 + decay), rtol=1e-4)


@settings(max_examples=4)
@given(inputs=st.integers(1, 3), outputs=st.sampled_from([2, 4, 64]))
def test_muon_evens_out_a_convolutions_singular_values_and_leaves_the_rest_to_adamw(
    inputs, outputs
):
    def first_update(name):
        recipe = Recipe(optimizer=name, learning_rate=1.0, warmup=0, weight_decay=0)
        optimizer = make_optimizer(recipe, lambda _: 1)
        return optimizer.update(gradients, optimizer.init(gradients), gradients, length=4)[0]

    left, _, right = np.linalg.svd(noise(9 * inputs, outputs), full_matrices=False)
    uneven = (left * np.geomspace(1, 0.05, len(right))) @ right
    gradients = {
        "conv": {"kernel": uneven.reshape(3, 3, inputs, outputs).astype("f")},
        "head": {"kernel": noise(3, 2), "bias": noise(2)},
    }
    updates = first_update("muon")
    jax.tree.map(np.testing.assert_allclose, updates["head"], first_update("adamw")["head"])

    step = -updates["conv"]["kernel"].reshape(uneven.shape) / (0.2 * max(uneven.shape) ** 0.5)
    along = left.T @ step @ right.T
    np.testing.assert_allclose(along, np.eye(len(right)), atol=0.35)  # its authors' band
    np.testing.assert_allclose(along, np.diag(np.diag(along)), atol=1e-3)


@pytest.mark.parametrize("pretrained", ["", "swin"])
def test_only_pretrained_weights_are_frozen(pretrained):
    built = trainer("demo:swin,cpu", f"model.pretrained={pretrained}")
    params = {"embedding": {"kernel": noise(2, 2)}}
    updates, _ = built.optimizer.update(
        params, built.optimizer.init(params), params, length=np.int32(4)
    )
    assert built.frozen(("embedding", "kernel")) == bool(pretrained)
    assert np.any(updates["embedding"]["kernel"]) != bool(pretrained)
