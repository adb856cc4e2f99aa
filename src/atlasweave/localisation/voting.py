"""The two sides of a supervoxel vote: a scan encoded as a forest, and a scan that votes with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from atlasweave.alignment.affine import Pairs, fit_robustly
from atlasweave.alignment.moments import stack_regularisation
from atlasweave.correspondence.features import BoxMeans
from atlasweave.correspondence.forest import Forest, ForestSettings, train_forest
from atlasweave.correspondence.matches import Matches
from atlasweave.correspondence.supervoxels import Supervoxels
from atlasweave.image.axis_order import AxisOrder
from atlasweave.image.filters import dilate, gaussian
from atlasweave.image.grid import Grid, transform_points
from atlasweave.image.resample import rescale, rescale_scan
from atlasweave.image.volumes import ByteImage, LabelMap, Scan
from atlasweave.library.settings import Settings
from atlasweave.runtime.errors import InputError

MOST_SCALES = 4
_FEW_SUPERVOXELS = 200
_MOST_VOXELS = 2**26
_IMPORTANCE_FAR_FROM_LABELS = 0.1


@dataclass(frozen=True)
class Scale:
    """The sizes at which scans are compared."""

    region_mm: float
    voxel_mm: float
    supervoxel_mm: float
    forest: ForestSettings
    compactness: float = 0.2
    surroundings_mm: float = 0.0

    @classmethod
    def of(cls, settings: Settings) -> Scale:
        voxel_mm, region_mm = settings.coarse_mm, settings.context_mm
        forest = ForestSettings(
            trees=4,
            leaf_size=8,
            candidates=60,
            examples=int(np.clip((region_mm / voxel_mm) ** 3, 5_000, 30_000)),
            reach_mm=0.7 * region_mm,
            boxes_mm=box_sides_mm(voxel_mm),
            distortion=0.15,
        )
        return cls(
            region_mm, voxel_mm, 4 * voxel_mm, forest, surroundings_mm=settings.surroundings_mm
        )

    @property
    def focus_mm(self) -> float:
        """How far from the labels votes still count."""
        return 0.08 * self.region_mm + 0.7 * self.surroundings_mm

    def coarser(self, level: int) -> Scale:
        """Each level has a quarter as many supervoxels as the last."""
        return replace(self, supervoxel_mm=self.supervoxel_mm * 4 ** (level / 3))

    def supervoxels(self, scan: ByteImage) -> Supervoxels:
        return Supervoxels.of(scan, self.supervoxel_mm, compactness=self.compactness, iterations=4)


def box_sides_mm(voxel_mm: float) -> tuple[float, ...]:
    return tuple(side * voxel_mm for side in (3, 5, 9))


def coarse_scan(scan: Scan, settings: Settings, voxel_mm: float) -> ByteImage:
    """A scan as bytes on a grid of cubic voxels."""
    grid = scan.grid.with_spacing(voxel_mm)
    if np.prod(grid.shape, dtype=float) > _MOST_VOXELS:
        extent = " x ".join(f"{side:.0f}" for side in scan.grid.extent_mm)
        raise InputError(
            f"A scan of {extent} mm is too large to search with voxels of {voxel_mm:.2g} mm. "
            "Check its voxel size, or crop it to the region of interest."
        )
    strides = np.maximum(voxel_mm / 2 // scan.grid.spacing_mm, 1).astype(int)
    voxels = np.ascontiguousarray(scan.voxels[:: strides[0], :: strides[1], :: strides[2]])
    thinned = Scan(voxels, Grid(voxels.shape, scan.grid.affine * [*strides, 1]))
    return rescale_scan(settings.windowed(thinned, evenly=True), grid)


def focus_of(labels: LabelMap | None, grid: Grid, margin_mm: float) -> np.ndarray:
    """How much each voxel matters: 1 in and around the labels, and 0 far from them."""
    if labels is None or not labels.voxels.any():
        return np.ones(grid.shape, np.float32)
    labelled = rescale((labels.voxels > 0).view(np.uint8), labels.grid, grid) > 0
    radius = margin_mm / grid.spacing_mm
    return gaussian(dilate(labelled, np.round(radius / 2)), radius / 2)


@dataclass(frozen=True, eq=False)
class Encoding:
    """A scan's supervoxel forest, with each supervoxel's centre and focus."""

    forest: Forest
    centres_mm: np.ndarray
    focus: np.ndarray
    axes: np.ndarray
    """Takes the directions that the forest was trained on into the centres' frame."""

    def moved(self, affine: np.ndarray) -> Encoding:
        centres = transform_points(affine, self.centres_mm)
        return replace(self, centres_mm=centres, axes=affine[:3, :3] @ self.axes)

    def arrays(self) -> dict[str, np.ndarray]:
        return vars(self.forest) | {"centres_mm": self.centres_mm, "focus": self.focus}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Encoding:
        return cls(Forest.from_arrays(arrays), arrays["centres_mm"], arrays["focus"], np.eye(3))


def train_near(
    focus: np.ndarray,
    scan: ByteImage,
    classes: np.ndarray | None,
    settings: ForestSettings,
    seed: int,
) -> Forest:
    """A forest whose examples come mostly from the region in focus."""
    importance = focus + min(_IMPORTANCE_FAR_FROM_LABELS, float(focus.mean()) or 1)
    spacing_mm = scan.grid.spacing_mm
    return train_forest(
        scan.voxels, classes, settings, spacing_mm=spacing_mm, importance=importance, seed=seed
    )


def encode(
    scan: ByteImage, supervoxels: Supervoxels, focus: np.ndarray, scale: Scale, seed: int
) -> Encoding:
    """Train a forest to tell a byte scan's supervoxels apart, most of all those in focus."""
    forest = train_near(focus, scan, supervoxels.indices, scale.forest, seed)
    mean_focus = np.bincount(supervoxels.indices.ravel(), focus.ravel()) / supervoxels.sizes
    return Encoding(forest, supervoxels.centres_mm, mean_focus, np.eye(3))


@dataclass(frozen=True, eq=False)
class TargetSupervoxels:
    """A byte scan, ready to vote with any number of forests of one scale."""

    scan: ByteImage
    scale: Scale
    supervoxels: Supervoxels
    image: BoxMeans
    voters: np.ndarray
    informative: np.ndarray
    """The supervoxels that are not plain air or padding."""

    @classmethod
    def of(cls, scan: ByteImage, scale: Scale, voters: int | None = 16) -> TargetSupervoxels:
        """`voters` is the most that a supervoxel can have. None gives them their mean size."""
        supervoxels = scale.supervoxels(scan)
        image = scale.forest.box_means(scan.voxels, scan.grid.spacing_mm)
        count = min(voters or scan.voxels.size, max(int(supervoxels.sizes.mean()), 1))
        drawn = supervoxels.sample(count)
        lit = image.means[-1].ravel()[image.addresses(drawn[:, count // 2])] > 2
        return cls(scan, scale, supervoxels, image, drawn, np.flatnonzero(lit | ~lit.any()))

    def near(self, points_mm: np.ndarray) -> np.ndarray:
        """The supervoxels around some points."""
        grid = self.scan.grid.with_spacing(self.scale.supervoxel_mm)

        def addresses(points: np.ndarray) -> np.ndarray:
            indices = np.rint(grid.to_index(points)).astype(int)
            return np.ravel_multi_index(tuple(indices.T), grid.shape, mode="clip")

        hit = np.zeros(grid.shape, bool)
        hit.flat[addresses(points_mm)] = True
        return np.flatnonzero(dilate(hit, 1).flat[addresses(self.supervoxels.centres_mm)])

    def matches(
        self,
        source: Encoding,
        pose: np.ndarray,
        among: np.ndarray,
        *,
        keep: int,
        voters: int | None = None,
    ) -> Matches:
        """Let some supervoxels vote. `pose` takes directions in the source's frame to this scan."""
        stride = max(self.voters.shape[1] // voters, 1) if voters else 1
        groups = self.voters[among, stride // 2 :: stride]
        return Matches(*source.forest.vote(self.image, groups, keep=keep, pose=pose @ source.axes))

    def pairs(
        self, source: Encoding, pose: np.ndarray, among: np.ndarray, *, voters: int, keep: int
    ) -> Pairs:
        matches = self.matches(source, pose, among, voters=voters, keep=keep)
        return self.paired(source, matches, among)

    def paired(self, source: Encoding, matches: Matches, among: np.ndarray) -> Pairs:
        """Matches as pairs, from the source's supervoxel centres to this scan's."""
        weights = (matches.confidence * source.focus[matches.sources]).ravel()
        kept = np.flatnonzero(weights > 1e-4)
        return Pairs(
            source.centres_mm.take(matches.sources.ravel()[kept], axis=0),
            self.supervoxels.centres_mm.take(among[kept // matches.sources.shape[1]], axis=0),
            weights[kept],
        )

    def fit(
        self, pairs: Pairs, start: np.ndarray, radii: Sequence[float], *, regularisation: float
    ) -> np.ndarray:
        """A robust affine, with radii in supervoxels and regularisation relative to the region."""
        radii_mm = self.scale.supervoxel_mm * np.array(radii)
        regularisation_mm = stack_regularisation(
            self.scan.grid, regularisation * self.scale.region_mm
        )
        regularisation_mm = regularisation_mm @ np.abs(AxisOrder.nearest(start[:3, :3]).matrix)
        return fit_robustly(pairs, start, radii_mm, regularisation_mm=regularisation_mm)

    def agreement(self, pairs: Pairs, affine: np.ndarray) -> float:
        """The share of the votes that lie within about a supervoxel of an affine."""
        radius_mm = min(2 * self.scale.supervoxel_mm, self.scale.region_mm / 4)
        return pairs.support(affine, radius_mm) / max(float(pairs.weights.sum()), 1e-9)

    def excess_agreement(self, pairs: Pairs, affine: np.ndarray) -> float:
        """`agreement` beyond that of shuffled pairs. It is marked down for tiny scans."""
        shuffled = np.random.default_rng(0).permutation(len(pairs.weights))
        chance = self.agreement(replace(pairs, matches_mm=pairs.matches_mm[shuffled]), affine)
        excess = max(self.agreement(pairs, affine) - chance, 0) / (1 - chance + 1e-9)
        return excess * len(self.informative) / (len(self.informative) + _FEW_SUPERVOXELS)
