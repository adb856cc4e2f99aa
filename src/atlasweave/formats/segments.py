"""Named masks, which may overlap, as one label map."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from atlasweave.formats.files import Refusal, listed
from atlasweave.formats.placement import place_labels
from atlasweave.formats.structure_names import name_key, namesakes_among
from atlasweave.image.grid import Box, Grid, bounding_box
from atlasweave.image.volumes import LabelMap, Structure


@dataclass(frozen=True, eq=False)
class Segment:
    structure: Structure
    """Its id is the file's own, or 0."""
    read: Callable[[], tuple[LabelMap, tuple[str, ...]]]
    """The volume that holds it, with notes."""
    value: int | None = None
    """Its value in that volume, if other segments share the volume."""


def overlay(
    name: str, segments: Sequence[Segment], structures: Sequence[Structure], grid: Grid | None
) -> tuple[LabelMap, tuple[Structure, ...], tuple[str, ...]]:
    """Give each segment its namesake's id. Where they overlap, the smaller structure wins."""
    keys, by_key = namesakes_among(structures, [segment.structure for segment in segments])
    parts: dict[Structure, list[tuple[Box, np.ndarray]]] = defaultdict(list)
    notes: list[str] = []
    for segment in segments:
        volume, remarks = segment.read()
        grid = grid or volume.grid
        volume, moves = place_labels(volume, grid, names=(name, "its other masks"))
        notes += remarks + moves
        mask = volume.voxels == segment.value if segment.value else volume.voxels != 0
        masks = parts[by_key[keys[segment.structure.name]]]
        if box := bounding_box(mask):
            masks.append((box, mask[box].copy("K")))
    if grid is None:
        raise Refusal(name, "holds no structures", "Export it again with its segments")
    voxels = np.zeros(grid.shape, np.min_scalar_type(max((s.id for s in parts), default=0)), "F")
    sizes = {s: sum(np.count_nonzero(mask) for _, mask in masks) for s, masks in parts.items()}
    names = {structure.id: structure.name for structure in parts}
    overlaps: Counter[str] = Counter()
    for structure in sorted(parts, key=lambda s: (-sizes[s], name_key(s.name))):
        for box, mask in parts[structure]:
            under = voxels[box][mask]
            under = under[(under != 0) & (under != structure.id)]
            for label, count in zip(*np.unique(under, return_counts=True), strict=True):
                overlaps[f"{structure.name} over {names[label]}"] += int(count)
            voxels[box][mask] = structure.id
    if overlaps:
        pairs = listed([f"{pair} ({count:,} voxels)" for pair, count in overlaps.most_common()])
        notes.append(f"structures overlap, and the smaller one is kept: {pairs}")
    present = tuple(sorted(parts, key=lambda structure: structure.id))
    return LabelMap(voxels, grid), present, tuple(dict.fromkeys(notes))
