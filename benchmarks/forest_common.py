"""What the forest and match benchmarks share."""

import json
import os
import subprocess

import numpy as np

from atlasweave.formats.scans import LoadedScan
from atlasweave.formats.writing import write_scan
from atlasweave.image.grid import Grid
from atlasweave.image.resample import warp_scan

PEER_VOXEL_MM = 3.0

_ANTS = """
import json, sys, time, ants
moving, fixed = map(ants.image_read, sys.argv[1:3])
start = time.process_time()
found = ants.registration(fixed, moving, sys.argv[3], outprefix=sys.argv[4])
print(json.dumps([time.process_time() - start, found["fwdtransforms"]]))
"""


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


def ants_run(python, source, target, kind, folder):
    """ANTsPy's default registration of a kind, on one thread: CPU seconds and transform files."""
    environment = os.environ | {
        "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": "1",
        "ANTS_RANDOM_SEED": "1",
    }
    command = [python, "-c", _ANTS, source, target, kind, folder / "ants-"]
    done = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(done.stdout.splitlines()[-1])
