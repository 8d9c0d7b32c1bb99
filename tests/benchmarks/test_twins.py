"""Each model against its PyTorch twin, which shares no code with it."""

import jax
import numpy as np
import pytest

import hst_jax
from hst_jax import losses
from hst_jax.models.registry import build_model
from tests.models.checking import all_heads, random_params

pytestmark = pytest.mark.full

# Narrow, but with every kind of block, and with maps that need padding, shifts and neither.
CASES = {
    "hst_mrf": (48, {"width": 6, "window": 5, "attention_width": 16, "dropout": 0.0}),
    "mt_unet": (72, {"width": 12, "window": 4, "final_width": 6, "bias_table_size": 9}),
    "mt_unet, upsampled logits": (
        40,
        {"width": 12, "depths": (1, 1, 1, 0), "decoder_depths": (0, 0, 0), "final_width": 0},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_logits_loss_and_gradients_match(case):
    import torch

    from benchmarks.step_time.torch_side import TWINS
    from benchmarks.twins.weights import state_dict

    name, (size, changes) = case.partition(",")[0], CASES[case]
    config = hst_jax.get_config(f"kvasir:{name}")
    spec = config.model.to_dict() | changes
    images = np.random.default_rng(0).random((2, size, size, 3), np.float32)
    masks = np.zeros((2, size, size), np.uint8)
    masks[0, 5:30, 11:44] = 1  # the other is empty
    model = build_model(spec, 2)
    params = random_params(model, images)

    def loss(params):
        logits, criterion = all_heads(model, params, images), getattr(losses, config.train.loss)
        return losses.deeply_supervised(criterion, logits[0], logits[1:], masks).mean(), logits

    (ours, logits), gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))(params)

    build, criterion = TWINS[name]
    twin = build(spec, size).double()
    twin.load_state_dict({k: torch.tensor(v) for k, v in state_dict(name, params).items()})
    heads = twin(torch.tensor(images).double().permute(0, 3, 1, 2))
    theirs = criterion(heads, torch.tensor(masks)[:, None].float())
    theirs.backward()

    for head, expected in zip(logits, heads, strict=True):
        np.testing.assert_allclose(head[..., 0], expected.detach()[:, 0], atol=1e-4)
    assert float(ours) == pytest.approx(theirs.item(), rel=1e-5)
    gradients = state_dict(name, gradients)
    assert sum(g.size for g in gradients.values()) == sum(p.size for p in jax.tree.leaves(params))
    for key, parameter in twin.named_parameters():
        expected = parameter.grad.numpy()
        error = np.abs(gradients[key] - expected).max()
        assert error <= 1e-3 * np.abs(expected).max() + 1e-9, key
