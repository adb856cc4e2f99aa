"""What the forest and match benchmarks share."""

import numpy as np

from atlasweave.formats.scans import LoadedScan
from atlasweave.formats.writing import write_scan
from atlasweave.image.grid import Grid
from atlasweave.image.resample import warp_scan

PEER_VOXEL_MM = 3.0


def dice_by_id(predicted, truth, count=13):
    """Dice of ids 1 to `count`, and NaN for those that the truth lacks."""
    shared, found, true = (
        np.bincount(voxels.ravel(), minlength=count + 1)[1:]
        for voxels in (truth[predicted == truth], predicted, truth)
    )
    return np.where(true > 0, 2 * shared / np.maximum(found + true, 1), np.nan)


def mean_dice(predicted, truth):
    return float(np.nanmean(dice_by_id(predicted, truth)))


def write_for_peer(path, scan, air):
    """Write a scan at 3 mm with air at zero, as centres of mass need. Returns it unshifted."""
    steps = PEER_VOXEL_MM / scan.grid.spacing_mm.clip(max=PEER_VOXEL_MM)
    shape = tuple((scan.grid.shape / steps).astype(int).tolist())
    small = warp_scan(scan, Grid(shape, scan.grid.affine * [*steps, 1]))
    write_scan(path, small.voxels - air, LoadedScan(small))
    return small
