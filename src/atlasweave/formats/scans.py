"""Scans in: from any format or from memory, to float32 on the source's own grid."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from atlasweave.formats.archives import is_zipped, located
from atlasweave.formats.files import (
    MINC_ENDINGS,
    NIBABEL_ENDINGS,
    UNREAD_ENDINGS,
    VOLUME_ENDINGS,
    Refusal,
    ending_of,
    is_dicom,
    printable,
    reading,
    require_existing,
)
from atlasweave.formats.readers.stored import Stored, check_extent, not_grey, open_array, shape_text
from atlasweave.image.grid import Grid
from atlasweave.image.volumes import Scan
lazy from atlasweave.formats.dicom.series import open_series
lazy from atlasweave.formats.readers.itk import open_itk_file, open_itk_image
lazy from atlasweave.formats.readers.nifti import open_nibabel

Source = Any
"""A path, a DICOM series folder, a nibabel or SimpleITK image, or (array, RAS mm affine)."""

MAX_CHANNELS = 9
"""More are taken for time points or diffusion directions."""
FORMATS_HINT = "Give a NIfTI, NRRD, MHA, MGZ, MINC or TIFF file, or a DICOM series folder"
_LARGEST_OFFSET = 256
"""In ranges of a scan's values. Further from 0, float32 keeps under 16 bits of their contrast."""


@dataclass(frozen=True)
class ReadOptions:
    channel: int | None = None
    """Which channel or time point to read where there are several, from 0."""
    series: str | None = None
    """Which DICOM series to read where a folder has several: its number or UID.

    For BIDS, the suffix of each channel, with commas between them.
    """
    same_grid: bool = False
    """Labels of their scan's shape lie on its grid, whatever their header says."""
    structures: tuple[str, ...] = ()
    """The names or ids of the only structures to read. By default, all are."""
    channels: tuple[str, ...] = ()
    """Those that a library or a data set has: each one's name, which may be empty."""


DEFAULTS = ReadOptions()


@dataclass(frozen=True, eq=False)
class LoadedScan:
    scan: Scan
    notes: tuple[str, ...] = ()
    """What the user should hear of, without the file's name."""
    name: str = "the scan"
    """The source as messages name it."""
    header: Any = None
    """What writing on the same geometry needs: NIfTI's forms, NRRD's units or DICOM's slices."""
    source_channels: int = 1
    """How many channels or time points the source has."""


def open_volume(source: Source, options: ReadOptions = DEFAULTS) -> Stored:
    """Read a header. Each format's library is imported only when it is needed."""
    if isinstance(source, tuple) and len(source) == 2:
        return open_array(np.asarray(source[0]), np.asarray(source[1]))
    if hasattr(source, "dataobj"):
        return open_nibabel(source)
    if hasattr(source, "GetDirection"):
        return open_itk_image(source)
    if not isinstance(source, str | os.PathLike):
        fix = "Pass a path, a nibabel or SimpleITK image, or (array, affine)"
        raise Refusal(f"the {type(source).__name__}", "has no geometry", fix)
    path = require_existing(located(source))
    if path.is_dir() or is_dicom(path):
        return open_series(path, options.series, options.channel)
    if is_zipped(path):
        raise Refusal(path, "only DICOM is read from a zip file", "Unzip it")
    ending = ending_of(path)
    if ending in UNREAD_ENDINGS:
        raise Refusal(path, f"{ending} files are not read", "Convert it to NIfTI or NRRD")
    if ending not in VOLUME_ENDINGS:
        raise Refusal(path, "not an image in a known format", FORMATS_HINT)
    if ending in NIBABEL_ENDINGS or (ending in MINC_ENDINGS and not _is_hdf5(path)):
        return open_nibabel(path)
    return open_itk_file(path)


def count_channels(path: Path) -> int:
    """From the header. A file that cannot be read has 0, and is refused when its turn comes."""
    with suppress(Refusal):
        return open_volume(path).channels
    return 0


def _is_hdf5(path: Path) -> bool:
    """MINC 2 is, and only ITK reads it. MINC 1 is not, and only nibabel reads it."""
    with reading(path, "a file"), path.open("rb") as file:
        return file.read(4) == b"\x89HDF"


def read_scan(source: Source, options: ReadOptions = DEFAULTS) -> LoadedScan:
    """Read intensities as float32, with NaN for what is not finite. The source is not changed."""
    return read_stored(open_volume(source, options), options)


def read_stored(stored: Stored, options: ReadOptions) -> LoadedScan:
    name, shape = printable(stored.name), stored.grid.shape
    check_extent(name, stored.grid)
    if stored.is_colour:
        raise not_grey(name)
    if min(shape) < 2:
        problem = f"is a single slice ({shape_text(shape)})"
        raise Refusal(name, problem, "Give the whole 3D scan, or for DICOM its folder")
    channel = stored.channel(options.channel)
    notes = stored.notes
    with reading(name, "an image"), np.errstate(over="ignore"):
        voxels = np.empty(shape, np.float32, order="F")
        missing, low, high = _fill(voxels, stored.slabs(channel))
        if _LARGEST_OFFSET * (high - low) < abs(low):
            offset = min(map(_lowest, stored.slabs(channel)))
            shifted = (np.subtract(slab, offset, dtype=float) for slab in stored.slabs(channel))
            missing, low, high = _fill(voxels, shifted)
            notes += (f"its values lie far from 0, so the lowest, {offset:.10g}, is subtracted",)
    if not low < high:
        raise Refusal(name, "has the same value everywhere", "Check the export that made it")
    if missing and not stored.marks_outside:
        notes += (f"{missing:,} NaN or infinite voxels are treated as outside the scan",)
    scan = Scan(voxels, stored.grid, stored.modality)
    return LoadedScan(scan, notes, name, stored.header, stored.channels)


def read_geometry(source: Source, options: ReadOptions = DEFAULTS) -> LoadedScan:
    """A blank stand-in for a scan, to read its labels onto."""
    stored = open_volume(source, options)
    check_extent(stored.name, stored.grid)
    return LoadedScan(blank_scan(stored.grid), (), stored.name, stored.header, stored.channels)


def blank_scan(grid: Grid) -> Scan:
    return Scan(np.broadcast_to(np.float32(0), grid.shape), grid)


def _fill(voxels: np.ndarray, slabs: Iterable[np.ndarray]) -> tuple[int, float, float]:
    """Returns how many voxels are not finite, and the lowest and highest of the others."""
    start, missing, low, high = 0, 0, np.nan, np.nan
    for slab in slabs:
        part = voxels[:, :, start : start + slab.shape[2]]
        part[...] = slab
        start += slab.shape[2]
        if slab.dtype.kind == "f" and (unknown := ~np.isfinite(part)).any():
            part[unknown] = np.nan
            missing += int(np.count_nonzero(unknown))
        low = np.fmin(low, np.fmin.reduce(part, axis=None))
        high = np.fmax(high, np.fmax.reduce(part, axis=None))
    return missing, float(low), float(high)


def _lowest(slab: np.ndarray) -> float:
    return float(np.min(slab.astype(float), where=np.isfinite(slab), initial=np.inf))
