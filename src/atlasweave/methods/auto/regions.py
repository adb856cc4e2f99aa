"""The labelled region of an atlas, ready to be aligned, and the same region in a scan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from atlasweave.fusion.geodesic import euclidean_distance
from atlasweave.image.grid import Box, Grid, transform_points
from atlasweave.image.resample import rescale_scan
from atlasweave.image.volumes import ByteImage, LabelMap
from atlasweave.library.atlas import Arrays, Atlas
from atlasweave.library.library import Library
from atlasweave.library.settings import Settings
from atlasweave.localisation.atlas_region import crop_atlas

# As shares of the context's size:
_MARGIN = 0.16
_FOCUS_RADIUS = 0.05

_FOCUS_FLOOR = 0.2


@dataclass(frozen=True, eq=False)
class View:
    """A region as bytes, on the grid that draws boundaries and on the one that fuses atlases."""

    fine: ByteImage
    medium: ByteImage

    @classmethod
    def of(cls, fine: ByteImage, settings: Settings) -> View:
        return cls(fine, rescale_scan(fine, fine.grid.coarsened(fusion_mm(settings))))


def fusion_mm(settings: Settings) -> float:
    """A grid between the medium and the fine one would save too little to be worth its blur."""
    return settings.medium_mm if settings.medium_mm > 1.6 * settings.fine_mm else settings.fine_mm


@dataclass(frozen=True, eq=False)
class AtlasRegion:
    atlas: Atlas
    view: View
    labels: LabelMap
    focus: LabelMap
    arrays: Arrays

    @classmethod
    def of(cls, atlas: Atlas, settings: Settings) -> AtlasRegion:
        recipe = (
            settings.hounsfield_window,
            settings.context_mm,
            _margin_mm(settings),
            settings.medium_mm,
            settings.fine_mm,
        )
        arrays = atlas.derived("region", (recipe, 3), lambda: _cut_out(atlas, settings))

        def placed(name: str) -> tuple[np.ndarray, Grid]:
            return arrays[name], Grid(arrays[name].shape, arrays[f"{name}_affine"])

        view = View(ByteImage(*placed("fine")), ByteImage(*placed("medium")))
        return cls(atlas, view, LabelMap(*placed("labels")), LabelMap(*placed("focus")), arrays)


@dataclass(frozen=True, eq=False)
class PlacedAtlas:
    """An atlas, and the affine from the target's mm to its own."""

    region: AtlasRegion
    affine: np.ndarray

    @classmethod
    def all_of(cls, library: Library, affines: Mapping[str, np.ndarray]) -> list[PlacedAtlas]:
        atlases = {atlas.name: atlas for atlas in library.atlases}
        return [
            cls(AtlasRegion.of(atlases[name], library.settings), affine)
            for name, affine in affines.items()
        ]


def expected_box(grid: Grid, placed: Sequence[PlacedAtlas], settings: Settings) -> Box | None:
    """Where most atlases expect their labelled region to be, if any of it is in view."""
    outlines = [
        transform_points(np.linalg.inv(atlas.affine), atlas.region.arrays["outline_mm"])
        for atlas in placed
    ]
    margin_mm = 0.8 * _margin_mm(settings)
    low = np.percentile([outline.min(axis=0) for outline in outlines], 20, axis=0) - margin_mm
    high = np.percentile([outline.max(axis=0) for outline in outlines], 80, axis=0) + margin_mm
    return grid.box_around([low, high])


def _margin_mm(settings: Settings) -> float:
    return _MARGIN * settings.context_mm + 0.2 * settings.surroundings_mm


def _focus_on(mask: np.ndarray, grid: Grid, radius_mm: float) -> LabelMap:
    """Weights for the alignment, which fall away from a mask to a floor."""
    distances = euclidean_distance(mask, spacing_mm=grid.spacing_mm, reach_mm=5 * radius_mm)
    weights = _FOCUS_FLOOR + (1 - _FOCUS_FLOOR) * np.exp(-distances / radius_mm)
    return LabelMap((255 * weights).astype(np.uint16), grid)


def _cut_out(atlas: Atlas, settings: Settings) -> Arrays:
    cropped = crop_atlas(atlas, settings, _margin_mm(settings), soft_tissue=True)
    view, labels = View.of(cropped.image, settings), cropped.labels
    coarse = view.medium.grid.coarsened(1.5 * settings.medium_mm)
    covered = cropped.original_labels.resampled(coarse).total() > 0
    points = np.argwhere(covered)
    focus = _focus_on(covered, coarse, _FOCUS_RADIUS * settings.context_mm)
    volumes: dict[str, ByteImage | LabelMap] = {
        "fine": view.fine,
        "medium": view.medium,
        "labels": labels,
        "focus": focus,
    }
    return {
        **{name: volume.voxels for name, volume in volumes.items()},
        **{f"{name}_affine": volume.grid.affine for name, volume in volumes.items()},
        "outline_mm": coarse.to_mm(points[:: len(points) // 2000 + 1]),
    }
