"""An atlas, cut down to its labels and their surroundings."""

from dataclasses import dataclass

import numpy as np

from atlasweave.image.grid import bounding_box
from atlasweave.image.resample import rescale_scan, warp_labels
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.volumes import UNANNOTATED, ByteImage, LabelMap
from atlasweave.library.atlas import Atlas
from atlasweave.library.settings import Settings


@dataclass(frozen=True, eq=False)
class CroppedAtlas:
    """Bytes and structure indices, at the library's fine voxel size."""

    image: ByteImage
    labels: LabelMap
    original_labels: SoftLabels
    """At the atlas's own voxel size."""
    corners_mm: np.ndarray
    """Of the labels' box."""


def crop_atlas(
    atlas: Atlas, settings: Settings, margin_mm: float, *, soft_tissue: bool = False
) -> CroppedAtlas:
    scan, labels = atlas.scan(), atlas.labels()
    labelled = bounding_box(labels.voxels) or scan.grid.whole
    box = scan.grid.grow(labelled, margin_mm)
    image = fine_image(settings.windowed(scan.crop(box), soft_tissue=soft_tissue), settings)
    soft = SoftLabels.of(labels.crop(box))
    corners_mm = scan.grid.crop(labelled).corners_mm
    fine = soft.resampled(image.grid).labels()
    if atlas.annotated() is not None:
        gaps = warp_labels(atlas.labels(unknown=UNANNOTATED), image.grid).voxels == UNANNOTATED
        fine.voxels[gaps] = UNANNOTATED
    return CroppedAtlas(image, fine, soft, corners_mm)


def fine_image(windowed: ByteImage, settings: Settings) -> ByteImage:
    return rescale_scan(windowed, windowed.grid.coarsened(settings.fine_mm))
