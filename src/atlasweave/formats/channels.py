"""A scan with all its channels, from one 4D file or from a file for each."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
lazy from scipy.ndimage import gaussian_filter

from atlasweave.formats.bids.images import channel_files, is_a_suffix, kinds_in
from atlasweave.formats.bids.names import BidsFile
from atlasweave.formats.files import VOLUME_ENDINGS, Refusal, ending_of, listed, stem_of
from atlasweave.formats.finding import split_channel
from atlasweave.formats.scans import (
    MAX_CHANNELS,
    LoadedScan,
    ReadOptions,
    Source,
    open_volume,
    read_stored,
)
from atlasweave.image.grid import Grid
from atlasweave.image.orientation import Orientation
from atlasweave.image.volumes import LabelMap, Scan, Volume
lazy from atlasweave.alignment.rigid import motion_between
lazy from atlasweave.image.resample import Warp, warp_labels, warp_scan

_LEAST_SHARED_VIEW = 0.05


class TimeSeries(Refusal):
    """A 4D scan, for a library of one channel. `read_frames` reads it."""


def read_channels(source: Source, options: ReadOptions) -> LoadedScan:
    """The `options.channels` of a scan or, if none are stated, all that its source holds.

    Where each channel has a file, any one of them stands for the scan.
    """
    stored, names = open_volume(source, options), options.channels
    if options.channel is not None and len(names) > 1:
        problem = f"--channel picks one channel, but the library has {len(names)}"
        raise Refusal(stored.name, problem, "Leave it out, or build the library with --channel")
    is_whole = len(names) == stored.channels or (not names and stored.channels <= MAX_CHANNELS)
    if options.channel is None and is_whole:
        picks = [replace(options, channel=n) for n in range(stored.channels)]
        first, *further = (read_stored(stored, pick) for pick in picks)
    elif len(names) > 1:
        files = _files_of(source, stored.name, stored.channels, options)
        first, *further = (read_stored(open_volume(file, options), options) for file in files)
        further = [_moved_onto(first, channel, options.same_grid) for channel in further]
    elif names and options.channel is None and not stored.is_colour:
        problem = f"holds {stored.channels} channels or time points"
        raise TimeSeries(
            stored.name, problem, f"Pick one with --channel 0 to {stored.channels - 1}"
        )
    else:
        first, further = read_stored(stored, options), []
    channels = tuple(channel.scan.voxels for channel in further)
    scan = replace(first.scan, further_channels=channels, channel_names=names * any(names))
    notes = [note for loaded in (first, *further) for note in loaded.notes]
    notes += _other_kind(Path(first.name), options)
    return replace(first, scan=scan, notes=tuple(dict.fromkeys(notes)))


def _other_kind(path: Path, options: ReadOptions) -> list[str]:
    """A BIDS file that was given by itself is labelled whatever its suffix."""
    file, kind = BidsFile.of(path), next(iter(options.channels), "")
    if (
        file
        and is_a_suffix(file.suffix)
        and is_a_suffix(kind)
        and not file.is_kind(kind.rpartition("_")[2])
    ):
        return [f"it is {file.suffix}, but the library's atlases are {kind}"]
    return []


def _files_of(source: Source, name: str, count: int, options: ReadOptions) -> list[Path]:
    wanted = len(options.channels)
    files = []
    if isinstance(source, str | os.PathLike) and count == 1:
        path = source if isinstance(source, Path) else Path(source)
        kinds = kinds_in(options.series) or options.channels
        if split_channel(stem_of(path))[1] is not None:
            files = numbered_files(path)
        elif (file := BidsFile.of(path)) and all(kinds):
            files = channel_files(file, kinds)
    if len(files) != wanted:
        described = f" ({listed(list(options.channels))})" * all(options.channels)
        found = len(files) or count
        problem = f"has {found} channel{'s' * (found > 1)}, but the library {wanted}{described}"
        fix = (
            f"Give them as one 4D image, as files that end in _0000 to _{wanted - 1:04}, or in BIDS"
        )
        raise Refusal(name, problem, fix)
    return files


def numbered_files(path: Path) -> list[Path]:
    """`x_0000`, `x_0001` and so on, up to the first that is missing."""
    case, files = split_channel(stem_of(path))[0], []
    endings = path.name[len(stem_of(path)) :], *VOLUME_ENDINGS[: None if ending_of(path) else 0]
    for number in range(MAX_CHANNELS + 1):
        candidates = (path.with_name(f"{case}_{number:04}{ending}") for ending in endings)
        if not (file := next(filter(Path.exists, candidates), None)):
            break
        files.append(file)
    return files


def _moved_onto(first: LoadedScan, channel: LoadedScan, same_grid: bool) -> LoadedScan:
    """A channel on the first one's grid: placed by its header, and aligned if the patient moved."""
    grid, scan, name = first.scan.grid, channel.scan, Path(channel.name).name
    if same_grid and scan.grid.shape == grid.shape:
        return channel
    notes = tuple(f"{name}: {note}" for note in channel.notes)
    motion = motion_between(_canonical(first.scan), _canonical(scan))
    if motion:
        notes += (f"{name} lay {motion[1]:.1f} mm off the first channel, and was aligned to it",)
    elif scan.grid.shape == grid.shape and np.allclose(scan.grid.affine, grid.affine, atol=1e-3):
        return replace(channel, notes=notes)
    warp = Warp(motion[0]) if motion else None
    view = LabelMap(np.ones(scan.grid.shape, np.uint8), scan.grid)
    seen = warp_labels(view, grid, warp, outside=0).voxels.view(bool)
    if seen.sum() * grid.voxel_ml < _LEAST_SHARED_VIEW * min(map(_volume_ml, (grid, scan.grid))):
        fix = "Check their headers or, if they match voxel for voxel, pass --same-grid"
        raise Refusal(channel.name, f"lies outside its first channel, {first.name}", fix)
    voxels = warp_scan(_without_aliasing(scan, grid), grid, warp).voxels
    voxels[~seen] = np.nan
    return replace(channel, scan=Scan(voxels, grid), notes=notes)


def _canonical(scan: Scan) -> Volume:
    """Reordered but not moved, so that the file's axis order cannot change the alignment."""
    order = Orientation.of(scan.grid).order
    return Volume(order.voxels(scan.voxels), order.reindexed(scan.grid))


def _volume_ml(grid: Grid) -> float:
    return grid.voxel_ml * float(np.prod(grid.shape))


def _without_aliasing(scan: Scan, grid: Grid) -> Volume:
    """Smoothed along the axes on which `grid` is much coarser."""
    ratios = np.abs((scan.grid.inverse @ grid.affine)[:3, :3]).max(axis=1)
    sigmas = np.where(ratios > 1.5, (ratios - 1) / 2, 0)
    return Volume(gaussian_filter(scan.voxels, sigmas) if sigmas.any() else scan.voxels, scan.grid)
