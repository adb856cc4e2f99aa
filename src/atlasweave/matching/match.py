"""`match`: correspondences between two unlabelled scans, in the files' own coordinates."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from atlasweave.alignment.affine import is_mirrored
from atlasweave.alignment.fields import inverse, inverse_points, jacobian
from atlasweave.alignment.intensity_affine import covered
from atlasweave.formats.labels.reading import LoadedLabels, label_ids
from atlasweave.formats.scans import LoadedScan
from atlasweave.image.grid import Grid, transform_points
from atlasweave.image.orientation import Orientation
from atlasweave.image.resample import Warp, rescale, warp_labels, warp_scan
from atlasweave.image.volumes import LabelMap, Scan, Volume
from atlasweave.library.atlas import to_indices
from atlasweave.matching.pairing import Pairing

_LEAST_AGREEMENT = 0.02
_FIELD_STEPS_PER_MM = 64
"""For voxels of 1 mm or more. Smaller ones get finer steps."""
_JACOBIAN_STEPS = 256


@dataclass(frozen=True, eq=False)
class Match:
    """Points are in RAS mm. Volumes lie on the target's own grid."""

    source: LoadedScan
    target: LoadedScan
    pairing: Pairing
    source_labels: LoadedLabels | None
    source_landmarks: Mapping[str, np.ndarray]

    @property
    def affine(self) -> np.ndarray:
        """The 4x4 transform from target points to source points."""
        return self._in_world(self.pairing.affine)

    @property
    def agreement(self) -> float:
        return self.pairing.agreement

    @property
    def doubts(self) -> tuple[str, ...]:
        names = f"{self.source.name} and {self.target.name}"
        if self.agreement < _LEAST_AGREEMENT:
            return (
                f"{names} seem to have nothing in common (agreement {self.agreement:.2f}). "
                "Check that they show the same anatomy.",
            )
        if is_mirrored(self.affine):
            return (
                f"{names} are mirror images, so one header has left and right exchanged, or the "
                "slices reversed. The mapping follows the anatomy, and its Jacobian is negative.",
            )
        return ()

    @property
    def notes(self) -> tuple[str, ...]:
        read = self.source, self.target, self.source_labels
        return tuple(f"{file.name}: {note}" for file in read if file for note in file.notes)

    @property
    def landmarks(self) -> dict[str, np.ndarray]:
        """The source's landmarks, in the target."""
        return {name: self.to_target(point) for name, point in self.source_landmarks.items()}

    @property
    def labels(self) -> LabelMap | None:
        """The source's labels, with their own ids."""
        if self.source_labels is None:
            return None
        there, here = self._frames
        ids, indices = canonical_indices(self.source_labels.labels, there)
        moved = warp_labels(indices, self._regular_grid, self.pairing.warp, outside=0)
        voxels = ids[warp_labels(moved, here.grid, outside=0).voxels]
        return LabelMap(here.turn_back(voxels), self.target.scan.grid)

    def to_source(self, points_mm: ArrayLike) -> np.ndarray:
        """Where target points, shaped (..., 3), lie in the source."""
        there, here = self._frames
        moved = self.pairing.warp.apply(transform_points(here.from_world, points_mm))
        return transform_points(np.linalg.inv(there.from_world), moved)

    def to_target(self, points_mm: ArrayLike) -> np.ndarray:
        """The inverse of `to_source`."""
        there, here = self._frames
        points = inverse_points(self.pairing.warp, transform_points(there.from_world, points_mm))
        return transform_points(np.linalg.inv(here.from_world), points)

    def field(self) -> np.ndarray:
        """At each target voxel, the source point less the target point, shaped (I, J, K, 3)."""
        there, here = self._frames
        return _displacements(self.pairing.warp, self.target.scan.grid, here, there)

    def inverse_field(self) -> np.ndarray:
        """At each source voxel, the target point less the source point."""
        (there, here), warp = self._frames, self.pairing.warp
        nodes = there.grid.coarsened(float(warp.shift_grid.spacing_mm.min()))
        backwards = (
            inverse(warp, nodes) if warp.shifts_mm.any() else Warp(np.linalg.inv(warp.affine))
        )
        return _displacements(backwards, self.source.scan.grid, there, here)

    def jacobian(self) -> Volume:
        """At each target voxel, the source's volume for a unit of the target's."""
        here, warp = self._frames[1], self.pairing.warp
        voxels = rescale(jacobian(warp), warp.shift_grid, here.grid)
        return Volume(here.turn_back(_rounded(voxels, _JACOBIAN_STEPS)), self.target.scan.grid)

    def warped(self) -> Scan:
        """The source's intensities. Where it has none, its lowest value stands in."""
        (there, here), grid, warp = self._frames, self._regular_grid, self.pairing.warp
        lowest = np.nanmin(self.source.scan.voxels)
        moved = warp_scan(
            Scan(np.fmax(there.turn(self.source.scan.voxels), lowest), there.grid), grid, warp
        )
        moved.voxels[~covered(there.grid, grid, warp)] = lowest
        return Scan(here.turn_back(rescale(moved.voxels, grid, here.grid)), self.target.scan.grid)

    def supervoxels(self) -> tuple[LabelMap, LabelMap]:
        """The source's and the target's, numbered from 1, each on its scan's own grid."""
        sides = zip(
            (self.source, self.target),
            self._frames,
            (self.pairing.source, self.pairing.target),
            strict=True,
        )
        maps = []
        for loaded, orientation, side in sides:
            found = side.supervoxels
            numbers = warp_labels(
                LabelMap(found.indices + 1, found.grid), orientation.grid, outside=0
            )
            maps.append(LabelMap(orientation.turn_back(numbers.voxels), loaded.scan.grid))
        return maps[0], maps[1]

    def rows(self) -> Iterator[tuple[float, ...]]:
        """The best match of each target supervoxel that has one, as in `matches.csv`."""
        pairing, (there, here) = self.pairing, self._frames
        targets = np.flatnonzero(pairing.matches.shares[:, 0] > 0)
        sources = pairing.matches.sources[targets, 0]
        starts = transform_points(
            np.linalg.inv(here.from_world), pairing.target.supervoxels.centres_mm[targets]
        )
        ends = transform_points(
            np.linalg.inv(there.from_world), pairing.source.supervoxels.centres_mm[sources]
        )
        return zip(
            (targets + 1).tolist(),
            *starts.round(2).T.tolist(),
            (sources + 1).tolist(),
            *ends.round(2).T.tolist(),
            pairing.matches.confidence[targets, 0].round(4).tolist(),
            np.linalg.norm(self.to_source(starts) - ends, axis=1).round(1).tolist(),
            strict=True,
        )

    @property
    def _frames(self) -> tuple[Orientation, Orientation]:
        return Orientation.of(self.source.scan.grid), Orientation.of(self.target.scan.grid)

    @property
    def _regular_grid(self) -> Grid:
        """The target's canonical grid or, if that is sheared, a regular one around it."""
        grid = self._frames[1].grid
        return grid if grid.is_regular else grid.with_spacing(grid.spacing_mm)

    def _in_world(self, affine: np.ndarray) -> np.ndarray:
        there, here = self._frames
        return np.linalg.inv(there.from_world) @ affine @ here.from_world


def _displacements(warp: Warp, grid: Grid, start: Orientation, end: Orientation) -> np.ndarray:
    """A warp between two canonical frames, in RAS mm at each voxel of the first scan's `grid`."""
    to_world = np.linalg.inv(end.from_world) @ warp.affine
    linear = ((to_world @ start.from_world - np.eye(4)) @ grid.affine).astype(np.float32)
    i, j, k = np.indices(grid.shape, np.float32, sparse=True)
    result = np.empty((*grid.shape, 3), np.float32, order="F")
    for axis, (a, b, c, offset) in enumerate(linear[:3]):
        component = warp.shifts_mm @ to_world[axis, :3].astype(np.float32)
        shifts = rescale(component, warp.shift_grid, start.grid)
        np.add(start.turn_back(shifts), a * i + b * j + offset, out=result[..., axis])
        result[..., axis] += c * k
    finest_mm = min(float(grid.spacing_mm.min()), 1)
    return _rounded(result, _FIELD_STEPS_PER_MM * 2 ** int(np.ceil(-np.log2(finest_mm) - 0.01)))


def _rounded(values: np.ndarray, steps: int) -> np.ndarray:
    """In place. Digits that mean nothing would double a file, and the time to write it."""
    values *= steps
    return np.divide(np.rint(values, out=values), steps, out=values)


def canonical_indices(labels: LabelMap, orientation: Orientation) -> tuple[np.ndarray, LabelMap]:
    """The id of each index, from 0, and the labels as those indices."""
    ids = label_ids(labels.voxels)
    indices = to_indices(orientation.turn(labels.voxels), ids.tolist())
    return np.insert(ids, 0, 0), LabelMap(indices, orientation.grid)
