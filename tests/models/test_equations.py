"""Values against NumPy loops, and gradients against their finite differences."""

import jax
import numpy as np
import pytest

from hst_jax.layers.convs import Convs
from hst_jax.layers.deformable import DeformableAttention
from hst_jax.layers.patches import PatchExpanding, PatchMerging
from hst_jax.layers.swin import WindowAttention
from hst_jax.models.hst_mrf import HSTMRF, AdaptivePatchEmbedding, ChannelAttention
from hst_jax.models.mt_unet import MultiTransformerUNet
from tests.models import reference
from tests.models.checking import all_heads, assert_matches, noise, random_params


@pytest.mark.parametrize(
    ("layer", "loop", "shape"),
    [
        (AdaptivePatchEmbedding(6), reference.adaptive_patch_embedding, (4, 6, 3)),
        (ChannelAttention(), reference.channel_attention, (5, 3, 8)),
        (PatchMerging(), reference.patch_merging, (5, 4, 3)),
        (Convs(8, dilation=2), lambda p, x: reference.convs(p, x, 2), (6, 7, 3)),
        (Convs(96), reference.convs, (3, 3, 2)),
        (
            DeformableAttention(heads=4, groups=2, kernel=5, stride=2, table_size=5),
            lambda p, x: reference.deformable_attention(p, x, 4, 2, 2),
            (5, 6, 8),
        ),
        (
            DeformableAttention(heads=1, groups=1, kernel=9, stride=8, table_size=4),
            lambda p, x: reference.deformable_attention(p, x, 1, 1, 8),
            (3, 4, 4),
        ),
    ],
    ids=["ape", "sca", "merging", "dilated convs", "32 groups", "deformable", "one cell"],
)
def test_layer(layer, loop, shape):
    x = noise(2, *shape)
    assert_matches(
        lambda p, x: layer.apply({"params": p}, x),
        lambda p, x: [loop(p, image) for image in x],
        random_params(layer, x),
        x,
    )


@pytest.mark.parametrize(
    ("branches", "shape", "window", "shifted"),
    [(2, (8, 8), 4, False), (2, (7, 10), 4, True), (1, (6, 7), 3, True), (3, (9, 2), 4, True)],
)
def test_heterogeneous_attention(branches, shape, window, shifted):
    layer = WindowAttention(heads=2, window=window, shifted=shifted, inner_width=4)
    x = list(noise(branches, 1, *shape, 6))
    assert_matches(
        lambda p, x: [y[0] for y in layer.apply({"params": p}, x)],
        lambda p, x: reference.window_attention(p, [y[0] for y in x], 2, window, shifted),
        random_params(layer, x),
        x,
    )


def test_no_attention_crosses_a_shifted_windows_seam():
    layer = WindowAttention(heads=1, window=4, shifted=True)
    x = noise(1, 8, 8, 2)
    params = {"params": random_params(layer, [x, x])}
    jacobian = jax.jit(jax.jacrev(lambda y: layer.apply(params, [y, y])[0]))(x)
    influence = np.abs(jacobian).sum((0, 3, 4, 7)) > 0

    # The roll puts rows 0-1 and 6-7 in one window, and they must stay apart.
    band = np.array([0, 0, 1, 1, 1, 1, 2, 2])
    together = band[:, None] == band
    np.testing.assert_array_equal(influence, together[:, None, :, None] & together[None, :, None])


def test_whole_hst_mrf():
    model = HSTMRF(
        outputs=3, width=4, depths=(2, 1, 0), heads=(2, 2, 2), window=4, attention_width=8
    )
    images = np.random.default_rng(0).random((1, 21, 40, 3), np.float32)

    def ours(params):
        return [head[0] for head in all_heads(model, params, images)]

    assert_matches(
        ours,
        lambda p: reference.hst_mrf(p, images[0], model.heads, 4),
        random_params(model, images),
        tolerance=1e-3,
    )


def test_whole_multi_transformer_unet():
    model = MultiTransformerUNet(
        width=8,
        depths=(2, 1, 0),
        decoder_depths=(1, 0),
        heads=(1, 2, 4),
        window=4,
        deformable_encoder=(0, 1, 2),
        deformable_decoder=(0, 1),
        offset_groups=(1, 2, 2),
        offset_kernels=(5, 3, 3),
        offset_strides=(4, 2, 1),
        bias_table_size=5,
        final_width=4,
    )
    images = np.random.default_rng(0).random((1, 19, 34, 3), np.float32)
    assert_matches(
        lambda p: model.apply({"params": p}, images)[0],
        lambda p: reference.mt_unet(p, images[0], model.heads, 4, (1, 2, 2), (4, 2, 1)),
        random_params(model, images),
        tolerance=1e-3,
    )


@pytest.mark.parametrize("factor", [2, 4])
def test_patch_expanding_starts_as_nearest_neighbour_upsampling(factor):
    spread, _ = PatchExpanding(5, factor).init_with_output(jax.random.key(0), noise(1, 3, 2, 8))
    corners = np.asarray(spread)[:, ::factor, ::factor]
    np.testing.assert_allclose(spread, corners.repeat(factor, 1).repeat(factor, 2), atol=1e-5)
    assert len(np.unique(corners)) == corners.size
