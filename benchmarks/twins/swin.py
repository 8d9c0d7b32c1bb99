"""Swin's layers. Maps are (batch, height, width, channels)."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

Map = Float[Tensor, "b h w c"]


def mlp(width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
    )


def pad_map(x: Map, multiple: int) -> Map:
    rows, columns = -x.shape[1] % multiple, -x.shape[2] % multiple
    return F.pad(x, (0, 0, 0, columns, 0, rows)) if rows or columns else x


def gather_quads(x: Map) -> Float[Tensor, "b h/2 w/2 4*c"]:
    x = pad_map(x, 2)
    b, h, w, c = x.shape
    return x.reshape(b, h // 2, 2, w // 2, 2, c).permute(0, 1, 3, 4, 2, 5).flatten(3)


def to_windows(x: Map, side: int) -> Float[Tensor, "b windows tokens c"]:
    b, h, w, c = x.shape
    return x.view(b, h // side, side, w // side, side, c).transpose(2, 3).reshape(b, -1, side**2, c)


def from_windows(x: Float[Tensor, "b windows tokens c"], side: int, length: int) -> Map:
    b, c, count = x.shape[0], x.shape[-1], length // side
    return x.view(b, count, count, side, side, c).transpose(2, 3).reshape(b, length, length, c)


class Block(nn.Module):
    """A Swin block for square maps of one length. Several branches share one attention map."""

    def __init__(
        self, width: int, inner: int, heads: int, window: int, length: int, shift: bool, count: int
    ) -> None:
        super().__init__()
        self.heads, self.side = heads, min(window, length)
        self.shift = window // 2 if shift and length > window else 0
        self.padded = -(-length // self.side) * self.side
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(count))
        self.qkvs = nn.ModuleList(nn.Linear(width, 3 * inner) for _ in range(count))
        self.outputs = nn.ModuleList(nn.Linear(inner, width) for _ in range(count))
        self.mlps = nn.ModuleList(mlp(width) for _ in range(count))
        self.table = nn.Parameter(0.02 * torch.randn((2 * window - 1) ** 2, heads))

        places = torch.cartesian_prod(torch.arange(self.side), torch.arange(self.side))
        apart = places[:, None] - places[None] + window - 1
        self.index = nn.Buffer(apart[..., 0] * (2 * window - 1) + apart[..., 1], persistent=False)
        regions = torch.zeros(1, self.padded, self.padded, 1)
        regions[:, self.padded - self.shift :] += 1
        regions[:, :, self.padded - self.shift :] += 2
        regions = to_windows(regions, self.side)[0]
        self.seams = nn.Buffer(-1e4 * (regions != regions.mT)[:, None], persistent=False)

    def forward(self, branches: list[Map]) -> list[Map]:
        length = branches[0].shape[1]
        projected = []
        for x, norm, qkv in zip(branches, self.norms, self.qkvs, strict=True):
            x = pad_map(norm(x), self.side)
            if self.shift:
                x = x.roll((-self.shift, -self.shift), (1, 2))
            projected.append(qkv(to_windows(x, self.side)).unflatten(-1, (3, self.heads, -1)))
        # The sum of the branches' scores is the score of their joined heads.
        joined = torch.cat(projected, -1) if len(projected) > 1 else projected[0]
        query, key, value = joined.permute(3, 0, 1, 4, 2, 5).flatten(2, 3)

        bias = self.table[self.index].permute(2, 0, 1) + self.seams
        mixed = F.scaled_dot_product_attention(
            query, key, value, bias.flatten(0, 1)[None].to(query.dtype)
        )
        mixed = mixed.unflatten(1, (-1, self.heads)).transpose(2, 3).chunk(len(branches), -1)

        results = []
        for x, own, output, feed in zip(branches, mixed, self.outputs, self.mlps, strict=True):
            update = from_windows(own.flatten(3).contiguous(), self.side, self.padded)
            if self.shift:
                update = update.roll((self.shift, self.shift), (1, 2))
            x = x + output(update[:, :length, :length])
            results.append(x + feed(x))
        return results


def stage(
    depth: int, width: int, inner: int, heads: int, window: int, length: int, branches: int = 1
) -> nn.Sequential:
    return nn.Sequential(
        *(Block(width, inner, heads, window, length, i % 2 == 1, branches) for i in range(depth))
    )


class Merging(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Map) -> Float[Tensor, "b h/2 w/2 2*c"]:
        return self.reduction(self.norm(gather_quads(x)))


class Normalise(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406])[:, None, None], persistent=False)
        self.std = nn.Buffer(torch.tensor([0.229, 0.224, 0.225])[:, None, None], persistent=False)

    def forward(self, images: Float[Tensor, "b 3 h w"]) -> Float[Tensor, "b 3 h w"]:
        return (images - self.mean) / self.std
