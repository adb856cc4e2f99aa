"""Scans in: from any format or from memory, to float32 on the source's own grid."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from atlasweave.formats.archives import ZIP, is_zipped, located
from atlasweave.formats.bids.images import channel_files, is_bids, kinds_in, scans_in
from atlasweave.formats.bids.names import BidsFile
from atlasweave.formats.files import (
    MINC_ENDINGS,
    NIBABEL_ENDINGS,
    UNREAD_ENDINGS,
    VOLUME_ENDINGS,
    Refusal,
    ending_of,
    entries,
    folded,
    is_dicom,
    listed,
    name_of,
    portable,
    printable,
    reading,
    report_other_images,
    volume_files,
)
from atlasweave.formats.readers.stored import Stored, check_extent, not_grey, open_array, shape_text
from atlasweave.image.grid import Grid
from atlasweave.image.volumes import Scan
lazy from atlasweave.formats.dicom.files import holds_images
lazy from atlasweave.formats.dicom.series import open_series
lazy from atlasweave.formats.readers.itk import open_itk_file, open_itk_image
lazy from atlasweave.formats.readers.nifti import open_nibabel

Source = Any
"""A path, a DICOM series folder, a nibabel or SimpleITK image, or (array, RAS mm affine)."""

_FORMATS = "Give a NIfTI, NRRD, MHA, MGZ, MINC or TIFF file, or a DICOM series folder"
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


@dataclass(frozen=True)
class ScanSource:
    name: str
    """Safe as a file name, and unique among the scans that were found together."""
    path: Path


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
    path = located(source)
    if not path.exists():
        raise Refusal(path, "no such file or folder", "Check the path")
    if path.is_dir() or is_dicom(path):
        return open_series(path, options.series, options.channel)
    if is_zipped(path):
        raise Refusal(path, "only DICOM is read from a zip file", "Unzip it")
    ending = ending_of(path)
    if ending in UNREAD_ENDINGS:
        raise Refusal(path, f"{ending} files are not read", "Convert it to NIfTI or NRRD")
    if ending not in VOLUME_ENDINGS:
        raise Refusal(path, "not an image in a known format", _FORMATS)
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


def find_scans(
    paths: Iterable[str | os.PathLike], options: ReadOptions = DEFAULTS
) -> list[ScanSource]:
    """The scans among files, DICOM series, folders of either and BIDS folders, each named once.

    For a library of several `options.channels`, one file of each scan stands for it.
    """
    found: dict[Path, ScanSource] = {}
    for path in map(located, paths):
        if not path.exists():
            raise Refusal(path, "no such file or folder", "Check the path")
        if path.is_dir() and is_bids(path):
            files = scans_in(path, options.series, options.channels)
            scans = [ScanSource(name_of(file), file) for file in files]
        elif path.is_dir():
            report_other_images(path)
            files = volume_files(path)
            files = files if len(options.channels) > 1 else _one_channel(files, options)
            scans = [ScanSource(name_of(file), file) for file in files] + list(series_below(path))
        else:
            scans = [ScanSource(name_of(path), path)]
        if not scans:
            problem = "holds no scans (its subfolders are searched only for DICOM)"
            raise Refusal(path, problem, f"{_FORMATS}, or the folder that holds the scans")
        for scan in scans:
            found.setdefault(scan.path.absolute(), scan)
    scans = list(found.values())
    return named_apart(_joined_channels(scans, options) if len(options.channels) > 1 else scans)


def _joined_channels(scans: list[ScanSource], options: ReadOptions) -> list[ScanSource]:
    """One entry for all files of a scan. `x_0000` and `x_0001` are called `x`."""
    kinds, joined = kinds_in(options.series) or options.channels, dict[Path, ScanSource]()
    for scan in scans:
        (name, number), path = split_channel(scan.name), scan.path.absolute()
        if number is not None and count_channels(path) > 1:
            name, number = scan.name, None
        if number is None and (file := BidsFile.of(path)) and any(map(file.is_kind, kinds[1:])):
            with suppress(Refusal):  # reported when that scan's turn comes
                (path,) = channel_files(file, kinds[:1])
                name = name_of(path)
        key = path if number is None else path.with_name(f"{name}_")
        joined.setdefault(key, ScanSource(name, path))
    return list(joined.values())


def series_below(top: Path) -> Iterator[ScanSource]:
    """Every folder of DICOM images, named by its path below `top`."""
    for folder in folders_below(top):
        try:
            is_scan = any(map(is_dicom, entries(folder))) and holds_images(folder)
        except Refusal:
            if not is_zipped(folder):
                raise
            is_scan = True  # reported when that scan's turn comes
        if is_scan:
            yield ScanSource(name_below(top, folder), folder)


def folders_below(top: Path) -> Iterator[Path]:
    """It, and all folders and zip files below it, less zip files that were unpacked beside them."""
    pending, seen = [top], set()
    while pending:
        folder = pending.pop()
        if folder.resolve() in seen:  # a link back up
            continue
        seen.add(folder.resolve())
        yield folder
        try:
            contents = entries(folder)
        except Refusal:  # whoever takes the folder finds that too
            continue
        inner = [located(path) if path.suffix.lower() == ZIP else path for path in contents]
        pending += [
            path
            for path in reversed(inner)
            if path.is_dir() and not (path.suffix.lower() == ZIP and path.with_suffix("").is_dir())
        ]


def name_below(top: Path, folder: Path) -> str:
    """A zip file counts as the folder that it would unpack to."""
    parts: list[str] = []
    for before, part in pairwise((top.name, *folder.relative_to(top).parts)):
        if before.lower() != part.lower() + ZIP:
            parts.append(re.sub(r"(?i)\.zip$", "", part))
    return portable("_".join(parts)) or name_of(top)


def named_apart(scans: list[ScanSource]) -> list[ScanSource]:
    """Tell equal names apart by their folders or, within one folder, by a number."""
    namesakes = defaultdict(list)
    for scan in scans:
        namesakes[folded(scan.name)].append(scan.path.absolute().parent)
    taken = {name for name, folders in namesakes.items() if len(folders) == 1}
    result = []
    for scan in scans:
        name, folders = scan.name, namesakes[folded(scan.name)]
        if len(folders) > 1:
            shared = _shared_depth(folders)
            parents = scan.path.absolute().parent.parts[shared:]
            parts = [re.sub(r"[:\\/]|^\.", "", part) for part in parents if part != ".."]
            name = stem = portable("_".join([*parts, name]))
            number = 1
            while folded(name) in taken:
                number += 1
                name = f"{stem}_{number}"
            taken.add(folded(name))
        result.append(ScanSource(name, scan.path))
    return result


def _shared_depth(folders: list[Path]) -> int:
    levels = zip(*(folder.parts for folder in folders), strict=False)
    return len(list(takewhile(lambda names: len(set(names)) == 1, levels)))


def split_channel(name: str) -> tuple[str, int | None]:
    """nnU-Net's `case_0001` is channel 1 of `case`."""
    match = re.fullmatch(r"(.+)_(\d{4})", name)
    return (match[1], int(match[2])) if match else (name, None)


def _one_channel(files: list[Path], options: ReadOptions) -> list[Path]:
    """Numbered files are one scan's channels only if they are few, from 0, and share a grid."""
    groups: dict[str, dict[int, Path]] = defaultdict(dict)
    for file in files:
        case, channel = split_channel(name_of(file))
        if channel is not None:
            groups[case][channel] = file
    dropped: set[Path] = set()
    for group in groups.values():
        if 1 < len(group) < 10 and max(group) == len(group) - 1 and _share_a_grid(group.values()):
            if options.channel not in group:
                names = listed([file.name for file in group.values()])
                fix = "Pick one with --channel or, if they are separate scans, name each file"
                raise Refusal(group[0].parent, f"{names} look like channels of one scan", fix)
            dropped |= {file for channel, file in group.items() if channel != options.channel}
    return [file for file in files if file not in dropped]


def _share_a_grid(files: Iterable[Path]) -> bool:
    try:
        first, *others = (open_volume(file).grid for file in files)
    except Refusal:  # reported when that scan's turn comes
        return False
    return all(g.shape == first.shape and np.allclose(g.affine, first.affine) for g in others)
