"""A model is an encoder under a decoder."""

import dataclasses
import inspect
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from flax import traverse_util
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, PyTree, Shaped

from hst_jax.errors import UserError
from hst_jax.models.encoders.base import Checked, Encoder, Maps
from hst_jax.models.pretrained import ParamPath, Pretrained
from hst_jax.ops.grids import upsample
from hst_jax.ops.levels import to_unit_range

AUXILIARY = "auxiliary"  # the collection into which a model sows further heads' logits
DropoutKeys = Shaped[Array, "b ..."] | None


class Head(NamedTuple):
    logits: Float[Array, "b h w k"]
    stride: int


class Decoder(Checked, kw_only=True):
    """From an encoder's maps to heads: the main one first, then any for deep supervision.

    The model sets these fields. The submodules whose shape depends on `outputs` have names that
    start with "head", so that fine-tuning can replace them.
    """

    outputs: int = 1
    stride: int = 1  # of the finest map
    remat: bool = False
    dtype: DTypeLike = jnp.float32

    def __call__(self, maps: Maps, train: bool = False, keys: DropoutKeys = None) -> list[Head]:
        raise NotImplementedError


class SegmentationModel(Checked, kw_only=True):
    """What all of our models take and do.

    Attributes:
        outputs: 1 for one foreground class; otherwise the classes, counting the background.
        pretrained: a Hugging Face name or a safetensors file, for `load_pretrained` and `train`.
        remat: recompute each block's activations in the backward pass, to save memory.
        dtype: of the activations. Weights and logits stay float32.
    """

    outputs: int = 1
    pretrained: str = ""
    remat: bool = False
    dtype: DTypeLike = jnp.float32

    # Whether the parts' parameters lie side by side, or under "encoder" and "decoder".
    _flat = True

    def __init_subclass__(cls, **options: Any) -> None:
        """So that `help` shows the arguments that a model inherits."""
        super().__init_subclass__(**options)
        inherited = (
            (inspect.getdoc(base) or "").partition("Attributes:")[2] for base in cls.__bases__
        )
        cls.__doc__ = f"{inspect.getdoc(cls)}\n\nAttributes:{''.join(inherited)}"

    @nn.nowrap
    def parts(self) -> tuple[Encoder, Decoder]:
        raise NotImplementedError

    @property
    def gains_from_bfloat16(self) -> bool:
        return self.parts()[0].gains_from_bfloat16

    @nn.compact
    def __call__(
        self,
        images: Shaped[ArrayLike, "..."],
        *,
        train: bool = False,
        dropout_keys: DropoutKeys = None,
    ) -> Float[Array, "b h w outputs"]:
        """Logits at the images' size. Those of further heads go to the collection "auxiliary".

        Args:
            images: (batch, height, width, channels); floats in [0, 1], or unsigned integers over
                their type's range.
            train: use dropout, with `rngs={"dropout": key}`, and update BatchNorm's statistics.
            dropout_keys: a key for each image, in place of that one. An image's dropout then does
                not depend on how its batch is divided.
        """
        images = to_unit_range(jnp.asarray(images))
        if images.ndim != 4:
            raise ValueError(
                f"Images must be (batch, height, width, channels), not {images.shape}."
            )
        encoder, decoder = self.parts()
        encoder = self._bound(encoder)
        decoder = self._bound(decoder, outputs=self.outputs, stride=encoder.strides[0])
        logits, *auxiliary = (
            upsample(head.astype(jnp.float32), stride)[:, : images.shape[1], : images.shape[2]]
            for head, stride in decoder(
                encoder.check(images, encoder(images, train)), train, dropout_keys
            )
        )
        for head in () if self.is_initializing() else auxiliary:
            self.sow(AUXILIARY, "logits", head)
        return logits

    @nn.nowrap
    def _bound(self, part: Any, **fields: int) -> Any:
        scope = self.scope if self._flat else part.scope
        return part.clone(parent=scope, dtype=self.dtype, remat=self.remat, **fields)

    @nn.nowrap
    def load_pretrained(self, variables: PyTree) -> dict[str, PyTree]:
        """The variables that `init` gave, with the encoder's taken from `pretrained`."""
        loaded = self.pretrained_arrays(variables["params"]).arrays
        params = traverse_util.flatten_dict(variables["params"]) | loaded
        return {**variables, "params": traverse_util.unflatten_dict(params)}

    @nn.nowrap
    def pretrained_arrays(self, params: PyTree) -> Pretrained:
        if not self.pretrained:
            raise UserError("Name the weights to load with the model's `pretrained` argument.")
        if self._flat:
            return self.parts()[0].load(params, self.pretrained)
        loaded = self.parts()[0].load(params["encoder"], self.pretrained)
        return loaded._replace(arrays={("encoder", *p): x for p, x in loaded.arrays.items()})

    @nn.nowrap
    def pretrained_depth(self, path: ParamPath) -> int | None:
        """A parameter's level in the encoder, from 0, or None if it starts at random."""
        if not self.pretrained or not (self._flat or path[0] == "encoder"):
            return None
        return self.parts()[0].depth(path if self._flat else path[1:])


class EncoderDecoder(SegmentationModel):
    """Any `encoder` under any `decoder`."""

    encoder: Encoder
    decoder: Decoder

    _flat = False

    @nn.nowrap
    def parts(self) -> tuple[Encoder, Decoder]:
        return self.encoder, self.decoder


def options_of(model: nn.Module, options: type) -> dict[str, Any]:
    return {field.name: getattr(model, field.name) for field in dataclasses.fields(options)}
