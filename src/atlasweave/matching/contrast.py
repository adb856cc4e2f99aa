"""How two scans' intensities are made comparable."""

import numpy as np

from atlasweave.image.filters import gaussian
from atlasweave.image.intensity import Window, own_window, sample_of, to_bytes
from atlasweave.image.modality import is_hounsfield
from atlasweave.image.volumes import ByteImage, LabelMap, Scan, Volume
from atlasweave.library.settings import Settings
from atlasweave.runtime.threads import thread_map

_SOFT_TISSUE = -150.0, 250.0
_AIR_HU, _BONE_HU = -1000.0, 1250.0
_SLOPES = 0.35, 1.0, 0.07
"""Grey levels for each HU below, in and above the window, relative to each other."""


def hounsfield_window(scans: list[Scan], source_labels: LabelMap | None = None) -> Window | None:
    """If all are CT: soft tissue and what is labelled in the first, as far as none is clipped."""
    if not all(map(is_hounsfield, scans)):
        return None
    low, high = _SOFT_TISSUE
    if source_labels is not None:
        values = scans[0].voxels[source_labels.voxels > 0]
        if (values := values[np.isfinite(values)]).size:
            darkest, brightest = np.percentile(values, [10, 90]).tolist()
            low, high = min(low, darkest), max(high, brightest)
    least, most = _shared_range(scans)
    return max(low, least), min(high, most)


def detailed_bytes(scans: list[Scan], settings: list[Settings]) -> list[ByteImage]:
    """For CT, lung and bone are compressed rather than cut off, so that they can be aligned too."""
    sides = list(zip(scans, settings, strict=True))
    cts = [scan for scan, windowing in sides if windowing.hounsfield_window]

    def convert(side: tuple[Scan, Settings]) -> ByteImage:
        scan, windowing = side
        window = windowing.hounsfield_window
        return (
            _compressed(scan, window, _shared_range(cts))
            if window
            else windowing.windowed(scan, evenly=True)
        )

    return thread_map(convert, sides)


def _compressed(scan: Scan, window: Window, limits: Window) -> ByteImage:
    least, most = max(limits[0], _AIR_HU), min(limits[1], _BONE_HU)
    knots = [min(least, window[0]), *window, max(most, window[1])]
    levels = np.cumsum([0, *np.diff(knots) * _SLOPES])
    steps = np.arange(int(knots[0]), int(knots[-1]) + 1)
    table = np.rint(np.interp(steps, knots, 255 * levels / max(levels[-1], 1))).astype(np.uint8)
    voxels = np.empty(scan.grid.shape, np.uint8)
    for plane, values in zip(voxels, scan.voxels, strict=True):
        plane[:] = table.take(np.fmax(values - np.float32(steps[0]), 0).astype(int), mode="clip")
    return ByteImage(voxels, scan.grid)


def edge_strength(image: ByteImage) -> ByteImage:
    """What scans of different contrast have in common. The voxels must be cubes."""
    voxels = np.pad(gaussian(image.voxels, 0.6), 1, mode="edge")
    strength = np.sqrt(np.linalg.norm(np.gradient(voxels), axis=0)[1:-1, 1:-1, 1:-1])
    return to_bytes(Volume(strength, image.grid), own_window(strength))


def _shared_range(scans: list[Scan]) -> Window:
    samples = [sample_of(scan.voxels) for scan in scans]
    return max(float(s.min()) for s in samples), min(float(s.max()) for s in samples)
