"""Finding copies and neighbouring frames from pixels alone.

A coarse descriptor proposes a few neighbours for each image. A pair is confirmed if its fine
texture (vessels, folds, highlights) correlates after a small shift and zoom. Unrelated images of
one organ share their coarse shape, but not that texture.
"""

import base64
import dataclasses
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence

import cv2
import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
from jaxtyping import Float32, Int8

from hst_jax.console import track
from hst_jax.io.images import Intensities
from hst_jax.parallel import in_parallel

_COARSE, _FINE = 16, 64  # sides of the two descriptors
_BORDER = 0.1  # left out: frames and burnt-in text are the same in unrelated images
_SHIFT = 14  # how far, of _FINE, a match may be moved
_ZOOMS = (0.9, 1.0, 1.11)
_NEIGHBOURS = 6
# Set just above the best-matching strangers in Kvasir-SEG, CVC-ClinicDB and COVID-SemiSeg.
_LEAST_THRESHOLD, _STRANGERS, _STEEPNESS = 0.3, 0.145, 4
_COPY = 0.75  # Only copies correlate this well, whatever the modality.
_PLAIN_COPY = 0.97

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


def similarity(first: Signature, second: Signature) -> float:
    """The correlation of two textures, from about 0.15 for strangers to 1 for copies."""
    one, other = first.fine.astype(np.float32), second.fine.astype(np.float32)
    if min(np.count_nonzero(one), np.count_nonzero(other)) < one.size / 2:
        # With little texture, any two blobs match once they are moved onto each other.
        in_place = _cosine(one, other)
        return in_place if in_place >= _PLAIN_COPY else 0.0
    return max(_cosine(one, other), (_best_match(one, other) + _best_match(other, one)) / 2)


def threshold_for(signatures: Sequence[Signature]) -> float:
    """Higher where random pairs are more alike: chest scans share more anatomy than polyps do."""
    ordered = sorted(signatures, key=lambda signature: signature.digest)[:201]
    random_pairs = [similarity(*pair) for pair in itertools.pairwise(ordered)]
    excess = max(float(np.median(random_pairs or [1])) - _STRANGERS, 0)
    return round(min(_LEAST_THRESHOLD + _STEEPNESS * excess, _COPY), 2)


def matches(
    queries: Sequence[Signature], among: Sequence[Signature], threshold: float
) -> list[Pair]:
    """The (query, other) places of near duplicates. Pass one list twice to search within it."""
    if not queries or not among:
        return []
    within = queries is among

    def candidates(describe: Callable[..., np.ndarray], count: int, least: float) -> list[Pair]:
        found = _nearest(describe(queries), describe(among), count + within, least)
        if within:
            return sorted({(min(pair), max(pair)) for pair in found if pair[0] != pair[1]})
        return sorted(found)

    def confirm(pairs: list[Pair]) -> list[Pair]:
        return [(i, j) for i, j in pairs if similarity(queries[i], among[j]) >= threshold]

    alike = candidates(_shapes, _NEIGHBOURS, 0.0)
    batches = [alike[start : start + 256] for start in range(0, len(alike), 256)]
    results = in_parallel(confirm, batches)
    if len(batches) > 20:
        results = track(results, "Comparing batches of similar images", len(batches))
    confirmed = {pair for batch in results for pair in batch}
    turned = candidates(_shapes_any_way_up, 2, 0.95)
    confirmed |= {(i, j) for i, j in turned if _is_turned_copy(queries[i], among[j], threshold)}
    return sorted(confirmed)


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


def _cosine(one: np.ndarray, other: np.ndarray) -> float:
    return float((one * other).sum() / max(np.sqrt((one**2).sum() * (other**2).sum()), 1e-6))


def _best_match(image: Float32[np.ndarray, "64 64"], other: Float32[np.ndarray, "64 64"]) -> float:
    side = _FINE - 2 * _SHIFT
    best = 0.0
    for zoom in _ZOOMS:
        offset = (side - 1 - zoom * (_FINE - 1)) / 2
        centre = cv2.warpAffine(
            other, np.array([[zoom, 0, offset], [0, zoom, offset]]), (side,) * 2
        )
        if np.count_nonzero(centre) >= centre.size / 4:  # OpenCV scores a flat template as 1
            best = max(best, float(cv2.matchTemplate(image, centre, cv2.TM_CCOEFF_NORMED).max()))
    return best


def _turns(squares: np.ndarray) -> list[np.ndarray]:
    """The eight mirrorings and quarter turns of the last two axes."""
    sides = (squares, squares[..., ::-1])
    return [np.rot90(side, turns, axes=(-2, -1)) for side in sides for turns in range(4)]


def _is_turned_copy(first: Signature, second: Signature, threshold: float) -> bool:
    fine = first.fine.astype(np.float32)
    is_plain = np.count_nonzero(fine) < fine.size / 2
    least = max(threshold, _PLAIN_COPY if is_plain else _COPY)
    return any(_cosine(fine, turn) >= least for turn in _turns(second.fine.astype(np.float32)))


def _shapes(signatures: Sequence[Signature]) -> Float32[np.ndarray, "images 16 16"]:
    return np.stack([signature.coarse for signature in signatures]).astype(np.float32)


def _shapes_any_way_up(signatures: Sequence[Signature]) -> Float32[np.ndarray, "images 8 8"]:
    half = _COARSE // 2
    return np.sum([turn[:, :half, :half] for turn in _turns(_shapes(signatures))], axis=0)


def _nearest(queries: np.ndarray, among: np.ndarray, count: int, least: float) -> Iterator[Pair]:
    """Each query's best correlated rows, a block at a time so that memory stays linear."""

    def unit(rows: np.ndarray) -> np.ndarray:
        rows = rows.reshape(len(rows), -1)
        rows = rows - rows.mean(axis=1, keepdims=True)
        return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-6)

    queries, among, count = unit(queries), unit(among), min(count, len(among))
    for start in range(0, len(queries), 256):
        scores = queries[start : start + 256] @ among.T
        for row, columns in enumerate(np.argpartition(scores, -count, axis=1)[:, -count:]):
            yield from ((start + row, int(j)) for j in columns if scores[row, j] > least)
