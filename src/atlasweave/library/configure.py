"""Self-configuration: a library's settings, from its atlases alone."""

from collections.abc import Sequence

import numpy as np

from atlasweave.image.grid import bounding_box
from atlasweave.image.intensity import Window, sample_of
from atlasweave.image.modality import is_hounsfield
from atlasweave.image.soft_labels import label_boxes
from atlasweave.library.atlas import Arrays, Atlas
from atlasweave.library.settings import Settings
from atlasweave.runtime.threads import thread_map

_LEAST_CONTEXT_SHARE = 0.5
"""Of a scan's side. Anything smaller has look-alikes elsewhere in the scan."""
_COARSE_VOXELS_PER_SCAN = 300_000
_MEDIUM_VOXELS_ACROSS_CONTEXT = 70
_FINE_VOXELS_ACROSS_CONTEXT = 160


def configure(atlases: Sequence[Atlas], *, seed: int = 0) -> Settings:
    surveys = thread_map(_survey, atlases)

    def typical(name: str) -> np.ndarray:
        return np.median([survey[name] for survey in surveys], axis=0)

    return derive_settings(
        finest_mm=float(typical("spacing_mm").min()),
        region_mm=float(np.cbrt(typical("region_mm").prod())),
        scan_mm=float(np.cbrt(typical("extent_mm").prod())),
        window=_window(typical("range")) if typical("hounsfield") > 0.5 else None,
        seed=seed,
    )


def derive_settings(
    *, finest_mm: float, region_mm: float, scan_mm: float, window: Window | None, seed: int
) -> Settings:
    """From the smallest voxel side, and the sides of cubes as large as the region and the scan."""
    region_mm = _rounded(region_mm)
    context_mm = max(region_mm, _rounded(_LEAST_CONTEXT_SHARE * scan_mm))
    coarse_mm = scan_mm / np.cbrt(_COARSE_VOXELS_PER_SCAN)
    medium_mm = max(context_mm / _MEDIUM_VOXELS_ACROSS_CONTEXT, 1.4 * finest_mm)
    return Settings(
        hounsfield_window=window,
        region_mm=region_mm,
        coarse_mm=_rounded(max(coarse_mm, medium_mm)),
        medium_mm=_rounded(medium_mm),
        fine_mm=_rounded(max(context_mm / _FINE_VOXELS_ACROSS_CONTEXT, finest_mm)),
        seed=seed,
        surroundings_mm=round(context_mm - region_mm, 2),
    )


def _survey(atlas: Atlas) -> Arrays:
    def measure() -> Arrays:
        scan, labels = atlas.scan(), atlas.labels()
        box = bounding_box(labels.voxels) or scan.grid.whole
        levels = [
            np.nanmedian(scan.voxels[inner][labels.voxels[inner] == index])
            for index, inner in label_boxes(labels.voxels).items()
        ]
        levels.extend(np.percentile(sample_of(scan.voxels[box]), [30, 90]))
        # Sorted, as atlases may lie in any pose.
        return {
            "spacing_mm": np.sort(scan.grid.spacing_mm),
            "extent_mm": np.sort(scan.grid.extent_mm),
            "region_mm": np.sort(scan.grid.crop(box).extent_mm),
            "hounsfield": np.array([is_hounsfield(scan)], float),
            "range": np.array([np.nanmin(levels), np.nanmax(levels)], float),
        }

    return atlas.derived("survey", 2, measure)


def _window(levels: np.ndarray) -> Window:
    """A window that holds every structure and its surroundings, with room for contrast agent."""
    low, high = levels
    width = max(high - low, 200)
    return float(np.floor((low - 0.1 * width) / 50) * 50), float(
        np.ceil((high + 0.3 * width) / 50) * 50
    )


def _rounded(length_mm: float) -> float:
    """The nearest step of a scale that doubles every four steps."""
    return float(f"{2 ** (round(4 * np.log2(length_mm)) / 4):.3g}")
