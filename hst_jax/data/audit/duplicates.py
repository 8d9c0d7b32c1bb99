"""Finding copies and neighbouring frames from pixels alone.

Cropped, turned and moved ones are found by registration. Mirrored ones, and those with too little
texture to register, are compared in place.
"""

import base64
import dataclasses
import math
import zlib
from collections.abc import Iterator, Sequence

import cv2
import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
from jaxtyping import Float32, Int8

from hst_jax.console import track
from hst_jax.data.audit import registration
from hst_jax.io.images import Intensities
from hst_jax.parallel import in_parallel

_COARSE, _FINE = 16, 64  # sides of the two descriptors
_BORDER = 0.1  # left out: frames and burnt-in text are the same in unrelated images
# Set above the best-matching strangers in Kvasir-SEG, COVID-SemiSeg, ISIC 2017 and Hippocampus.
_THRESHOLD, _RISE = 0.3, 0.05  # up to 1,000 images, and for each tenfold beyond
COPY = 0.5  # From here on, a pair is a true copy, which may join two patients.
_IN_PLACE, _PLAIN_IN_PLACE = 0.75, 0.97
_LEAST_SPOTS = 12

Pair = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Signature:
    digest: str  # of the exact pixels
    coarse: Int8[np.ndarray, "16 16"]
    fine: Int8[np.ndarray, "64 64"]  # -1, 0 or 1: darker than, like, or brighter than around

    @classmethod
    def of(cls, image: Intensities, digest: str) -> "Signature":
        top, left = (int(side * _BORDER) for side in image.shape[:2])
        middle = image[top : image.shape[0] - top, left : image.shape[1] - left]
        if min(middle.shape[:2]) < _FINE:  # Enlarged by area, pixels' edges would be the texture.
            size = [max(side, 2 * _FINE) for side in middle.shape[1::-1]]
            middle = cv2.resize(middle, size, interpolation=cv2.INTER_CUBIC)
        small = cv2.resize(middle, (2 * _FINE, 2 * _FINE), interpolation=cv2.INTER_AREA)
        grey = np.atleast_3d(small).mean(axis=2, dtype=np.float32)
        grey *= 1 if image.dtype == np.uint8 else 255
        shape, texture = _detail(grey, _COARSE, 4.0), _detail(grey, _FINE, 1.5)
        # Squashed, so that one highlight or black corner does not outweigh the rest.
        coarse = 15 * np.tanh(shape / (2 * np.median(np.abs(shape)) + 1e-3))
        fine = np.sign(texture) * (np.abs(texture) > 0.15)
        return cls(digest, np.rint(coarse).astype(np.int8), fine.astype(np.int8))

    def to_text(self) -> str:
        packed = zlib.compress(self.coarse.tobytes() + self.fine.tobytes(), 3)
        return f"{self.digest}:{base64.b64encode(packed).decode()}"

    @classmethod
    def from_text(cls, text: str) -> "Signature":
        digest, packed = text.split(":")
        values = np.frombuffer(zlib.decompress(base64.b64decode(packed)), np.int8)
        coarse, fine = np.split(values, [_COARSE**2])
        return cls(digest, coarse.reshape(_COARSE, _COARSE), fine.reshape(_FINE, _FINE))

    @property
    def is_featureless(self) -> bool:
        """Blank, or a bare outline such as a tile's rim, which unrelated images have in common."""
        sides = ((self.fine == sign).astype(np.uint8) for sign in (-1, 1))
        return sum(cv2.connectedComponents(side)[0] - 1 for side in sides) < _LEAST_SPOTS


def threshold_for(count: int, volumes: bool = False) -> float:
    """Higher among more images, whose best chance match is better.

    Volumes have no neighbouring frames, and their middle slices show the same anatomy.
    """
    return round((COPY if volumes else _THRESHOLD) + _RISE * math.log10(max(count / 1000, 1)), 2)


def matches(
    queries: Sequence[Signature], among: Sequence[Signature], threshold: float
) -> dict[Pair, float]:
    """The similarity of near duplicates by (query, other). Pass a list twice to search in it."""
    if not queries or not among:
        return {}
    within = queries is among
    found: dict[Pair, float] = {}
    for search in (_registered, _in_place):
        for query, other, score in search(queries, among):
            pair = (other, query) if within and other < query else (query, other)
            if score >= found.get(pair, threshold):
                found[pair] = score
    return dict(sorted(found.items()))


def components(count: int, links: Sequence[Pair]) -> list[list[int]]:
    """The sets of places that the links join, singles included."""
    rows, columns = np.array(links, int).reshape(-1, 2).T
    graph = scipy.sparse.coo_array((np.ones(len(rows)), (rows, columns)), (count, count))
    members: dict[int, list[int]] = {}
    for place, label in enumerate(scipy.sparse.csgraph.connected_components(graph, False)[1]):
        members.setdefault(label, []).append(place)
    return list(members.values())


def _detail(grey: Float32[np.ndarray, "h w"], side: int, blur: float) -> np.ndarray:
    small = cv2.resize(grey, (side, side), interpolation=cv2.INTER_AREA)
    return small - cv2.GaussianBlur(small, (0, 0), blur)


def _registered(
    queries: Sequence[Signature], among: Sequence[Signature]
) -> Iterator[tuple[int, int, float]]:
    others = [signature.fine for signature in among]
    own = others if queries is among else [signature.fine for signature in queries]
    propose = registration.proposer(own, others)

    def compare(query: int) -> list[tuple[int, int, float]]:
        return [
            (query, other, registration.similarity(own[query], others[other], points, partners))
            for other, points, partners in propose(query)
        ]

    results = in_parallel(compare, range(len(own)))
    if len(own) > 2000:
        results = track(results, "Looking for copies", len(own))
    for result in results:
        yield from result


def _in_place(
    queries: Sequence[Signature], among: Sequence[Signature]
) -> Iterator[tuple[int, int, float]]:
    within = queries is among
    shapes = _shapes_any_way_up(among)
    own = shapes if within else _shapes_any_way_up(queries)
    for query, nearest in enumerate(registration.neighbour_search(shapes, 3 + within)(own)):
        for other in nearest[shapes[nearest] @ own[query] > 0.95].tolist():
            if (within and other == query) or queries[query].is_featureless:
                continue
            fine, partner = (s.fine.astype(np.float32) for s in (queries[query], among[other]))
            score = max(registration.cosine(fine, turn) for turn in _turns(partner))
            is_plain = np.count_nonzero(fine) < fine.size / 2
            if score >= (_PLAIN_IN_PLACE if is_plain else _IN_PLACE):
                yield query, other, score


def _turns(squares: np.ndarray) -> list[np.ndarray]:
    """The eight mirrorings and quarter turns of the last two axes."""
    sides = (squares, squares[..., ::-1])
    return [np.rot90(side, turns, axes=(-2, -1)) for side in sides for turns in range(4)]


def _shapes_any_way_up(signatures: Sequence[Signature]) -> Float32[np.ndarray, "images 64"]:
    """Unit vectors that no mirroring or quarter turn changes."""
    shapes = np.stack([signature.coarse for signature in signatures]).astype(np.float32)
    half = _COARSE // 2
    rows = np.sum([turn[:, :half, :half] for turn in _turns(shapes)], axis=0).reshape(-1, half**2)
    rows -= rows.mean(axis=1, keepdims=True)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-6)
