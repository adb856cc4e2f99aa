"""Named masks, which may overlap, as one label map."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from atlasweave.formats.files import Refusal
from atlasweave.formats.labels.placement import Noted, place_labels
from atlasweave.formats.readers.stored import slab_spans
from atlasweave.formats.structures.overlaps import (
    Combination,
    values_by_combination,
    with_combinations,
)
from atlasweave.image.grid import Grid, bounding_box
from atlasweave.image.volumes import UNANNOTATED, LabelMap, Structure


@dataclass(frozen=True, eq=False)
class Segment:
    structure: Structure
    """Its id is the file's own, or 0."""
    read: Callable[[], Noted]
    """The volume that holds it, with notes."""
    value: int | None = None
    """Its value in that volume, if other segments share the volume."""


def overlay(
    name: str,
    segments: Sequence[Segment],
    structures: Sequence[Structure],
    grid: Grid | None,
    new_ids: Collection[int] = (),
) -> tuple[LabelMap, tuple[Structure, ...], tuple[str, ...]]:
    """One label map of segments that have their ids among `structures`, and stay whole in it.

    Also returns the segments' structures, `with_combinations` of this map, and notes.
    """
    codes: dict[Combination, int] = {frozenset(): 0}
    sizes: Counter[Combination] = Counter()
    notes: list[str] = []
    coded = None
    for segment in segments:
        volume, remarks = segment.read()
        grid = grid or volume.grid
        volume, moves = place_labels(volume, grid, names=(name, "its other masks"))
        notes += remarks + moves
        coded = np.zeros(grid.shape, np.uint16, "F") if coded is None else coded
        mask = volume.voxels == segment.value if segment.value else volume.voxels != 0
        if box := bounding_box(mask):
            inside, part = mask[box].T, coded[box].T
            part[inside] = _extended(name, part[inside], segment.structure.id, codes, sizes)
    if grid is None or coded is None:
        raise Refusal(name, "holds no structures", "Export it again with its segments")
    del sizes[frozenset()]
    structures = with_combinations(structures, +sizes, new_ids)
    values = values_by_combination(structures)
    table = np.array([values[ids] if sizes[ids] else 0 for ids in codes])
    table = table.astype(np.min_scalar_type(table.max()))
    voxels = np.empty(grid.shape, table.dtype, "F")
    for span in slab_spans(grid.shape):
        voxels[:, :, span] = table[coded[:, :, span].T].T
    present = {segment.structure.id for segment in segments}
    named = tuple(structure for structure in structures if structure.id in present)
    return LabelMap(voxels, grid), named, tuple(dict.fromkeys(notes))


def _extended(
    name: str,
    under: np.ndarray,
    label: int,
    codes: dict[Combination, int],
    sizes: Counter[Combination],
) -> np.ndarray:
    """The codes of some voxels once they belong to `label` too. Updates `codes` and `sizes`."""
    combinations, counts = list(codes), np.bincount(under)
    table = np.zeros(len(counts), np.uint16)
    for code in np.flatnonzero(counts).tolist():
        if len(codes) >= UNANNOTATED:
            problem = "its structures overlap in too many different ways"
            raise Refusal(name, problem, "Choose fewer with --structure")
        extended = combinations[code] | {label}
        table[code] = codes.setdefault(extended, len(codes))
        sizes[combinations[code]] -= int(counts[code])
        sizes[extended] += int(counts[code])
    return table[under]
