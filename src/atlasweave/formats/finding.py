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
    name_of,
    portable,
    report_other_images,
    require_existing,
    volume_files,
)
from atlasweave.formats.scans import (
    DEFAULTS,
    FORMATS_HINT,
    ReadOptions,
    count_channels,
    open_volume,
)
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
            raise Refusal(path, problem, f"{FORMATS_HINT}, or the folder that holds the scans")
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
