"""A scan to label, in canonical orientation."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from atlasweave.image.orientation import Orientation
from atlasweave.image.volumes import LabelMap, Scan


@dataclass(frozen=True, eq=False)
class Target:
    """A scan to label, with any help that the user gave. All of it is in canonical orientation."""

    scan: Scan
    orientation: Orientation
    rough_labels: LabelMap | None = None
    """Structure indices to start from."""
    landmarks_mm: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, scan: Scan) -> Target:
        orientation = Orientation.of(scan.grid)
        first, *further = map(orientation.turn, scan.channels)
        return cls(Scan(first, orientation.grid, scan.modality, tuple(further)), orientation)
