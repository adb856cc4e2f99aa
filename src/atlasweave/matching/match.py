"""`match`: correspondences between two unlabelled scans, in the files' own coordinates."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from atlasweave.alignment.intensity_affine import covered
from atlasweave.formats.labels import LoadedLabels, label_ids
from atlasweave.formats.scans import LoadedScan
from atlasweave.image.grid import Grid, transform_points
from atlasweave.image.orientation import Orientation
from atlasweave.image.resample import rescale, warp_labels, warp_scan
from atlasweave.image.volumes import LabelMap, Scan
from atlasweave.library.atlas import to_indices
from atlasweave.matching.pairing import MatchOptions, Pairing

PRESETS = {
    "default": MatchOptions(),
    "paper": MatchOptions(deformable=False, supervoxels=2000, trees=5),
    "thorough": MatchOptions(mutual=True, scales=3),
}

_LEAST_AGREEMENT = 0.02
_FIELD_STEPS_PER_MM = 64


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
        if self.agreement >= _LEAST_AGREEMENT:
            return ()
        return (
            f"{self.source.name} and {self.target.name} seem to have nothing in common (agreement "
            f"{self.agreement:.2f}). Check that they show the same anatomy in the same modality.",
        )

    @property
    def notes(self) -> tuple[str, ...]:
        read = self.source, self.target, self.source_labels
        return tuple(f"{own.name}: {note}" for own in read if own for note in own.notes)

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
        """The inverse of `to_source`, by damped fixed-point iteration."""
        (there, here), warp = self._frames, self.pairing.warp
        points = goal = transform_points(np.linalg.inv(warp.affine) @ there.from_world, points_mm)
        for _ in range(100):
            points = points + (goal - points - warp.shifts_at(points)) / 3
        return transform_points(np.linalg.inv(here.from_world), points)

    def field(self) -> np.ndarray:
        """At each target voxel, the source point less the target point, shaped (I, J, K, 3)."""
        (there, here), warp = self._frames, self.pairing.warp
        grid = self.target.scan.grid
        turn = (np.linalg.inv(there.from_world) @ warp.affine)[:3, :3]
        linear = ((self._in_world(warp.affine) - np.eye(4)) @ grid.affine).astype(np.float32)
        i, j, k = np.indices(grid.shape, np.float32, sparse=True)
        result = np.empty((*grid.shape, 3), np.float32, order="F")
        for axis, (a, b, c, offset) in enumerate(linear[:3]):
            shifts = rescale(
                (warp.shifts_mm @ turn[axis]).astype(np.float32), warp.shift_grid, here.grid
            )
            np.add(here.turn_back(shifts), a * i + b * j + offset, out=result[..., axis])
            result[..., axis] += c * k
        # Rounded, because digits that mean nothing would double the file and the time to write it.
        result *= _FIELD_STEPS_PER_MM
        return np.divide(np.rint(result, out=result), _FIELD_STEPS_PER_MM, out=result)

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
        for loaded, orientation, ballot in sides:
            own = ballot.supervoxels
            numbers = warp_labels(LabelMap(own.indices + 1, own.grid), orientation.grid, outside=0)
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
        """The target's upright grid or, if that is sheared, a regular one around it."""
        grid = self._frames[1].grid
        return grid if grid.is_regular else grid.with_spacing(grid.spacing_mm)

    def _in_world(self, affine: np.ndarray) -> np.ndarray:
        there, here = self._frames
        return np.linalg.inv(there.from_world) @ affine @ here.from_world


def canonical_indices(labels: LabelMap, orientation: Orientation) -> tuple[np.ndarray, LabelMap]:
    """The id of each index, from 0, and the labels as those indices."""
    ids = label_ids(labels.voxels)
    indices = to_indices(orientation.turn(labels.voxels), ids.tolist())
    return np.insert(ids, 0, 0), LabelMap(indices, orientation.grid)
