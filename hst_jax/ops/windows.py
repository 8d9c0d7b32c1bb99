"""Swin's windows: cutting a map into them, and what each token may see."""

import dataclasses

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from hst_jax.ops.grids import pad_to_multiple

_BLOCKED = -1e9  # a score whose softmax weight is exactly zero


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Windows:
    """The windows of one map. An axis that fits in one window is neither padded nor shifted."""

    height: int
    width: int
    side: int
    shifted: bool

    @property
    def shape(self) -> tuple[int, int]:
        return min(self.side, self.height), min(self.side, self.width)

    @property
    def counts(self) -> tuple[int, int]:
        return -(-self.height // self.side), -(-self.width // self.side)

    @property
    def shift(self) -> tuple[int, int]:
        down, across = (self.side // 2 if self.shifted and n > 1 else 0 for n in self.counts)
        return down, across

    def split(self, x: Shaped[Array, "b h w c"]) -> Shaped[Array, "b windows tokens c"]:
        """Pad, then roll: the order that Swin's published weights were trained with."""
        rows, columns = self.shape
        x = pad_to_multiple(x, rows, columns)
        if any(self.shift):
            x = jnp.roll(x, (-self.shift[0], -self.shift[1]), (1, 2))
        return einops.rearrange(x, "b (h y) (w x) c -> b (h w) (y x) c", y=rows, x=columns)

    def join(self, x: Float[Array, "b windows tokens c"]) -> Float[Array, "b h w c"]:
        """The inverse of `split`."""
        x = einops.rearrange(
            x, "b (h w) (y x) c -> b (h y) (w x) c", h=self.counts[0], y=self.shape[0]
        )
        if any(self.shift):
            x = jnp.roll(x, self.shift, (1, 2))
        return x[:, : self.height, : self.width]

    def seam_mask(self) -> Float[Array, "windows tokens tokens"]:
        """Scores that keep apart the tokens which the roll brought together from opposite edges."""
        wrapped_rows, wrapped_columns = (
            np.arange(count * side) >= count * side - shift
            for count, side, shift in zip(self.counts, self.shape, self.shift, strict=True)
        )
        regions = einops.rearrange(
            2 * wrapped_rows[:, None] + wrapped_columns,
            "(h y) (w x) -> (h w) (y x)",
            y=self.shape[0],
            x=self.shape[1],
        )
        # Compared on the device, so that the program holds one number a token, not a pair.
        tokens = jnp.asarray(regions, jnp.float32)
        return jnp.where(tokens[:, :, None] == tokens[:, None, :], 0.0, _BLOCKED)

    def bias_index(self) -> Int[np.ndarray, "tokens tokens"]:
        """For each query and key, its row in a table of (2·side - 1)² relative positions."""
        y, x = np.indices(self.shape, np.int32).reshape(2, -1)
        reach = self.side - 1
        return (y[:, None] - y + reach) * (2 * reach + 1) + (x[:, None] - x + reach)
