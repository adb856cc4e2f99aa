"""A label map, and what it speaks for."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from atlasweave.image.volumes import LabelMap, Structure


@dataclass(frozen=True, eq=False)
class Annotation:
    """It speaks for the structures that occur in it, and for those that are known to be absent.

    About all other structures, and about voxels that were not annotated, it says nothing.
    """

    labels: LabelMap
    """Label values, with 0 for the background."""
    annotated: np.ndarray | None = None
    """A boolean mask of the voxels that were annotated, on the same grid. None stands for all."""
    absent_ids: tuple[int, ...] = ()
    """The structures that were looked for, and are not there."""


def label_values(structures: Sequence[Structure]) -> tuple[int, ...]:
    """The values that indices 1, 2, ... stand for: each structure's id, and then the overlaps."""
    overlaps = {value for structure in structures for value in structure.overlap_values}
    ids = [structure.id for structure in structures]
    return *ids, *sorted(overlaps - set(ids))
