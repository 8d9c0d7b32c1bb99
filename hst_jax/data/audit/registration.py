"""Finding cropped and turned copies among maps of texture.

Each map's strongest blobs are looked up in an index of all blobs. Maps that share several are
registered, by RANSAC and then ECC. Unrelated images of one organ may then agree in shape, but not
in their finest detail (vessels, folds, highlights).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float32, Int8, Int32

Texture = Int8[np.ndarray, "64 64"]
Points = Float32[np.ndarray, "points 2"]

_SCALES = (1.4, 1.65)  # of blobs, in pixels; two, so that they survive a zoom
_BLOBS = 16  # at each scale
_GRID = np.stack(np.meshgrid(*2 * [np.linspace(-5.5, 5.5, 8)]), -1).reshape(-1, 2)  # in scales
_TAPER = np.exp(-(_GRID**2).sum(1) / (2 * _GRID.max() ** 2)).astype(np.float32)
_MARGIN = 8
_REACH = 16  # how far a blob may have moved
_VOTES, _CANDIDATES = 3, 4
_AREAS = (400, 2048)  # of shared detail, in pixels: the least that counts, and what counts fully
_HALO = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (21, 21))  # how far an outline shows
_ECC_STOP = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 2e-3)


class Candidate(NamedTuple):
    other: int
    points: Points  # in the query
    partners: Points  # where they lie in the other


def neighbour_search(
    rows: Float32[np.ndarray, "rows features"], count: int
) -> Callable[[np.ndarray], Int32[np.ndarray, "queries count"]]:
    """A function that gives each query's nearest rows, approximately, in logarithmic time."""
    cv2.setRNGSeed(0)  # The trees are random, and splits must not be.
    index = cv2.flann.Index(rows, {"algorithm": 1, "trees": 4})  # k-d trees
    return lambda queries: index.knnSearch(queries, min(count, len(rows)), params={"checks": 48})[0]


def proposer(
    queries: Sequence[Texture], among: Sequence[Texture]
) -> Callable[[int], list[Candidate]]:
    """A function that gives the few maps that share most blobs with a query, itself excepted."""
    within = queries is among
    blobs = [_blobs(texture) for texture in among]
    owners = np.repeat(np.arange(len(blobs)), [len(points) for points, _ in blobs])
    if not len(owners):
        return lambda query: []
    places, patches = (np.concatenate(part) for part in zip(*blobs, strict=True))
    search = neighbour_search(patches, _CANDIDATES + within)

    def look_up(query: int) -> list[Candidate]:
        points, own = blobs[query] if within else _blobs(queries[query])
        if not len(points):
            return []
        nearest = search(own)
        is_vote = np.linalg.norm(places[nearest] - points[:, None], axis=2) < _REACH
        if within:
            is_vote &= owners[nearest] != query
        voters, voted = np.nonzero(is_vote)[0], nearest[is_vote]
        others, votes = np.unique(owners[voted], return_counts=True)
        best = [place for place in np.argsort(-votes, stable=True) if votes[place] >= _VOTES]
        return [
            Candidate(int(other), points[voters[chosen]], places[voted[chosen]])
            for other in others[best[:_CANDIDATES]]
            for chosen in [owners[voted] == other]
        ]

    return look_up


def similarity(one: Texture, other: Texture, points: Points, partners: Points) -> float:
    """The correlation of two maps' finest detail, once an affine map lays one on the other.

    It is about 0.1 for strangers and 0.8 for copies, and is discounted on a small area.
    """
    warp, inliers = cv2.estimateAffinePartial2D(points, partners, ransacReprojThreshold=2.5)
    if warp is None or inliers.sum() < _VOTES or not 0.7 < np.hypot(*warp[0, :2]) < 1.4:
        return 0.0
    start, everywhere = warp.astype(np.float32), np.ones(one.shape, np.uint8)
    fixed, moving = _blurred(one, 0.8), _blurred(other, 0.8)
    try:
        _, warp = cv2.findTransformECC(
            fixed, moving, start, cv2.MOTION_AFFINE, _ECC_STOP, everywhere, 1
        )
    except cv2.error:  # how ECC says that it does not converge
        return 0.0

    def laid(values: np.ndarray) -> np.ndarray:
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(values.astype(np.float32), warp, one.shape, flags=flags)

    shared = _is_interior(one) & (laid(_is_interior(other)) > 0.99)
    if (area := int(shared.sum())) < _AREAS[0]:
        return 0.0
    first, second = (_blurred(texture, 0.7) - _blurred(texture, 2) for texture in (one, other))
    return cosine(first[shared], laid(second)[shared]) * min(area / _AREAS[1], 1) ** 0.5


def cosine(one: np.ndarray, other: np.ndarray) -> float:
    return float((one * other).sum() / max(np.sqrt((one**2).sum() * (other**2).sum()), 1e-6))


def _is_interior(texture: Texture) -> Bool[np.ndarray, "64 64"]:
    """Away from flat regions: a tile's padding or a disc's outline fits any other such tile."""
    flat = cv2.erode((texture == 0).astype(np.uint8), np.ones((5, 5), np.uint8))
    return cv2.dilate(flat, _HALO) == 0


def _blurred(texture: Texture, sigma: float) -> Float32[np.ndarray, "64 64"]:
    return cv2.GaussianBlur(texture.astype(np.float32), (0, 0), sigma)


def _blobs(texture: Texture) -> tuple[Points, Float32[np.ndarray, "points 64"]]:
    """Extrema of a difference of Gaussians, and the upright patch around each.

    SIFT finds no more copies, and takes several times as long.
    """
    all_points, all_patches = [], []
    for scale in _SCALES:
        smooth = _blurred(texture, scale)
        strength = np.abs(smooth - _blurred(texture, 2 * scale))
        is_peak = (strength == cv2.dilate(strength, np.ones((5, 5), np.uint8))) & (strength > 0)
        peaks = np.argwhere(is_peak[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]) + _MARGIN
        points = peaks[np.argsort(-strength[tuple(peaks.T)], stable=True)[:_BLOBS], ::-1]
        if len(points):
            grids = (points[:, None] + scale * _GRID).astype(np.float32)
            all_points += [points]
            all_patches += [cv2.remap(smooth, grids, None, cv2.INTER_LINEAR)]
    patches = np.concatenate([np.empty((0, len(_GRID)), np.float32), *all_patches])
    patches = (patches - patches.mean(axis=1, keepdims=True)) * _TAPER
    patches /= np.linalg.norm(patches, axis=1, keepdims=True) + 1e-6
    return np.concatenate([np.empty((0, 2)), *all_points], dtype=np.float32), patches
