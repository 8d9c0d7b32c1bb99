"""A model's predictions of a data set's samples, beside their truths."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hst_jax.data.dataset import Sample
from hst_jax.evaluation.cases import Case, Labels, resize_labels
from hst_jax.evaluation.protocols import Scoring
from hst_jax.evaluation.scorer import map_cases
from hst_jax.inference.prediction import Prediction
from hst_jax.inference.segmenter import Segmenter
from hst_jax.inference.upsampling import Planes
from hst_jax.metrics.calibration import BINS, Bins, calibration_bins


def model_cases(
    segmenter: Segmenter, batch_size: int | None, samples: Sequence[Sample], scoring: Scoring
) -> Iterator[Callable[[], Case]]:
    """Images are decoded ahead of the model."""

    def working(sample: Sample) -> Any:
        scan = sample.scan()
        return segmenter.working(dataclasses.replace(scan, spacing=scoring.spacing or scan.spacing))

    shapes, classes = (sample.shape for sample in samples), segmenter.classes.count
    inputs = map_cases(working, samples, shapes, classes)
    predictions = segmenter.stream_working(inputs, batch_size)
    for sample in samples:  # No name here may hold a case while the next is read.
        yield functools.partial(_case, scoring, sample, next(predictions))


def _case(scoring: Scoring, sample: Sample, prediction: Prediction) -> Case:
    own = sample.mask()
    truth = resize_labels(own, scoring.shape(own.shape))
    prediction = prediction.at(truth.shape)
    labels, calibration = _read_out(prediction, truth)
    probability = prediction.probabilities[0] if scoring.protocol == "pranet" else None
    return Case(truth, labels, own.shape, calibration, probability)


def _read_out(prediction: Prediction, truth: Labels) -> tuple[Labels, Bins]:
    """Labels and calibration in one pass, since each pass over a large case runs the model."""
    bins = np.zeros((3, BINS))

    def counted() -> Iterator[tuple[tuple[Any, ...], Planes]]:
        for place, planes in prediction.bands():
            bins[:] += calibration_bins(planes, truth[place])
            yield place, planes

    return prediction.decide(counted()).labels, bins
