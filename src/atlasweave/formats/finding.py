"""The scans among files and folders, each under a name of its own."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import Path

import numpy as np

from atlasweave.formats.archives import ZIP, is_zipped, located
from atlasweave.formats.bids.images import channel_files, is_bids, kinds_in, scans_in
from atlasweave.formats.bids.names import BidsFile
from atlasweave.formats.files import (
    Refusal,
    entries,
    folded,
    is_dicom,
    listed,
    log_warning,
    name_of,
    portable,
    report_other_images,
    require_existing,
    volume_files,
)
from atlasweave.formats.scans import (
    DEFAULTS,
    FORMATS_HINT,
    MAX_CHANNELS,
    ReadOptions,
    count_channels,
    open_volume,
)
from atlasweave.image.grid import Grid
lazy from atlasweave.formats.dicom.files import holds_images


@dataclass(frozen=True)
class ScanSource:
    name: str
    """Safe as a file name, and unique among the scans that were found together."""
    path: Path


def find_scans(
    paths: Iterable[str | os.PathLike], options: ReadOptions = DEFAULTS
) -> list[ScanSource]:
    """The scans among files, DICOM series, folders of either and BIDS folders, each named once.

    For a library of several `options.channels`, one file of each scan stands for it.
    """
    found: dict[Path, ScanSource] = {}
    for path in map(require_existing, map(located, paths)):
        scans = (
            scans_in_folder(path, options) if path.is_dir() else [ScanSource(name_of(path), path)]
        )
        if len(options.channels) < 2:
            scans = _one_channel(scans, options.channel)
        for scan in scans:
            found.setdefault(scan.path.absolute(), scan)
    scans = list(found.values())
    return named_apart(_joined_channels(scans, options) if len(options.channels) > 1 else scans)


def scans_in_folder(folder: Path, options: ReadOptions) -> list[ScanSource]:
    """Its volume files and DICOM series, with an entry for each numbered channel."""
    if is_bids(folder):
        files, series = scans_in(folder, options.series, options.channels), []
    else:
        report_other_images(folder)
        files, series = volume_files(folder), list(series_below(folder))
    if not (files or series):
        problem = "holds no scans (its subfolders are searched only for DICOM)"
        raise Refusal(folder, problem, f"{FORMATS_HINT}, or the folder that holds the scans")
    return [ScanSource(name_of(file), file) for file in files] + series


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


def _one_channel(scans: list[ScanSource], choice: int | None) -> list[ScanSource]:
    """Of each scan's numbered channels, only the chosen one. Without a choice they are refused."""
    numbered: dict[str, dict[int, Path]] = defaultdict(dict)
    for scan in scans:
        case, number = split_channel(scan.name)
        if number is not None:
            numbered[case][number] = scan.path
    groups = [group for group in numbered.values() if max(group) < MAX_CHANNELS]
    channels = [group for group in groups if _are_channels(group, choice)]
    if channels and not any(choice in group for group in channels):
        first = channels[0]
        problem = f"{listed([path.name for path in first.values()])} look like channels of one scan"
        fix = "Pick one with --channel or, if they are separate scans, name each file"
        raise Refusal(first[0].parent, problem, fix)
    if not channels:
        return scans
    groups = [group for group in groups if all(count_channels(p) < 2 for p in group.values())]
    if lacking := [p.name for group in groups if choice not in group for p in group.values()]:
        log_warning(f"Skipped {listed(lacking)}, for lack of a channel {choice}.")
    dropped = {path for group in groups for number, path in group.items() if number != choice}
    return [scan for scan in scans if scan.path not in dropped]


def _are_channels(group: dict[int, Path], choice: int | None) -> bool:
    """Numbered 3D images from 0. Unless one was asked for, only a shared grid shows it."""
    if len(group) < 2 or max(group) >= len(group):
        return False
    try:
        first, *others = volumes = [open_volume(path) for path in group.values()]
    except Refusal:  # reported when that scan's turn comes
        return choice is not None
    return all(volume.channels == 1 for volume in volumes) and (
        choice is not None or all(_share_a_grid(first.grid, other.grid) for other in others)
    )


def _share_a_grid(first: Grid, second: Grid) -> bool:
    return first.shape == second.shape and np.allclose(first.affine, second.affine, atol=1e-3)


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
