"""The multi-transformer U-Net (PeerJ 12:e17005). Maps are (batch, height, width, channels)."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from benchmarks.twins import swin
from benchmarks.twins.swin import Map


def square_grid(line: Float[Tensor, " n"]) -> Float[Tensor, "n*n 2"]:
    return torch.cartesian_prod(line, line).reshape(-1, 2)


def sample(maps: Float[Tensor, "b c h w"], yx: Float[Tensor, "b i j 2"]) -> Tensor:
    return F.grid_sample(maps, yx.flip(-1), align_corners=True)


class Deformable(nn.Module):
    """A transformer block with DAT's attention (eq. 6, 7)."""

    def __init__(self, spec: dict[str, Any], level: int, length: int) -> None:
        super().__init__()
        width = spec["width"] * 2**level
        self.heads, self.groups = spec["heads"][level], spec["offset_groups"][level]
        kernel, stride = spec["offset_kernels"][level], spec["offset_strides"][level]
        share = width // self.groups
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.depthwise = nn.Conv2d(share, share, kernel, stride, kernel // 2, groups=share)
        self.offsets = nn.Sequential(
            nn.LayerNorm(share), nn.GELU(), nn.Linear(share, 2, bias=False), nn.Tanh()
        )
        self.key_value = nn.Linear(width, 2 * width)
        self.table = nn.Parameter(0.02 * torch.randn(self.heads, *[spec["bias_table_size"]] * 2))
        self.output = nn.Linear(width, width)
        self.mlp = swin.mlp(width)

        cells = -(-length // stride)
        self.cell = 2 / cells
        centres = (torch.arange(cells) + 0.5) * self.cell - 1
        self.references = nn.Buffer(square_grid(centres), persistent=False)
        self.pixels = nn.Buffer(square_grid(torch.linspace(-1, 1, length)), persistent=False)

    def by_group(self, x: Map) -> Float[Tensor, "b*groups c/groups h w"]:
        x = x.unflatten(-1, (self.groups, -1)).permute(0, 3, 1, 2, 4).flatten(0, 1)
        return x.permute(0, 3, 1, 2)

    def forward(self, x: Map) -> Map:
        batch, _, _, width = x.shape
        normed = self.norm(x)
        query = self.query(normed)
        offsets = self.offsets(self.depthwise(self.by_group(query)).flatten(2).mT)
        points = (self.references + self.cell * offsets.to(self.pixels.dtype))[:, None]
        sampled = sample(self.by_group(normed), points).reshape(batch, width, -1).mT
        key, value = (
            self.key_value(sampled).unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )

        tables = self.table.unflatten(0, (self.groups, -1)).repeat(batch, 1, 1, 1)
        bias = sample(tables, (self.pixels[:, None] - points) / 2)
        bias = bias.reshape(batch, self.heads, *bias.shape[2:])
        query = query.flatten(1, 2).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(query, key, value, bias.to(query.dtype))
        x = x + self.output(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(x)


class Expanding(nn.Module):
    def __init__(self, inputs: int, width: int, factor: int) -> None:
        super().__init__()
        self.factor = factor
        self.expansion = nn.Linear(inputs, factor**2 * width, bias=False)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Map) -> Float[Tensor, "b h*factor w*factor width"]:
        b, h, w, _ = x.shape
        x = self.expansion(x).view(b, h, w, self.factor, self.factor, -1).transpose(2, 3)
        return self.norm(x.reshape(b, h * self.factor, w * self.factor, -1))


class Level(nn.Module):
    """An encoder level's or a decoder level's two kinds of block."""

    def __init__(self, spec: dict[str, Any], level: int, length: int, depth: int) -> None:
        super().__init__()
        width = spec["width"] * 2**level
        self.swin = swin.stage(depth, width, width, spec["heads"][level], spec["window"], length)
        self.deformable = Deformable(spec, level, length)


class MultiTransformerUNet(nn.Module):
    """For square images whose `size` is a multiple of 4, and one foreground class."""

    def __init__(self, spec: dict[str, Any], size: int) -> None:
        super().__init__()
        widths = [spec["width"] * 2**level for level in range(len(spec["depths"]))]
        self.normalise = swin.Normalise()
        self.embedding = nn.Conv2d(3, widths[0], 4, stride=4)
        self.embedding_norm = nn.LayerNorm(widths[0])
        self.encoder, self.decoder = (
            nn.ModuleList(
                Level(spec, level, -(-size // (4 * 2**level)), depth)
                for level, depth in enumerate(spec[depths])
            )
            for depths in ("depths", "decoder_depths")
        )
        self.norms = nn.ModuleList(nn.LayerNorm(c) for c in widths)
        self.mergings = nn.ModuleList(swin.Merging(c) for c in widths[:-1])
        self.expandings = nn.ModuleList(Expanding(2 * c, c, 2) for c in widths[:-1])
        self.fusions = nn.ModuleList(
            nn.Linear((2 if c == widths[0] else 4) * c, c) for c in widths[:-1]
        )
        # Projecting the coarser map before it is upsampled is the same, for a quarter of the work.
        self.coarser = nn.ModuleList(nn.Linear(2 * c, c, bias=False) for c in widths[:-1])
        self.final_norm = nn.LayerNorm(widths[0])
        final_width = spec["final_width"]
        self.final_expanding = Expanding(widths[0], final_width, 4) if final_width else None
        self.head = nn.Linear(final_width or widths[0], 1)

    def forward(self, images: Float[Tensor, "b 3 h w"]) -> list[Float[Tensor, "b 1 h w"]]:
        x = self.embedding_norm(self.embedding(self.normalise(images)).permute(0, 2, 3, 1))
        skips = []
        for i, level in enumerate(self.encoder):
            x = level.deformable(level.swin([self.mergings[i - 1](x) if i else x])[0])
            skips.append(self.norms[i](x))

        x = skips[-1]
        for i in reversed(range(len(self.decoder))):
            length = skips[i].shape[1]
            parts = [self.expandings[i](x)[:, :length, :length], skips[i]]
            if i:
                parts.append(swin.gather_quads(skips[i - 1]))
            coarser = self.coarser[i](skips[i + 1]).permute(0, 3, 1, 2)
            coarser = F.interpolate(coarser, scale_factor=2, mode="bilinear").permute(0, 2, 3, 1)
            x = self.fusions[i](torch.cat(parts, -1)) + coarser[:, :length, :length]
            x = self.decoder[i].swin([self.decoder[i].deformable(x)])[0]
        x = self.final_norm(x)
        if self.final_expanding is None:
            coarse = self.head(x).permute(0, 3, 1, 2)
            return [F.interpolate(coarse, scale_factor=4, mode="bilinear")]
        return [self.head(self.final_expanding(x)).permute(0, 3, 1, 2)]
