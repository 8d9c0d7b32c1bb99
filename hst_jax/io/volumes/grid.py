"""Where a volume's voxels lie in the patient, and the standard orientation."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Shaped
from nibabel import orientations

from hst_jax.io.names import dimensions

Affine = Float[np.ndarray, "4 4"]

RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])
MILLIMETRES = {"m": 1e3, "meter": 1e3, "cm": 10.0, "mm": 1.0, "nm": 1e-6}
MILLIMETRES |= dict.fromkeys(("micron", "microns", "um", "\xb5m", "\\u00B5m"), 1e-3)
_REVERSED = np.ix_([2, 1, 0, 3], [2, 1, 0, 3])
_AS_STORED = np.array([[0, 1], [1, 1], [2, 1]])
_TOLERANCE = 0.25  # in voxels: above what a header's rounding adds up to, below a wrong pairing


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """The standard orientation is the one whose axes come nearest to the head, back and left."""

    stored_shape: tuple[int, ...]  # the slowest axis first
    affine: Affine  # from stored indices to lengths towards the head, the back and the left
    unit: float | None = 1.0  # of those lengths, in mm; None if the file tells no spacing
    is_placed: bool = True  # False: a bare stack, which is taken as it is stored

    @classmethod
    def from_lps(cls, shape: Sequence[int], affine: Affine, unit: float = 1.0) -> "Grid":
        """From DICOM's and ITK's convention, in which the fastest axis comes first."""
        if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
            raise ValueError("its header gives no usable spacing and direction")
        return cls(tuple(map(int, shape[::-1])), affine[_REVERSED], unit)

    @classmethod
    def bare(cls, shape: Sequence[int], spacing: Sequence[float] | None = None) -> "Grid":
        steps = np.array(spacing or (0, 0, 0), float)
        is_known = np.isfinite(steps).all() and steps.min() > 0
        affine = np.diag([*steps, 1]) if is_known else np.eye(4)
        return cls(tuple(map(int, shape)), affine, 1.0 if is_known else None, False)

    @property
    def lps(self) -> Affine:
        return self.affine[_REVERSED]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored_shape[axis] for axis in np.argsort(self._turn[:, 0]))

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """In mm. Rounded, since formats keep it with different precision."""
        steps = np.linalg.norm(self._standard[:3, :3], axis=0)
        return tuple(float(f"{step * self.unit:.6g}") for step in steps) if self.unit else None

    def to_standard(self, stored: Shaped[np.ndarray, "..."]) -> Shaped[np.ndarray, "..."]:
        """A view, with the first three axes swapped and flipped."""
        return orientations.apply_orientation(stored, self._turn)

    def to_stored(self, standard: Shaped[np.ndarray, "..."]) -> Shaped[np.ndarray, "..."]:
        back = orientations.ornt_transform(_AS_STORED, self._turn)
        return orientations.apply_orientation(standard, back)

    def locate(self, index: Sequence[float]) -> tuple[np.ndarray, np.ndarray | None]:
        """A standard index as a stored one; and in mm to the head, back and left, if placed."""
        place = self._standard @ [*index, 1]
        stored = np.linalg.solve(self.affine, place)[:3]
        return stored, place[:3] * self.unit if self.is_placed and self.unit else None

    def misfit(self, image: "Grid") -> str:
        """How this grid differs from an image's, in whatever axis order; empty if it does not."""
        if image.is_placed and not self.is_placed:
            return "it does not say where its voxels lie, and the image does"
        if not image.is_placed and (self._turn != _AS_STORED).any():
            return "it says which way its axes run, and the image does not"
        if self.shape != image.shape:
            return f"it has {dimensions(self.shape)} voxels, not {dimensions(image.shape)}"
        if not image.is_placed:
            return ""
        corners = np.array(list(itertools.product(*[(0, n - 1) for n in self.shape], [1]))).T
        # A mask that was saved with its image's affine alone has lost the unit.
        for scale in (1, (self.unit or 1) / (image.unit or 1)):
            to_image = np.linalg.solve(image._standard, np.diag([*[scale] * 3, 1]) @ self._standard)
            errors = to_image @ corners - corners
            if np.abs(errors).max() <= _TOLERANCE:
                return ""
        stretch = np.abs(np.linalg.norm(to_image[:3, :3], axis=0) - 1) * self.shape
        if np.ptp(errors, axis=1).max() <= _TOLERANCE:
            shift = np.linalg.norm(image._standard @ errors[:, 0]) * (image.unit or 1)
            return f"its origin is {shift:.3g} mm from the image's"
        if stretch.max() > _TOLERANCE and self.spacing != image.spacing:
            return f"its spacing is {dimensions(self.spacing)} mm, not {dimensions(image.spacing)}"
        return "its axes point in other directions"

    @functools.cached_property
    def _turn(self) -> Float[np.ndarray, "3 2"]:
        return orientations.io_orientation(self.affine)

    @functools.cached_property
    def _standard(self) -> Affine:
        return self.affine @ orientations.inv_ornt_aff(self._turn, self.stored_shape)


def affine_of(
    axes: Float[np.ndarray, "count space"], origin: Float[np.ndarray, " space"]
) -> Affine:
    """From a step along each axis. A lone slice gets a third axis across it, of length 1."""
    affine = np.eye(4)
    affine[:3, :2] = 0
    affine[: axes.shape[1], : len(axes)], affine[: len(origin), 3] = axes.T, origin
    if len(axes) == 2:
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / (np.linalg.norm(normal) or 1)
    return affine
