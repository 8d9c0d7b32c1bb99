"""What a model says about one image."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, UInt8
from scipy import special

from hst_jax.inference.masks import Shape, labels_from_logits, probabilities_from_logits


@dataclasses.dataclass(frozen=True)
class Prediction:
    """Logits at the working size, one array for each model and flip, read out at `shape`."""

    views: Sequence[Float[np.ndarray, "h w k"]]
    shape: Shape

    def at(self, shape: Shape) -> "Prediction":
        return Prediction(self.views, shape)

    @functools.cached_property
    def probabilities(self) -> Float[np.ndarray, "k H W"]:
        """The mean over the views: the foreground's alone for two classes, else each class's."""
        total = probabilities_from_logits(self.views[0], self.shape)
        for logits in self.views[1:]:
            total += probabilities_from_logits(logits, self.shape)
        return total / len(self.views)

    @functools.cached_property
    def labels(self) -> UInt8[np.ndarray, "H W"]:
        if len(self.views) == 1:
            return labels_from_logits(self.views[0], self.shape)
        planes = self.probabilities
        return (planes[0] > 0.5 if len(planes) == 1 else planes.argmax(axis=0)).astype(np.uint8)

    @property
    def uncertainty(self) -> Float[np.ndarray, "H W"]:
        """Each pixel's entropy: 0 where one class is certain, 1 where all are equally likely."""
        planes = self._all_classes()
        return np.clip(special.entr(planes).sum(axis=0) / np.log(len(planes)), 0, 1)

    @property
    def confidence(self) -> float:
        """The chosen class's mean probability over the predicted foreground.

        An empty mask is as sure as its least sure pixel, so that a near miss ranks as doubtful.
        """
        chosen = self._all_classes().max(axis=0)
        foreground = self.labels > 0
        return float(chosen[foreground].mean() if foreground.any() else chosen.min())

    def _all_classes(self) -> Float[np.ndarray, "classes H W"]:
        planes = self.probabilities
        return np.concatenate([1 - planes, planes]) if len(planes) == 1 else planes
