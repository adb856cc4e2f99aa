"""What the forest methods learn from an atlas. Each is trained when first asked for."""

from dataclasses import dataclass, replace

import numpy as np

from atlasweave.correspondence.forest import Forest
from atlasweave.image.resample import warp_labels
from atlasweave.image.volumes import LabelMap
from atlasweave.library.atlas import Arrays, Atlas
from atlasweave.library.settings import Settings
from atlasweave.localisation.template import atlas_scan
from atlasweave.localisation.voting import Encoding, encode, focus_of, train_near
from atlasweave.methods.forests.options import ForestOptions

_VOTERS_BACK = 8


@dataclass(frozen=True, eq=False)
class SupervoxelAtlas:
    encoding: Encoding
    labels: np.ndarray
    """Each supervoxel's most frequent structure index."""
    voters: np.ndarray
    """Some voxels of each supervoxel, to vote with the target's own forest."""


def supervoxel_atlas(
    atlas: Atlas, settings: Settings, options: ForestOptions, level: int
) -> SupervoxelAtlas:
    scale = options.scale(settings, atlas.orientation.grid).coarser(level)

    def train() -> Arrays:
        scan, labels = atlas_scan(atlas, settings, scale.voxel_mm), atlas.labels()
        supervoxels = scale.supervoxels(scan)
        focus = focus_of(labels if options.focused else None, scan.grid, scale.focus_mm)
        return encode(scan, supervoxels, focus, scale, settings.seed).arrays() | {
            "labels": supervoxels.majority(warp_labels(labels, scan.grid, outside=0).voxels),
            "voters": supervoxels.sample(_VOTERS_BACK),
        }

    recipe = scale, options.focused, settings.hounsfield_window, settings.seed
    arrays = atlas.derived("supervoxel-forest", recipe, train)
    return SupervoxelAtlas(Encoding.from_arrays(arrays), arrays["labels"], arrays["voters"])


def voxel_forest(
    atlas: Atlas, settings: Settings, options: ForestOptions, *, regression: bool
) -> tuple[Forest, LabelMap]:
    """A forest for an atlas's labels or its coordinates, and the labels on the forest's grid."""
    scale = options.scale(settings, atlas.orientation.grid)

    def train() -> Arrays:
        scan, labels = atlas_scan(atlas, settings, scale.voxel_mm), atlas.labels()
        focus = focus_of(labels if options.focused else None, scan.grid, scale.focus_mm)
        indices = warp_labels(labels, scan.grid, outside=0).voxels
        forest = train_near(
            focus, scan, None if regression else indices, scale.forest, settings.seed
        )
        return vars(forest) | {"labels": indices}

    sizes = replace(scale, supervoxel_mm=0, compactness=0)
    recipe = sizes, options.focused, settings.hounsfield_window, settings.seed
    arrays = atlas.derived("regression-forest" if regression else "label-forest", recipe, train)
    grid = atlas.orientation.grid.with_spacing(scale.voxel_mm)
    return Forest.from_arrays(arrays), LabelMap(arrays["labels"], grid)
