"""The geodesic paper's framework: a Gaussian pyramid, and one step of refinement on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from atlasweave.fusion.context import nearness
from atlasweave.fusion.global_search import (
    LabelledPatches,
    PatchSamples,
    QueryVoxels,
    global_fusion,
)
from atlasweave.fusion.patches import Patches, Stencil, boundary_band
from atlasweave.fusion.votes import has_vote, majority_vote
from atlasweave.image.filters import dilate, gaussian
from atlasweave.image.grid import Grid
from atlasweave.image.offsets import cube_offsets
from atlasweave.image.resample import warp_labels, warp_scan
from atlasweave.image.soft_labels import Region, SoftLabels
from atlasweave.image.volumes import ByteImage, LabelMap, Scan
from atlasweave.library.settings import Settings
from atlasweave.methods.patches.atlases import AlignedAtlases
from atlasweave.methods.patches.options import CoordinateOptions, PatchOptions
from atlasweave.runtime.progress import tracked_map
from atlasweave.runtime.threads import thread_map

_FIRST_RADIUS = 2

Place = Callable[[Grid, np.ndarray], tuple[np.ndarray, np.ndarray, float]]
"""The spatial context of (n, 3) voxels of a level: as the last three fields of `PatchSamples`."""
Context = Callable[[ByteImage, SoftLabels], Place]
"""A kind of spatial context. It takes a scan at native resolution and its labels on any grid."""


def coordinate_context(scan: ByteImage, _: SoftLabels) -> Place:
    step_mm = float(scan.grid.extent_mm.max()) / 255
    corner_mm = scan.grid.corners_mm.min(axis=0)

    def place(grid: Grid, voxels: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        steps = np.rint((grid.to_mm(voxels) - corner_mm) / step_mm).clip(0, 255)
        return steps.astype(np.uint8), np.ones(3, bool), step_mm

    return place


def distance_context(*, reach_mm: float, erosion_mm: float, gamma: float | None) -> Context:
    def measure(scan: ByteImage, soft: SoftLabels) -> Place:
        labels = soft.resampled(scan.grid).labels()
        near = nearness(scan, labels, reach_mm=reach_mm, erosion_mm=erosion_mm, gamma=gamma)

        def place(grid: Grid, voxels: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
            context = near.on(grid)
            return context.distances[tuple(voxels.T)], context.present, reach_mm / 255

        return place

    return measure


def measured_from(seeds: SoftLabels, context: Context) -> Context:
    """The same kind of context, from the same seeds in every scan."""
    return lambda scan, _: context(scan, seeds)


def radii(radius: int, grid: Grid, *, thin: bool = True) -> np.ndarray:
    """A radius in voxels along each axis, which shrinks as the axis's voxels grow."""
    spacing = grid.spacing_mm
    return (
        np.rint(radius * spacing.min() / spacing + 1e-6).astype(int) if thin else np.full(3, radius)
    )


def stencil_of(grid: Grid, options: PatchOptions) -> Stencil:
    return Stencil(cube_offsets(radii(options.patch // 2, grid, thin=options.thin)))


@dataclass(frozen=True, eq=False)
class Pyramid:
    aligned: AlignedAtlases
    grids: list[Grid]
    """Coarsest first. The last is the native one."""
    coarse_labels: list[LabelMap]
    options: CoordinateOptions
    seed: int

    @classmethod
    def of(cls, aligned: AlignedAtlases, settings: Settings, options: CoordinateOptions) -> Pyramid:
        native = aligned.target.grid
        finest_mm = native.spacing_mm.min()
        most_mm = options.coarsest_mm or min(settings.region_mm / 12, 5.7 * settings.fine_mm)
        levels = options.levels or int(np.clip(1 + np.log2(most_mm / finest_mm), 1, 3))
        coarsest_mm = options.coarsest_mm or finest_mm * 2 ** (levels - 1)
        grids = [*(native.coarsened(coarsest_mm / 2**n) for n in range(levels - 1)), native]
        coarse = thread_map(partial(_labels_on, grid=grids[0]), aligned.labels)
        return cls(aligned, grids, coarse, options, settings.seed)

    def vote(self, without: int | None = None) -> SoftLabels:
        """The aligned atlases' majority vote, at the coarsest level."""
        return majority_vote(
            [labels for n, labels in enumerate(self.coarse_labels) if n != without]
        )

    def examples(self, context: Context, grids: Sequence[Grid]) -> list[Sequence[LabelledPatches]]:
        """For each of some levels, every atlas's patches."""
        count = len(self.aligned.scans)
        union = np.any(
            [(labels.voxels > 0) & has_vote(labels.voxels) for labels in self.coarse_labels], 0
        )
        around = dilate(union, _at_least_one(_FIRST_RADIUS + 1, self.grids[0]))

        def of_atlas(n: int) -> list[LabelledPatches]:
            scan, native = self.aligned.scans[n], self.aligned.labels[n]
            place, random = context(scan, SoftLabels.of(native)), np.random.default_rng(self.seed)
            found = []
            for grid in grids:
                if grid is self.grids[0]:
                    labels, wanted = self.coarse_labels[n].voxels, around
                else:
                    labels = _labels_on(native, grid).voxels
                    known = np.where(has_vote(labels), labels, 0)
                    wanted = boundary_band(known, _at_least_one(self._band(grid) + 1, grid))
                flat = np.flatnonzero(wanted & has_vote(labels))
                if (most := self.options.most_patches) and len(flat) * count > most:
                    flat = flat[random.random(len(flat)) * len(flat) * count < most]
                voxels = np.column_stack(np.unravel_index(flat, grid.shape))
                found.append(
                    LabelledPatches(self.samples(scan, place, grid, voxels), labels.ravel()[flat])
                )
            return found

        return list(zip(*tracked_map("Describing atlases", of_atlas, range(count)), strict=True))

    def samples(
        self, scan: ByteImage, place: Place, grid: Grid, voxels: np.ndarray
    ) -> PatchSamples:
        stencil = stencil_of(grid, self.options)
        patches = Patches(_reduced(scan, grid).voxels, [stencil]).at(voxels)
        return PatchSamples(patches[:, : len(stencil.offsets)], *place(grid, voxels))

    def intersection(self) -> SoftLabels:
        """Where all atlases agree on a structure; failing that, where the most of them do."""
        vote = self.vote()
        regions = {}
        for index, region in vote.regions.items():
            shares, most = region.values, region.values.max()
            regions[index] = Region(region.box, shares * (shares >= most - 1e-4) / most)
        return SoftLabels(vote.grid, regions)

    def boundaries(self, estimate: SoftLabels, grid: Grid) -> tuple[LabelMap, QueryVoxels]:
        """An estimate's labels on a level, and the band around their boundaries.

        A structure that was too small to win a coarser voxel competes again where it came close.
        """
        soft = estimate.resampled(grid)
        labels = soft.labels()
        claims = {
            index: Region(
                region.box, region.values * (region.values > max(region.values.max() / 2, 0.1))
            )
            for index, region in soft.regions.items()
        } | SoftLabels.of(labels).regions
        radius = _at_least_one(self._band(grid), grid)
        return labels, QueryVoxels.of(SoftLabels(grid, claims), radii=radius)

    def refine(
        self,
        contested: tuple[LabelMap, QueryVoxels],
        place: Place,
        examples: Sequence[LabelledPatches],
        alpha: float,
    ) -> SoftLabels:
        labels, query_voxels = contested
        samples = self.samples(self.aligned.target, place, labels.grid, query_voxels.voxels)
        k, recall, sharpness = self.options.k, self.options.recall, self.options.sharpness
        votes = global_fusion(
            query_voxels, samples, examples, alpha=alpha, k=k, recall=recall, sharpness=sharpness
        )
        return votes.onto(labels, query_voxels.voxels)

    def _band(self, grid: Grid) -> int:
        return -(-self.options.band // 2) if grid is self.grids[-1] else self.options.band


def disputes(start: SoftLabels) -> tuple[LabelMap, QueryVoxels]:
    """For a first step: each label competes around every voxel that has any share of it."""
    return start.labels(), QueryVoxels.of(start, radii=_at_least_one(_FIRST_RADIUS, start.grid))


def _at_least_one(radius: int, grid: Grid) -> np.ndarray:
    return np.maximum(radii(radius, grid), 1)


def _reduced(scan: ByteImage, grid: Grid) -> ByteImage:
    """A level of the Gaussian pyramid."""
    if grid is scan.grid:
        return scan
    sigma = 0.4 * np.sqrt(np.maximum((grid.spacing_mm / scan.grid.spacing_mm) ** 2 - 1, 0))
    smooth = warp_scan(Scan(gaussian(scan.voxels, sigma), scan.grid), grid).voxels
    return ByteImage((smooth + 0.5).astype(np.uint8), grid)


def _labels_on(labels: LabelMap, grid: Grid) -> LabelMap:
    if grid is labels.grid:
        return labels
    result = SoftLabels.of(labels).resampled(grid).labels()
    nearest = warp_labels(labels, grid).voxels
    np.copyto(result.voxels, nearest, where=~has_vote(nearest))
    return result
