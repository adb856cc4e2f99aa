"""Telling CT in Hounsfield units from other scans."""

import numpy as np

from atlasweave.image.intensity import sample_of
from atlasweave.image.volumes import Scan


def is_hounsfield(scan: Scan) -> bool:
    """Whether values look like CT: fat or air well below zero, and tissue or bone near it."""
    low, high = np.percentile(sample_of(scan.voxels), [2, 99.5])
    return bool(-4000 < low < -40 and 0 < high < 4000)
