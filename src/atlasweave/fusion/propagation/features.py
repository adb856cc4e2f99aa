"""What voxels near a structure's outline are compared by. Lengths are in pixels."""

from dataclasses import astuple, dataclass

import numpy as np

from atlasweave.fusion.propagation.outline import neighbours, shape_score
from atlasweave.image.filters import gaussian


@dataclass(frozen=True, kw_only=True)
class Scales:
    """One kernel's inverse length scale for each feature. It ignores those that are left at 0."""

    position: float = 0
    normal: float = 0
    """The direction in which the outline faces. It keeps a thin structure's two sides apart."""
    intensity: float = 0
    """In standard deviations around the outline, like the next six."""
    fine_mean: float = 0
    local_mean: float = 0
    wide_mean: float = 0
    texture: float = 0
    gradient: float = 0
    """The magnitude of the intensity's gradient."""
    inward_gradient: float = 0
    """Its part along the normal, which tells an outer edge from an inner one."""
    side: float = 0
    """1 inside the outline, and 0 outside."""
    depth: float = 0
    """As its `shape_score`."""
    own_share: float = 0
    """The share of the surroundings that the structure fills."""
    others_share: float = 0
    """The share that other structures fill. Errors differ where two structures touch."""

    def by_column(self) -> np.ndarray:
        """For the rows of `Features.at`."""
        position, normal, *others = astuple(self)
        return np.array([*[position] * 3, *[normal] * 3, *others])


class Features:
    """Of a box of a scan, in which a structure has the signed distance `depth`.

    The image is `standardised`, and `others` masks the other structures.
    """

    def __init__(
        self,
        image: np.ndarray,
        depth: np.ndarray,
        spacing: np.ndarray,
        others: np.ndarray | None = None,
    ) -> None:
        fine, local, wide = (gaussian(image, sigma / spacing) for sigma in (0.7, 2, 4))
        detail = np.square(image - fine) + np.square(fine - local)
        self._spacing, self._depth = spacing, depth
        self._intensities, self._fine_mean = (image, fine, local, wide), fine
        self._variance = gaussian(detail, 1.5 / spacing)
        self._smooth_depth = gaussian(depth, 1.5 / spacing)
        self._others_share = (
            np.zeros_like(depth) if others is None else gaussian(others, 2.5 / spacing)
        )
        self.own_share = gaussian(depth > 0, 1 / spacing)

    def at(self, voxels: np.ndarray) -> np.ndarray:
        """A row for each flat index, in the order of `Scales`."""
        shape, depth = self._depth.shape, self._depth.take(voxels)
        before, after = neighbours(voxels, shape)
        normals, gradients = (
            (volume.take(after) - volume.take(before)) / (2 * self._spacing)
            for volume in (self._smooth_depth, self._fine_mean)
        )
        columns = [
            np.column_stack(np.unravel_index(voxels, shape)) * self._spacing,
            normals,
            *(volume.take(voxels) for volume in self._intensities),
            np.sqrt(self._variance.take(voxels)),
            np.linalg.norm(gradients, axis=1),
            np.vecdot(gradients, normals) / (np.linalg.norm(normals, axis=1) + 1e-3),
            depth > 0,
            shape_score(depth),
            self.own_share.take(voxels),
            self._others_share.take(voxels),
        ]
        return np.column_stack(columns).astype(np.float32)


def standardised(image: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Clipped to the range at the flat indices `samples`, and in standard deviations there."""
    values = image.take(samples)
    values = values[np.isfinite(values)]
    low, high = np.percentile(values, [2, 98]) if values.size else (0, 0)
    deviation = (values.clip(low, high).std() if high > low else 0) or 1
    return ((np.fmin(np.fmax(image, low), high) - low) / deviation).astype(np.float32)
