"""HST-MRF (arXiv 2304.04614). Maps are (batch, channels, height, width), stored channels-last."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from benchmarks.twins import swin

Map = Float[Tensor, "b c h w"]


def convs(inputs: int, width: int, dilation: int = 1) -> nn.Sequential:
    groups = next(n for n in range(32, 0, -1) if n == 1 or (width % n == 0 and width >= 3 * n))
    layers: list[nn.Module] = []
    for channels in (inputs, width):
        layers += [
            nn.Conv2d(channels, width, 3, padding=dilation, dilation=dilation, bias=False),
            nn.GroupNorm(groups, width),
            nn.ReLU(inplace=True),
        ]
    return nn.Sequential(*layers)


class Stem(nn.Module):
    """One branch's stages 1 and 2, and its adaptive patch embedding (eq. 1)."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.first = convs(3, width, dilation)
        self.down = nn.Conv2d(width, width, 2, stride=2)
        self.second = convs(width, 2 * width, dilation)
        self.embedding = nn.Linear(2 * width, 4 * width)

    def forward(self, images: Map) -> tuple[Map, Map, swin.Map]:
        first = self.first(images)
        second = self.second(self.down(first))
        weights = second.exp()  # a norm's output cannot overflow
        pooled = F.avg_pool2d(weights * second, 2) / F.avg_pool2d(weights, 2)
        return first, second, self.embedding(pooled.permute(0, 2, 3, 1))


class DecoderStage(nn.Module):
    """Multimodal bilinear pooling (eq. 6, 7), then soft channel attention (eq. 8-10)."""

    def __init__(self, width: int, deepest: bool, dropout: float) -> None:
        super().__init__()
        self.up = None if deepest else nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.convs = convs(width if deepest else 2 * width, width)
        self.gate = nn.Sequential(
            nn.Linear(width, width // 2),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.Linear(width // 2, width),
            nn.Sigmoid(),
        )

    def forward(self, one: Map, other: Map, below: Map | None) -> Map:
        x = one * other
        x = self.convs(x if self.up is None else torch.cat([x, self.up(below)], 1))
        weights = x.exp()
        pooled = (weights * x).mean((2, 3)) / weights.mean((2, 3))
        return x * (1 + self.gate(pooled)[:, :, None, None])


class HSTMRF(nn.Module):
    """For square images whose `size` is a multiple of 16, and one foreground class."""

    def __init__(self, spec: dict[str, Any], size: int) -> None:
        super().__init__()
        base = spec["width"]
        widths = [base * 2**i for i in range(5)]
        self.normalise = swin.Normalise()
        self.stems = nn.ModuleList(Stem(base, dilation) for dilation in spec["dilations"])
        self.stages = nn.ModuleList(
            swin.stage(
                depth, c, spec["attention_width"] or c, heads, spec["window"], size * base // c, 2
            )
            for depth, heads, c in zip(spec["depths"], spec["heads"], widths[2:], strict=True)
        )
        self.mergings = nn.ModuleList(
            nn.ModuleList(swin.Merging(c) for _ in self.stems) for c in widths[2:4]
        )
        self.norms = nn.ModuleList(
            nn.ModuleList(nn.LayerNorm(c) for _ in self.stems) for c in widths[2:]
        )
        self.decoder = nn.ModuleList(
            DecoderStage(c, c == widths[-1], spec["dropout"]) for c in reversed(widths)
        )
        self.head = nn.Conv2d(base, 1, 3, padding=1)
        self.head_1 = nn.Conv2d(widths[4], 1, 1)
        self.head_3 = nn.Conv2d(widths[2], 1, 1)

    def forward(self, images: Map) -> list[Map]:
        """The main logits, then in training those of Y1 and Y3."""
        images = self.normalise(images)
        first, second, tokens = zip(*(stem(images) for stem in self.stems), strict=True)
        pairs = [first, second]
        for i, (stage, norms) in enumerate(zip(self.stages, self.norms, strict=True)):
            if i:
                tokens = [merge(x) for merge, x in zip(self.mergings[i - 1], tokens, strict=True)]
            tokens = stage(tokens)
            pairs.append([n(x).permute(0, 3, 1, 2) for n, x in zip(norms, tokens, strict=True)])

        decoded = [None]
        for stage, pair in zip(self.decoder, reversed(pairs), strict=True):
            decoded.append(stage(*pair, decoded[-1]))
        logits = [self.head(decoded[5])]
        if self.training:
            for side in (self.head_1(decoded[1]), self.head_3(decoded[3])):
                logits.append(F.interpolate(side, images.shape[2:], mode="bilinear"))
        return logits
