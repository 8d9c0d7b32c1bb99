"""Each model's options: its Flax module's arguments, and a config's `model.*` keys.

They stand apart from the modules so that reading a config needs no JAX.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any


@dataclasses.dataclass(kw_only=True)
class HSTMRFOptions:
    """The defaults are the paper's.

    Attributes:
        width: C. The five stages have widths C to 16C, at strides 1 to 16.
        dilations: one for each branch.
        depths, heads: the transformer blocks and attention heads of stages 3 to 5.
        window: the side of an attention window.
        attention_width: attention's inner width; 0 is each stage's own.
        dropout: the rate in channel attention.
        norm: "group" or "batch", after each convolution.
        swin_stem: add Swin's patch embedding, which pretrained blocks expect.
        adaptive_embedding, heterogeneous, bilinear_pooling: APE, HST and MBP, for ablations.
        channel_attention: "soft" (SCA), "max_avg" or "none".
    """

    width: int = 96
    dilations: tuple[int, ...] = (1, 2)
    depths: tuple[int, ...] = (2, 2, 2)
    heads: tuple[int, ...] = (4, 4, 4)
    window: int = 8
    attention_width: int = 96
    dropout: float = 0.5
    norm: str = "group"
    swin_stem: bool = False
    adaptive_embedding: bool = True
    heterogeneous: bool = True
    bilinear_pooling: bool = True
    channel_attention: str = "soft"

    def problems(self) -> Iterator[str]:
        if self.norm not in ("group", "batch"):
            yield f"model.norm must be group or batch, not {self.norm!r}."
        if self.width < 2:
            yield "model.width must be at least 2."
        if not self.dilations or min(self.dilations) < 1:
            yield "model.dilations needs one positive number for each branch."
        if self.channel_attention not in ("soft", "max_avg", "none"):
            yield "model.channel_attention must be soft, max_avg or none."
        if len(self.depths) != 3 or len(self.heads) != 3:
            yield "model.depths and model.heads need three numbers each, for stages 3 to 5."
        for i, heads in enumerate(self.heads):
            inner = self.attention_width or 4 * self.width * 2**i
            if heads < 1 or inner % heads:
                yield f"model.heads: {heads} does not divide stage {i + 3}'s width of {inner}."


@dataclasses.dataclass(kw_only=True)
class MultiTransformerUNetOptions:
    """The defaults are our reading of the paper.

    Attributes:
        width: C. Levels have widths C, 2C, ... at strides 4, 8, ...; the last is the bottleneck.
        depths, decoder_depths: the Swin blocks of each level, from the finest.
        heads: each level's attention heads.
        window: the side of an attention window.
        deformable_encoder, deformable_decoder: the levels that have a deformable block.
        offset_groups, offset_kernels, offset_strides: of each level's offset network.
        bias_table_size: the side of deformable attention's table of position biases.
        skips: "neighbours" (patch concat), "same" or "none".
        final_width: channels at full resolution; 0 upsamples the logits instead.
    """

    width: int = 96
    depths: tuple[int, ...] = (2, 2, 2, 2)
    decoder_depths: tuple[int, ...] = (2, 2, 2)
    heads: tuple[int, ...] = (3, 6, 12, 24)
    window: int = 7
    deformable_encoder: tuple[int, ...] = (0, 1, 2, 3)
    deformable_decoder: tuple[int, ...] = (0, 1, 2)
    offset_groups: tuple[int, ...] = (1, 2, 3, 6)
    offset_kernels: tuple[int, ...] = (9, 7, 5, 3)
    offset_strides: tuple[int, ...] = (8, 4, 2, 1)
    bias_table_size: int = 31
    skips: str = "neighbours"
    final_width: int = 96

    def problems(self) -> Iterator[str]:
        levels = len(self.depths)
        if self.skips not in ("neighbours", "same", "none"):
            yield "model.skips must be neighbours, same or none."
        if self.final_width == 1:
            yield "model.final_width must be 0, or at least 2."
        if self.bias_table_size < 2:
            yield "model.bias_table_size must be at least 2."
        if len(self.decoder_depths) != levels - 1:
            yield f"model.decoder_depths needs {levels - 1} numbers, one fewer than model.depths."
        for key in ("heads", "offset_groups", "offset_kernels", "offset_strides"):
            if len(getattr(self, key)) < levels or min(getattr(self, key), default=0) < 1:
                yield f"model.{key} needs a positive number for each of the {levels} levels."
                return
        for key, count in (("deformable_encoder", levels), ("deformable_decoder", levels - 1)):
            if not set(getattr(self, key)) <= set(range(count)):
                yield f"model.{key} lists levels, from 0 to {count - 1}."
        for level in range(levels):
            if self.width * 2**level % self.heads[level]:
                yield f"model.heads: {self.heads[level]} does not divide level {level}'s width."
            if self.heads[level] % self.offset_groups[level]:
                yield f"model.offset_groups must divide model.heads at level {level}."
            if self.offset_kernels[level] % 2 == 0:
                yield "model.offset_kernels must be odd."


@dataclasses.dataclass(kw_only=True)
class UNetOptions:
    """The defaults are Ronneberger et al.'s, but for the norm.

    Attributes:
        width: of the first level. Each further one has twice the width at half the resolution.
        levels: counting the bottleneck.
        norm: "group" or "batch", after each convolution.
        patch: the side of the patches that the first level takes as one. Logits stay per pixel.
        widest: a limit on the levels' widths; 0 is none.
        skips: "concatenate", or "add", which halves a decoder level's first convolution.
    """

    width: int = 64
    levels: int = 5
    norm: str = "group"
    patch: int = 1
    widest: int = 0
    skips: str = "concatenate"

    def problems(self) -> Iterator[str]:
        if self.norm not in ("group", "batch"):
            yield f"model.norm must be group or batch, not {self.norm!r}."
        if self.levels < 1:
            yield "model.levels must be at least 1."
        if self.patch not in (1, 2, 4):
            yield "model.patch must be 1, 2 or 4."
        if self.skips not in ("concatenate", "add"):
            yield "model.skips must be concatenate or add."


@dataclasses.dataclass(kw_only=True)
class ViTEncoderOptions:
    """The defaults fit DINOv2-S.

    Attributes:
        width: of a token. Each attention head takes 64 of it.
        taps: the blocks, counted from 1, whose tokens are joined. The encoder ends at the last.
        map_width: C. The maps have widths C, 2C and 4C at strides 4, 8 and 16.
    """

    width: int = 384
    taps: tuple[int, ...] = (6, 8, 10, 12)
    map_width: int = 32

    def problems(self) -> Iterator[str]:
        if self.width > 64 and self.width % 64:
            yield "model.width must be a multiple of 64, or less than 64."
        if min(self.taps, default=0) < 1 or list(self.taps) != sorted(set(self.taps)):
            yield "model.taps lists blocks in rising order, counted from 1, as in 6,8,10,12."
        if self.map_width < 2:
            yield "model.map_width must be at least 2."


@dataclasses.dataclass(kw_only=True)
class ViTOptions(ViTEncoderOptions):
    """The encoder's options, and what follows it.

    Attributes:
        width, taps, map_width: as in `ViTEncoderOptions`.
        decoder: "light", "patch_concat", "sca" or "unet".
        deformable: the levels whose map passes a deformable block; so does patch concat's there.
    """

    decoder: str = "light"
    deformable: tuple[int, ...] = ()

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.decoder not in ("light", "patch_concat", "sca", "unet"):
            yield f"model.decoder must be light, patch_concat, sca or unet, not {self.decoder!r}."
        if not set(self.deformable) <= {0, 1, 2}:
            yield "model.deformable lists levels, from 0 to 2."


def logit_stride(model: Mapping[str, Any]) -> int:
    """How many pixels lie between the logits that this `model` section computes."""
    return 4 if model["name"] == "vit" or model.get("final_width") == 0 else 1


OPTIONS = {
    "hst_mrf": HSTMRFOptions,
    "mt_unet": MultiTransformerUNetOptions,
    "unet": UNetOptions,
    "vit": ViTOptions,
}
