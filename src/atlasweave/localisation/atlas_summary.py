"""The little that is kept in memory of every atlas, to choose among them without their forests."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from atlasweave.alignment.moments import Moments
from atlasweave.image.grid import transform_points
from atlasweave.image.volumes import ByteImage
from atlasweave.library.atlas import Arrays, Atlas
from atlasweave.library.settings import Settings
from atlasweave.localisation.voting import Scale, coarse_scan, focus_of

_PROBES = 1000


@dataclass(frozen=True, eq=False)
class AtlasSummary:
    moments: Moments
    histogram: np.ndarray
    probes_mm: np.ndarray
    """Points spread over the labelled region."""
    probe_values: np.ndarray

    def correlation(self, scan: ByteImage, affine: np.ndarray) -> float:
        """Of the labelled region with where `affine` puts it, marked down if partly out of view."""
        places = transform_points(np.linalg.inv(scan.grid.affine) @ affine, self.probes_mm)
        indices = np.rint(places.T).astype(int, order="C")
        inside = ((indices >= 0) & (indices < np.array(scan.grid.shape)[:, None])).all(axis=0)
        if not inside.any():
            return 0.0
        expected, seen = self.probe_values[inside], scan.voxels[tuple(indices[:, inside])]
        expected, seen = expected - expected.mean(), seen - seen.mean()
        return float(
            expected
            @ seen
            / np.sqrt((expected @ expected) * (seen @ seen) + 1)
            * inside.mean() ** 0.25
        )


def histogram_of(scan: ByteImage) -> np.ndarray:
    """A descriptor of a byte scan that needs no alignment. Compare two by their dot product."""
    counts = np.bincount(scan.voxels.ravel() // 16, minlength=16)[1:] + 1  # air does not count
    return np.sqrt(counts / counts.sum())


@lru_cache(maxsize=512)
def summary_of(atlas: Atlas, settings: Settings) -> AtlasSummary:
    scale, structure_count = Scale.of(settings), len(atlas.structure_ids)

    def draw() -> Arrays:
        scan, labels = coarse_scan(atlas.scan(), settings, scale.voxel_mm), atlas.labels()
        mass = np.cumsum(focus_of(labels, scan.grid, scale.focus_mm) ** 2, dtype=float)
        drawn = np.searchsorted(mass, (np.arange(_PROBES) + 0.5) / _PROBES * mass[-1])
        return vars(Moments.of(labels, structure_count)) | {
            "histogram": histogram_of(scan),
            "probes_mm": scan.grid.to_mm(np.column_stack(np.unravel_index(drawn, scan.grid.shape))),
            "probe_values": scan.voxels.ravel()[drawn].astype(float),
        }

    recipe = scale.voxel_mm, scale.focus_mm, settings.hounsfield_window, structure_count
    arrays = {name: array.copy() for name, array in atlas.derived("summary", recipe, draw).items()}
    moments = Moments(*map(arrays.pop, ("volumes_ml", "centres_mm", "covariances_mm2")))
    return AtlasSummary(moments, **arrays)
