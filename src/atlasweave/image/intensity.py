"""Intensities as bytes, on a scale that scans share."""

import numpy as np

from atlasweave.image.grid import Box, bounding_box
from atlasweave.image.volumes import ByteImage, Volume
from atlasweave.runtime.threads import chunks, thread_map

Window = tuple[float, float]

_SAMPLE_SIZE = 200_000
_SOFT_TISSUE_HU = -150, 250


def sample_of(voxels: np.ndarray) -> np.ndarray:
    """A regular sample of the finite values."""
    stride = max(int((voxels.size / _SAMPLE_SIZE) ** (1 / 3)), 1)
    values = voxels[::stride, ::stride, ::stride]
    return values[np.isfinite(values)]


def measured_box(voxels: np.ndarray) -> Box | None:
    """The smallest box around the finite values, if there are any."""
    faces = (np.moveaxis(voxels, axis, 0)[end] for axis in range(3) for end in (0, -1))
    if all(np.isfinite(face).any() for face in faces):
        return tuple(slice(0, size) for size in voxels.shape)
    return bounding_box(np.isfinite(voxels))


def own_window(voxels: np.ndarray) -> Window:
    """A scan's robust range, which ignores hot voxels and any amount of empty padding."""
    values = sample_of(voxels)
    if not values.size:
        return 0.0, 1.0
    filled = values[values > values.min()]
    low, high = np.percentile(filled if filled.size else values, [1, 99])
    if high <= low:
        low, high = values.min(), values.max()
    return float(low), float(high if high > low else low + 1)


def to_bytes(scan: Volume, window: Window) -> ByteImage:
    """Spread a window over 0 to 255. Voxels that were not measured become 0."""
    low, high = window
    result = np.empty(scan.grid.shape, np.uint8)

    def convert(slab: slice) -> None:
        scaled = (scan.voxels[slab] - np.float32(low)) * np.float32(255 / (high - low))
        result[slab] = np.fmin(np.fmax(scaled + np.float32(0.5), 0), 255)

    thread_map(convert, chunks(len(result), max(2**19 // result[0].size, 1)))
    return ByteImage(result, scan.grid)


def soft_tissue_bytes(scan: Volume, window: Window) -> ByteImage:
    """`to_bytes` for CT, with at least half of the grey levels for the window's soft tissues."""
    low, high = np.clip(_SOFT_TISSUE_HU, *window).tolist()
    if not 0 < 2 * (high - low) < window[1] - window[0]:
        return to_bytes(scan, window)
    gain = (window[1] - window[0]) / (high - low) - 2
    stretched = scan.voxels + np.float32(gain) * scan.voxels.clip(low, high)
    return to_bytes(Volume(stretched, scan.grid), (window[0] + gain * low, window[1] + gain * high))


def matched(scan: ByteImage, reference: ByteImage, samples: np.ndarray) -> ByteImage:
    """Bytes remapped so that their quantiles at the flat indices `samples` are the reference's."""
    if not len(samples):
        return scan
    shares = np.linspace(0, 1, 11) * 0.96 + 0.02
    found, wanted = (
        np.sort(image.voxels.ravel()[samples])[(shares * len(samples)).astype(int)]
        for image in (scan, reference)
    )
    levels = np.interp(np.arange(256), [-1, *found, 256], [reference.voxels.min(), *wanted, 255])
    return ByteImage((levels + 0.5).astype(np.uint8).take(scan.voxels), scan.grid)
