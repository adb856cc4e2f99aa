"""Label maps that were drawn only in part: on some slices, or outside nnU-Net's `ignore` label."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from atlasweave.formats.files import listed
from atlasweave.formats.labels.reading import label_ids
from atlasweave.formats.structures.lists import ignore_id, structures_for
from atlasweave.image.grid import bounding_box
from atlasweave.image.orientation import Orientation
from atlasweave.image.volumes import LabelMap, Structure

_LONE_SHARE = 0.5
"""A lone slice has nothing on either side of at least this share of its labelled voxels."""
_DRAWN_SHARE = 0.95
"""Lone slices in several planes must hold this share of all labelled voxels."""
_SMALLEST_AREA = 20
"""Fewer voxels to a slice are scattered specks."""
_PLANES = "axial", "coronal", "sagittal"


@dataclass(frozen=True, eq=False)
class Drawn:
    labels: LabelMap
    """Without the `ignore` label."""
    annotated: np.ndarray | None = None
    """None stands for all voxels."""
    notes: tuple[str, ...] = ()


def drawn_part(labels: LabelMap, known: Sequence[Structure]) -> Drawn:
    """What a label map speaks for. If `known` has an `ignore` label, only that leaves gaps."""
    if label := ignore_id(known):
        ignored = next(each for each in known if each.id == label).mask_in(labels.voxels)
        if not ignored.any():
            return Drawn(labels)
        return Drawn(LabelMap(labels.voxels * ~ignored, labels.grid), ~ignored)
    orientation = Orientation.of(labels.grid)
    voxels = orientation.turn(labels.voxels)
    if (box := bounding_box(voxels)) is None:
        return Drawn(labels)
    slices = _drawn_slices(voxels[box])
    if not slices:
        return Drawn(labels, notes=_sparse_structures(voxels[box], known))
    annotated, counts = np.zeros(voxels.shape, bool), []
    for axis, indices in slices.items():
        planes, drawn = np.moveaxis(annotated, axis, 0), indices + box[axis].start
        planes[drawn] = True
        if len(drawn) > 1:
            step = int(np.median(np.diff(drawn)))
            planes[: max(drawn[0] - step + 1, 0)] = planes[drawn[-1] + step :] = True
        counts.append(f"{len(drawn)} {_PLANES[axis]}")
    note = (
        f"is drawn on only {' and '.join(counts)} slices, so the slices between them count as "
        "not annotated, and those more than one step beyond them as background"
    )
    return Drawn(labels, orientation.turn_back(annotated), (note,))


def where_annotated(labels: LabelMap, annotated: np.ndarray | None) -> LabelMap:
    """For scoring: background wherever nobody annotated."""
    return labels if annotated is None else LabelMap(labels.voxels * annotated, labels.grid)


def _drawn_slices(voxels: np.ndarray) -> dict[int, np.ndarray]:
    """The slices of each axis that were drawn, if the labels look like separate slices."""
    labelled = voxels > 0
    lone = {axis: found for axis in range(3) if (found := _lone_slices(labelled, axis)).size}
    if sum(map(len, lone.values())) < 2:
        return {}
    covered = np.zeros_like(labelled)
    for axis, indices in lone.items():
        planes = np.moveaxis(voxels, axis, 0)
        used = np.flatnonzero(planes.any(axis=(1, 2)))
        if 2 * len(indices) >= len(used):
            # Two structures that each fit into one thick slice are no sparse drawing.
            first, second = planes[used[:-1]], planes[used[1:]]
            goes_on = ((first == second) & (first > 0))[np.diff(used) > 1].any()
            return {axis: used} if goes_on else {}
        np.moveaxis(covered, axis, 0)[indices] = True
    is_covered = np.count_nonzero(covered & labelled) >= _DRAWN_SHARE * np.count_nonzero(labelled)
    return lone if is_covered and len(lone) > 1 else {}


def _lone_slices(labelled: np.ndarray, axis: int) -> np.ndarray:
    planes = np.moveaxis(labelled, axis, 0)
    # Lines, such as thin vessels or the traces of slices in other planes, are no drawn areas.
    areas = planes[:, 1:, 1:] & planes[:, :-1, 1:] & planes[:, 1:, :-1] & planes[:, :-1, :-1]
    alone = areas.copy()
    alone[1:] &= ~planes[:-1, 1:, 1:]
    alone[:-1] &= ~planes[1:, 1:, 1:]
    sizes, alone_sizes = (np.count_nonzero(each, axis=(1, 2)) for each in (areas, alone))
    return np.flatnonzero((sizes > 0) & (alone_sizes >= _LONE_SHARE * sizes))


def _sparse_structures(voxels: np.ndarray, known: Sequence[Structure]) -> tuple[str, ...]:
    """A warning for structures on separate slices, in a map that has others drawn in full."""
    sparse: set[int] = set()
    for axis in range(3):
        present = defaultdict(list)
        for index, plane in enumerate(np.moveaxis(voxels, axis, 0)):
            for label in label_ids(plane[None]).tolist():
                present[label].append(index)
        sparse |= {
            label
            for label, indices in present.items()
            if len(indices) > 2
            and min(np.diff(indices)) > 1
            and np.count_nonzero(voxels == label) >= _SMALLEST_AREA * len(indices)
        }
    names = listed([each.name for each in structures_for(sorted(sparse), known)])
    note = (
        f"has {names} on separate slices only, unlike its other structures, so the slices between "
        "them count as background"
    )
    return (note,) * bool(sparse)
