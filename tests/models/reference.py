"""Both papers' models for one image, as plain float64 NumPy loops over the equations.

They read parameters by name, so they also pin the names in stored weights.
"""

import itertools
import math

import numpy as np
from scipy.special import erf, expit, softmax


def pixels(*shape):
    return itertools.product(*map(range, shape))


def linear(p, x):
    return x @ p["kernel"] + p.get("bias", 0)


def gelu(x):
    return x * (1 + erf(x / math.sqrt(2))) / 2


def layer_norm(p, x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * p["scale"] + p["bias"]


def group_norm(p, x, groups):
    parts = [(part - part.mean()) / np.sqrt(part.var() + 1e-5) for part in np.split(x, groups, -1)]
    return np.concatenate(parts, -1) * p["scale"] + p["bias"]


def pad(x, multiple):
    return np.pad(x, ((0, -x.shape[0] % multiple), (0, -x.shape[1] % multiple), (0, 0)))


def conv(p, x, dilation=1):
    side, (height, width, _) = len(p["kernel"]), x.shape
    x = np.pad(x, [(side // 2 * dilation,) * 2] * 2 + [(0, 0)])
    taps = (
        x[i * dilation :, j * dilation :][:height, :width] @ p["kernel"][i, j]
        for i, j in pixels(side, side)
    )
    return sum(taps) + p.get("bias", 0)


def convs(p, x, dilation=1):
    for layer in (p["first"], p["second"]):
        x = conv(layer["conv"], x, dilation)
        groups = {4: 1, 8: 2, 16: 4, 32: 8, 64: 16, 96: 32}[x.shape[-1]]
        x = np.maximum(group_norm(layer["norm"], x, groups), 0)
    return x


def fold(x, side):
    x = pad(x, side)
    return np.concatenate([x[row::side, column::side] for column, row in pixels(side, side)], -1)


def unfold(x, side):
    out = np.zeros((x.shape[0] * side, x.shape[1] * side, x.shape[2] // side**2))
    for (row, column), part in zip(pixels(side, side), np.split(x, side**2, -1), strict=True):
        out[row::side, column::side] = part
    return out


def upsample(x, factor):
    for axis in (0, 1):
        source = np.arange(x.shape[axis])
        target = (np.arange(len(source) * factor) + 0.5) / factor - 0.5
        x = np.apply_along_axis(lambda line, t=target, s=source: np.interp(t, s, line), axis, x)
    return x


def softpool(values):
    values = values.reshape(-1, values.shape[-1])
    return (softmax(values, 0) * values).sum(0)


def adaptive_patch_embedding(p, x):
    """HST-MRF's eq. 1."""
    pooled = np.zeros((x.shape[0] // 2, x.shape[1] // 2, x.shape[2]))
    for i, j in pixels(*pooled.shape[:2]):
        pooled[i, j] = softpool(x[2 * i : 2 * i + 2, 2 * j : 2 * j + 2])
    return linear(p["projection"], pooled)


def window_attention(p, branches, heads, window, shifted):
    """HST-MRF's eq. 2-5, with no roll: shifted windows are a grid that starts half a window in."""
    height, width, _ = branches[0].shape
    extent = [n if n <= window else math.ceil(n / window) * window for n in (height, width)]
    shift = np.array([window // 2 if shifted and n > window else 0 for n in (height, width)])
    padded = [
        np.pad(x, ((0, extent[0] - height), (0, extent[1] - width), (0, 0))) for x in branches
    ]
    q, k, v = (
        [linear(p[f"{name}_{r}"], x).reshape(*extent, heads, -1) for r, x in enumerate(padded)]
        for name in ("query", "key", "value")
    )
    places = np.array(list(pixels(*extent)))
    mixed = np.zeros((len(branches), height, width, *v[0].shape[2:]))
    for y, x in pixels(height, width):
        cell = (np.array([y, x]) - shift) // window
        ys, xs = places[((places - shift) // window == cell).all(1)].T
        scores = sum((q_r[y, x] * k_r[ys, xs]).sum(-1) for q_r, k_r in zip(q, k, strict=True))
        scores /= math.sqrt(len(branches) * q[0].shape[-1])
        scores += p["position_bias"][(y - ys + window - 1) * (2 * window - 1) + x - xs + window - 1]
        for r, v_r in enumerate(v):
            mixed[r, y, x] = (softmax(scores, 0)[..., None] * v_r[ys, xs]).sum(0)
    return [linear(p[f"output_{r}"], z.reshape(height, width, -1)) for r, z in enumerate(mixed)]


def feed_forward(p, x):
    return x + linear(p["output"], gelu(linear(p["hidden"], layer_norm(p["norm"], x))))


def swin_stage(p, branches, heads, window):
    for i in range(len(p)):
        block = p[f"block_{i}"]
        normed = [layer_norm(block[f"norm_{r}"], x) for r, x in enumerate(branches)]
        updates = window_attention(block["attention"], normed, heads, window, i % 2 == 1)
        branches = [feed_forward(block[f"mlp_{r}"], x + updates[r]) for r, x in enumerate(branches)]
    return branches


def patch_merging(p, x):
    x = pad(x, 2)
    x = np.concatenate([x[::2, ::2], x[1::2, ::2], x[::2, 1::2], x[1::2, 1::2]], -1)
    return linear(p["reduction"], layer_norm(p["norm"], x))


def channel_attention(p, x):
    """HST-MRF's eq. 8-10."""
    return x + expit(linear(p["output"], gelu(linear(p["hidden"], softpool(x))))) * x


def normalise(image):
    return (image - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]


def hst_mrf(p, image, heads, window):
    height, width, _ = image.shape
    x = pad(normalise(image), 16)
    both = (0, 1)
    maps = {1: [convs(p[f"stage1_{r}"], x, r + 1) for r in both]}
    halved = [linear(p[f"down_{r}"], fold(maps[1][r], 2)) for r in both]
    maps[2] = [convs(p[f"stage2_{r}"], halved[r], r + 1) for r in both]
    stream = [adaptive_patch_embedding(p[f"ape_{r}"], maps[2][r]) for r in both]
    for m in (3, 4, 5):
        if m > 3:
            stream = [patch_merging(p[f"merging{m}_{r}"], stream[r]) for r in both]
        stream = swin_stage(p.get(f"stage{m}", {}), stream, heads[m - 3], window)
        maps[m] = [layer_norm(p[f"norm{m}_{r}"], stream[r]) for r in both]

    y = {}
    for t in range(1, 6):
        fused = maps[6 - t][0] * maps[6 - t][1]  # eq. 6
        if t > 1:  # eq. 7
            up = unfold(linear(p[f"up{t}"]["spread"], y[t - 1]), 2) + p[f"up{t}"]["bias"]
            fused = np.concatenate([fused, up], -1)
        y[t] = channel_attention(p[f"sca{t}"], convs(p[f"mbp{t}"], fused))
    logits = [
        conv(p["head"], y[5]),
        upsample(conv(p["head_1"], y[1]), 16),
        upsample(conv(p["head_3"], y[3]), 4),
    ]
    return [each[:height, :width] for each in logits]


def bilinear(features, point):
    y, x = (np.asarray(point) + 1) / 2 * (np.array(features.shape[:2]) - 1)
    total = np.zeros(features.shape[2:])
    for i, j in pixels(2, 2):
        row, column = math.floor(y) + i, math.floor(x) + j
        if 0 <= row < features.shape[0] and 0 <= column < features.shape[1]:
            total += (1 - abs(y - row)) * (1 - abs(x - column)) * features[row, column]
    return total


def sampling_points(p, queries, stride):
    side = len(p["kernel"])
    padded = np.pad(queries, [(side // 2,) * 2] * 2 + [(0, 0)])
    grid = np.array([math.ceil(n / stride) for n in queries.shape[:2]])
    points = []
    for i, j in pixels(*grid):
        patch = padded[i * stride :, j * stride :][:side, :side]
        hidden = gelu(layer_norm(p["norm"], (patch * p["kernel"][:, :, 0]).sum((0, 1)) + p["bias"]))
        points.append(
            (np.array([i, j]) + 0.5 + np.tanh(linear(p["offsets"], hidden))) * 2 / grid - 1
        )
    return points


def deformable_attention(p, x, heads, groups, stride):
    """The second paper's eq. 6 and 7."""
    height, width, channels = x.shape
    query = linear(p["query"], x)
    points = [
        sampling_points(p["offset_net"], part, stride) for part in np.split(query, groups, -1)
    ]
    parts = zip(np.split(x, groups, -1), points, strict=True)
    sampled = np.concatenate([[bilinear(part, at) for at in own] for part, own in parts], -1)
    key, value = linear(p["key"], sampled), linear(p["value"], sampled)
    mixed, d = np.zeros_like(x), channels // heads
    for row, column, head in pixels(height, width, heads):
        own = slice(head * d, (head + 1) * d)
        place = np.array([np.linspace(-1, 1, height)[row], np.linspace(-1, 1, width)[column]])
        table = p["position_bias"][head]
        bias = [bilinear(table, (place - at) / 2) for at in points[head * groups // heads]]
        scores = key[:, own] @ query[row, column, own] / math.sqrt(d) + bias
        mixed[row, column, own] = softmax(scores) @ value[:, own]
    return linear(p["output"], mixed)


def mt_unet(p, image, heads, window, groups, strides):
    def deformable(name, x, level):
        block = p[f"{name}{level}_deformable"]
        normed = layer_norm(block["norm"], x)
        x = x + deformable_attention(
            block["attention"], normed, heads[level], groups[level], strides[level]
        )
        return feed_forward(block["mlp"], x)

    def swin(name, x, level):
        return swin_stage(p.get(f"{name}{level}", {}), [x], heads[level], window)[0]

    def expand(layer, x, factor):
        return layer_norm(layer["norm"], unfold(linear(layer["expansion"], x), factor))

    x = linear(p["embedding"]["projection"], fold(normalise(image), 4))
    x = layer_norm(p["embedding"]["norm"], x)
    skips = []
    for level in range(len(heads)):
        x = patch_merging(p[f"merging{level}"], x) if level else x
        x = deformable("encoder", swin("encoder", x, level), level)
        skips.append(layer_norm(p[f"norm{level}"], x))

    x = skips[-1]
    for level in reversed(range(len(heads) - 1)):
        parts = [expand(p[f"expanding{level}"], x, 2), skips[level]]
        parts += [fold(skips[level - 1], 2)] if level else []
        parts.append(upsample(skips[level + 1], 2))
        height, width, _ = skips[level].shape
        joined = np.concatenate([part[:height, :width] for part in parts], -1)
        fusion, coarser = p[f"concat{level}"]["fusion"], p[f"concat{level}"]["coarser"]
        x = joined @ np.concatenate([fusion["kernel"], coarser["kernel"]]) + fusion["bias"]
        x = swin("decoder", deformable("decoder", x, level), level)
    x = expand(p["final_expanding"], layer_norm(p["final_norm"], x), 4)
    return linear(p["head"], x)[: image.shape[0], : image.shape[1]]
