"""Label maps in: exact ids from one volume, or named masks laid over one another."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from atlasweave.formats.archives import located
from atlasweave.formats.bids.names import BidsFile
from atlasweave.formats.files import (
    Refusal,
    entries,
    is_dicom,
    listed,
    printable,
    reading,
    stem_of,
    volume_files,
)
from atlasweave.formats.labels.placement import Noted, place_labels
from atlasweave.formats.labels.segments import Segment, overlay
from atlasweave.formats.labels.values import SWAPPED, channel_labels, stored_labels
from atlasweave.formats.readers.stored import Stored, check_extent, slabs_of
from atlasweave.formats.readers.units import SpaceUnits
from atlasweave.formats.scans import DEFAULTS, LoadedScan, ReadOptions, Source, open_volume
from atlasweave.formats.structures.choice import chosen_among, keeping, require_chosen
from atlasweave.formats.structures.label_tables import slicer_segments
from atlasweave.formats.structures.lists import (
    merged_by_name,
    structures_for,
    structures_having,
    without_aliases,
)
from atlasweave.formats.structures.names import namesakes_among, without_case_name
from atlasweave.formats.structures.overlaps import combinations_of
from atlasweave.image.grid import Grid
from atlasweave.image.volumes import LabelMap, Structure
lazy from atlasweave.formats.dicom.labels import dicom_segments

MAX_IDS = 4096


@dataclass(frozen=True, eq=False)
class LoadedLabels:
    labels: LabelMap
    """The user's ids and any values for overlaps, in the smallest unsigned type."""
    structures: tuple[Structure, ...] = ()
    """Those that the file names, under the values that they have in `labels`."""
    notes: tuple[str, ...] = ()
    name: str = "the label map"


@dataclass(frozen=True, eq=False)
class NamedLabels:
    """A numbered label map that is to be matched by the names of its structures."""

    source: Source
    structures: tuple[Structure, ...]


def read_labels(
    source: Source,
    options: ReadOptions = DEFAULTS,
    *,
    on: LoadedScan | None = None,
    known: Sequence[Structure] = (),
) -> LoadedLabels:
    """Read labels, on the grid of the scan `on` if there is one.

    Besides what `read_scan` takes, the source may be a folder with one mask per structure, an
    RTSTRUCT or a DICOM SEG. These and `.seg.nrrd` name their structures, which then get the ids
    of their namesakes among `known`. Overlaps that `known` has no value for get new ones.
    """
    name, segments = _open(source, options, on)
    name = printable(name)
    if isinstance(segments, Stored):
        stored = segments
        found = stored_labels(stored, options.channel, on.source_channels if on else None)
        if not isinstance(found, list):
            labels, moves = _placed(stored, found[0], options, on)
            return _numbered(LoadedLabels(labels, (), found[1] + moves, name), options, known)
        numbered = structures_for([segment.structure.id for segment in found], known)
        segments = [
            Segment(structure, partial(_placed_segment, stored, segment, options, on))
            for structure, segment in zip(numbered, found, strict=True)
        ]
    _check_count(name, len(segments))
    return _named(name, segments, options, on.scan.grid if on else None, known)


def _numbered(
    loaded: LoadedLabels, options: ReadOptions, known: Sequence[Structure]
) -> LoadedLabels:
    if loaded.labels.voxels.max() > MAX_IDS:  # otherwise there cannot be too many
        _check_count(loaded.name, len(label_ids(loaded.labels.voxels)))
    if not options.structures:
        return loaded
    chosen = require_chosen(loaded.name, known, options.structures)
    return replace(loaded, labels=keeping(loaded.labels, combinations_of(chosen)))


def _named(
    name: str,
    segments: Sequence[Segment],
    options: ReadOptions,
    grid: Grid | None,
    known: Sequence[Structure],
) -> LoadedLabels:
    found = without_aliases([segment.structure for segment in segments], known)
    structures = merged_by_name(known, found)
    keys, by_key = namesakes_among(structures, found)
    segments = [
        replace(segment, structure=by_key[keys[structure.name]])
        for segment, structure in zip(segments, found, strict=True)
    ]
    remarks: tuple[str, ...] = ()
    if options.structures:
        chosen, unknown = chosen_among(structures, options.structures)
        remarks = (f"has no structure called {listed(unknown)}",) * bool(unknown)
        if not (segments := [segment for segment in segments if segment.structure in chosen]):
            problem = f"has none of the chosen structures, only {listed([s.name for s in found])}"
            raise Refusal(name, problem, "Add aliases to dataset.json, or leave this case out")
    new_ids = {structure.id for structure in structures} - {structure.id for structure in known}
    labels, named, notes = overlay(name, segments, structures, grid, new_ids)
    _check_count(name, len(combinations_of(named)))
    return LoadedLabels(labels, named, notes + remarks, name)


def named_structures(source: Source) -> list[Structure]:
    """The structures that a source names, from its header alone. An id of 0 stands for none."""
    if isinstance(source, NamedLabels):
        return [Structure(each.id, each.name, each.colour) for each in source.structures]
    _, segments = _open(source, DEFAULTS, None)
    return [] if isinstance(segments, Stored) else [segment.structure for segment in segments]


def label_ids(voxels: np.ndarray) -> np.ndarray:
    """The distinct values other than 0, in order. Only the first voxel of each run is sorted."""
    found = []
    for slab in slabs_of(voxels.T if voxels.flags.c_contiguous else voxels):
        flat = slab.ravel("K")
        found += [flat[:1], np.unique(flat[1:][flat[1:] != flat[:-1]])]
    ids = np.unique(np.concatenate(found))
    return ids[ids != 0]


def structures_in(voxels: np.ndarray, known: Sequence[Structure]) -> tuple[Structure, ...]:
    """The known structures and one for each further value among the voxels, in order of id."""
    structures = structures_having(label_ids(voxels).tolist(), (), known)
    return tuple(sorted(structures, key=lambda structure: structure.id))


def _open(
    source: Source, options: ReadOptions, on: LoadedScan | None
) -> tuple[str, Stored | list[Segment]]:
    if isinstance(source, NamedLabels):
        return _structure_masks(source, options, on)
    path = located(source) if isinstance(source, str | os.PathLike) else None
    if path and path.is_dir() and (masks := volume_files(path)):
        return str(path), _mask_files(masks, options, on)
    if path and (path.is_dir() or is_dicom(path)):
        files = entries(path) if path.is_dir() else [path]
        return str(path), dicom_segments(path, files, on, options.same_grid)
    stored = open_volume(source, options)
    with reading(stored.name, "a Slicer segmentation"):
        described = slicer_segments(stored.tags)
    if not described:
        return stored.name, stored

    @cache
    def layer(index: int) -> Noted:
        # Slicer crops to the segments; a file without an origin has lost its geometry.
        trusted = bool(stored.grid.origin_mm.any()) and not options.same_grid
        labels = channel_labels(stored, min(index, stored.channels - 1))
        return _placed(stored, labels, options, on, trusted=trusted)

    return stored.name, [Segment(s, partial(layer, index), s.id or None) for s, index in described]


def _structure_masks(
    named: NamedLabels, options: ReadOptions, on: LoadedScan | None
) -> tuple[str, list[Segment]]:
    loaded = read_labels(
        named.source, replace(options, structures=()), on=on, known=named.structures
    )
    labels = loaded.labels
    notes = *loaded.notes, "its labels are numbered differently, and were matched by name"

    def read(structure: Structure) -> Noted:
        return LabelMap(structure.mask_in(labels.voxels).view(np.uint8), labels.grid), notes

    return loaded.name, [
        Segment(Structure(each.id, each.name, each.colour), partial(read, each))
        for each in structures_in(labels.voxels, loaded.structures or named.structures)
    ]


def _mask_files(files: list[Path], options: ReadOptions, on: LoadedScan | None) -> list[Segment]:
    def read(file: Path) -> Noted:
        stored = open_volume(file)
        found = stored_labels(stored, options.channel, on.source_channels if on else None)
        if isinstance(found, list) or len(label_ids(found[0].voxels)) > 1:
            fix = "Keep only one binary mask per structure in a case's label folder"
            raise Refusal(file, "has several values, so it is not one structure's mask", fix)
        labels, moves = _placed(stored, found[0], options, on)
        return labels, found[1] + moves

    # BIDS may keep masks among the images.
    masks = [bids for bids in map(BidsFile.of, files) if bids and bids.is_labels]
    names = [mask.entities.get("label", "") for mask in masks]
    if names and all(names) and len(set(names)) == len(names) and all(map(BidsFile.of, files)):
        files = [mask.path for mask in masks]
    else:
        names = without_case_name([stem_of(file) for file in files], _case_names(files[0]))
    return [
        Segment(Structure(0, printable(name)), partial(read, file))
        for name, file in zip(names, files, strict=True)
    ]


def _case_names(mask: Path) -> list[str]:
    """The folders above a mask that stand for a case. Others may be named after the anatomy."""
    return [
        folder.name
        for folder in mask.absolute().parents[:2]
        if re.search(r"\d", folder.name) or re.match("labels|masks", folder.parent.name.lower())
    ]


def _placed_segment(
    stored: Stored, segment: Segment, options: ReadOptions, on: LoadedScan | None
) -> Noted:
    return _placed(stored, segment.read()[0], options, on)


def _placed(
    stored: Stored,
    labels: LabelMap,
    options: ReadOptions,
    on: LoadedScan | None,
    trusted: bool = False,
) -> Noted:
    if on is None:
        check_extent(stored.name, labels.grid)
        return labels, stored.notes
    if isinstance(on.header, SpaceUnits):
        # A viewer that ignores the scan's units saves labels with its numbers, and none of those.
        grids = labels.grid, on.header.to_mm(labels.grid)
        grid = min(grids, key=lambda grid: abs(np.log(grid.voxel_ml / on.scan.grid.voxel_ml)))
        labels = LabelMap(labels.voxels, grid)
    names = printable(stored.name), on.name
    return place_labels(
        labels, on.scan.grid, same_grid=options.same_grid, names=names, trusted=trusted
    )


def _check_count(name: str, count: int) -> None:
    if count > MAX_IDS:
        problem = f"has {count:,} different labels, over the limit of {MAX_IDS:,}"
        raise Refusal(name, problem, f"Merge some. {SWAPPED}")
