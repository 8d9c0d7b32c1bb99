"""Prepared cases without files, and augmentation that does only what is named."""

import types

import numpy as np

from hst_jax.config.augmentation import Augmentation
from hst_jax.data.prepare import PreparedSplit


def only(**limits):
    return Augmentation(**dict.fromkeys(vars(Augmentation()), 0) | {"probability": 1} | limits)


class InMemory(PreparedSplit):
    def __init__(self, cases):
        self._table = cases
        self.dtype, self.channels = cases[0][0].dtype, cases[0][0].shape[-1]
        counts = (np.bincount(labels.ravel(), minlength=16) for _, labels in cases)
        self.samples = [types.SimpleNamespace(class_pixels=each) for each in counts]

    def levels(self, case):
        return self._table[case][0]

    def labels(self, case):
        return self._table[case][1]

    def points(self, case):
        labels = self.labels(case)
        return np.column_stack([labels[labels > 0], np.argwhere(labels)]).astype(np.uint32)
