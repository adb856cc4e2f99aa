"""Where voxels lie."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

Box = tuple[slice, ...]


def transform_points(matrix: np.ndarray, points: ArrayLike) -> np.ndarray:
    """Apply a 4x4 affine to points of shape (..., 3)."""
    return np.asarray(points) @ matrix[:3, :3].T + matrix[:3, 3]


def affine_of(linear: ArrayLike, translation: ArrayLike) -> np.ndarray:
    matrix = np.eye(4)
    matrix[:3, :3] = linear
    matrix[:3, 3] = translation
    return matrix


def bounding_box(mask: np.ndarray) -> Box | None:
    """The smallest box around the non-zero voxels, if there are any."""
    planes = np.flatnonzero(mask.any(axis=(1, 2)))
    if not planes.size:
        return None
    shadow = np.asarray(mask[planes[0] : planes[-1] + 1].any(axis=0))
    spans = planes, np.flatnonzero(shadow.any(axis=1)), np.flatnonzero(shadow.any(axis=0))
    return tuple(slice(int(span[0]), int(span[-1]) + 1) for span in spans)


def hull(boxes: Iterable[Box]) -> Box:
    """The smallest box around some boxes."""
    return tuple(
        slice(min(span.start for span in spans), max(span.stop for span in spans))
        for spans in zip(*boxes, strict=True)
    )


def nested(outer: Box, inner: Box) -> Box:
    """A box within another, as a box of the whole."""
    spans = zip(outer, inner, strict=True)
    return tuple(slice(frame.start + span.start, frame.start + span.stop) for frame, span in spans)


def overlap(first: Box, second: Box) -> tuple[Box, Box]:
    """What two boxes share, as a box within each. Both are empty if the boxes lie apart."""
    starts = [max(a.start, b.start) for a, b in zip(first, second, strict=True)]
    stops = [max(s, min(a.stop, b.stop)) for s, a, b in zip(starts, first, second, strict=True)]

    def within(box: Box) -> Box:
        spans = zip(starts, stops, box, strict=True)
        return tuple(slice(start - frame.start, stop - frame.start) for start, stop, frame in spans)

    return within(first), within(second)


@dataclass(frozen=True, eq=False)
class Grid:
    """A block of voxels. `affine` takes an index to a position in mm (RAS, for files)."""

    shape: tuple[int, ...]
    affine: np.ndarray

    @classmethod
    def regular(cls, shape: ArrayLike, spacing_mm: ArrayLike, origin_mm: ArrayLike = 0) -> Grid:
        """A grid whose axes are the frame's own."""
        affine = affine_of(np.eye(3) * np.asarray(spacing_mm), origin_mm)
        return cls(tuple(np.asarray(shape, int).tolist()), affine)

    @cached_property
    def spacing_mm(self) -> np.ndarray:
        return np.sqrt(np.square(self.affine[:3, :3]).sum(axis=0))

    @cached_property
    def inverse(self) -> np.ndarray:
        return np.linalg.inv(self.affine)

    @property
    def origin_mm(self) -> np.ndarray:
        return self.affine[:3, 3]

    @property
    def extent_mm(self) -> np.ndarray:
        return self.spacing_mm * self.shape

    @property
    def side_mm(self) -> float:
        """Of a cube as large as the grid."""
        return float(np.cbrt(self.extent_mm.prod()))

    @property
    def centre_mm(self) -> np.ndarray:
        return self.to_mm((np.array(self.shape) - 1) / 2)

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    @property
    def corners_mm(self) -> np.ndarray:
        """The eight outer corners, half a voxel beyond the outermost centres."""
        return self.to_mm(list(product(*((-0.5, n - 0.5) for n in self.shape))))

    @cached_property
    def is_regular(self) -> bool:
        return bool(np.abs(self.affine[:3, :3] - np.diag(self.spacing_mm)).max() < 1e-9)

    @property
    def whole(self) -> Box:
        return tuple(slice(0, n) for n in self.shape)

    def matches(self, other: Grid) -> bool:
        return self.shape == other.shape and np.abs(self.affine - other.affine).max() < 1e-9

    def to_mm(self, indices: ArrayLike) -> np.ndarray:
        return transform_points(self.affine, indices)

    def to_index(self, points_mm: ArrayLike) -> np.ndarray:
        return transform_points(self.inverse, points_mm)

    def crop(self, box: Box) -> Grid:
        origin = self.to_mm([span.start for span in box])
        shape = tuple(span.stop - span.start for span in box)
        return Grid(shape, affine_of(self.affine[:3, :3], origin))

    def grow(self, box: Box, margin_mm: ArrayLike) -> Box:
        """Widen a box on every side, as far as the grid goes."""
        margins = np.ceil(np.asarray(margin_mm) / self.spacing_mm - 1e-6).astype(int).tolist()
        return tuple(
            slice(max(span.start - margin, 0), min(span.stop + margin, n))
            for span, margin, n in zip(box, margins, self.shape, strict=True)
        )

    def box_around(self, points_mm: ArrayLike) -> Box | None:
        """The voxels that the points' bounding box touches, if it touches any."""
        indices = self.to_index(points_mm)
        starts = np.maximum(np.floor(indices.min(axis=0) + 0.5 + 1e-6), 0).astype(int)
        stops = np.minimum(np.ceil(indices.max(axis=0) + 0.5 - 1e-6), self.shape).astype(int)
        if np.any(stops <= starts):
            return None
        return tuple(map(slice, starts.tolist(), stops.tolist(), strict=False))

    def with_spacing(self, spacing_mm: ArrayLike) -> Grid:
        """A regular grid with the same centre, which covers this one."""
        spacing = np.asarray(spacing_mm)
        shape = np.maximum(np.ceil(np.abs(self.affine[:3, :3]) @ self.shape / spacing - 1e-3), 1)
        return Grid.regular(shape, spacing, self.centre_mm - (shape - 1) / 2 * spacing)

    def coarsened(self, spacing_mm: float) -> Grid:
        """`with_spacing`, except that an axis which is coarser, or nearly as coarse, is kept."""
        current_mm = self.spacing_mm
        return self.with_spacing(np.where(current_mm > spacing_mm / 1.3, current_mm, spacing_mm))
