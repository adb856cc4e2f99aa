"""Training samples for the U-Net: patches that are turned, stretched, bent and shaded at random."""

from dataclasses import dataclass, replace

import numpy as np

from atlasweave.image.grid import Grid, affine_of
from atlasweave.image.resample import Warp
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.volumes import ByteImage
from atlasweave.learning.unet.inputs import Maps, NetworkInput
from atlasweave.learning.unet.layers import Patch, UNet

# Standard deviations. Mirroring is left out, as it hurts where anatomy is not symmetric.
_TURN, _TURN_IN_SLICES = 0.15, 0.6
_STRETCH = 0.1
_SHADING = 0.09
_NOISE = 0.07
_BEND_VOXELS = 1
# A prior that is made worse than it was keeps the network from merely copying it.
_PRIOR_SHIFT_VOXELS, _PRIOR_BEND_VOXELS = 2, 2.5

_KNOTS = (3, 3, 3)


@dataclass(frozen=True, eq=False)
class Sample:
    patch: Patch
    targets: np.ndarray
    """Shaped like the patch's priors."""
    ignored: np.ndarray
    """The rows that the targets do not tell apart: the background, and what was never labelled."""
    inside: np.ndarray


@dataclass(frozen=True, eq=False)
class TrainingCase:
    network_input: NetworkInput
    truth: Maps
    places_mm: np.ndarray
    """Where patches lie: on every structure, whether true or only voted for."""

    @classmethod
    def of(cls, scan: ByteImage, prior: SoftLabels, truth: SoftLabels) -> TrainingCase:
        prior, truth = prior.resampled(scan.grid), truth.resampled(scan.grid)
        places = [scan.grid.to_mm([np.array(scan.grid.shape) // 2])]
        for region in (*prior.regions.values(), *truth.regions.values()):
            voxels = np.argwhere(region.values > 0.3)
            # Large structures get more patches, but far from in proportion.
            chosen = np.linspace(0, len(voxels) - 1, int(10 * len(voxels) ** 0.25)).astype(int)
            places.append(scan.grid.crop(region.box).to_mm(voxels[chosen]))
        return cls(NetworkInput.of(scan, prior), Maps.of(truth), np.concatenate(places))

    def sample(self, unet: UNet, shape: tuple[int, ...], random: np.random.Generator) -> Sample:
        grid = self._random_grid(unet, shape, random)
        warp, prior_warp = _random_warps(grid, unet.spacing_mm.min() * ~unet.across_slices, random)
        patch, inside = self.network_input.patch(grid, warp, prior_warp)
        return Sample(
            replace(patch, image=_shaded(patch.image, random) * inside),
            self.truth.sampled(grid, patch.indices[1:].tolist(), warp),
            np.array([index not in self.truth.by_index for index in patch.indices]),
            inside.ravel(),
        )

    def _random_grid(self, unet: UNet, shape: tuple[int, ...], random: np.random.Generator) -> Grid:
        """Thick slices stay whole."""
        thick, spacing_mm = (
            unet.across_slices,
            unet.spacing_for(self.network_input.scan.grid.spacing_mm),
        )
        turn = random.normal(size=3) * (_TURN_IN_SLICES * thick if thick.any() else _TURN)
        half = np.cross(np.eye(3), turn * (thick.sum() < 2)) / 2
        rotation = np.linalg.solve(np.eye(3) - half, np.eye(3) + half)
        scales = np.exp(_STRETCH * (random.normal() + random.normal(size=3) / 2) * ~thick)
        linear = rotation * scales * spacing_mm
        middle = random.normal((np.array(shape) - 1) / 2, 3)
        place = np.where(thick, random.integers(shape), middle)
        return Grid(shape, affine_of(linear, random.choice(self.places_mm) - linear @ place))


def _random_warps(grid: Grid, voxel_mm: np.ndarray, random: np.random.Generator) -> list[Warp]:
    """One for the scan and its truth, and one for the prior."""
    knots = Grid(_KNOTS, grid.affine * [*np.divide(grid.shape, 2), 1])
    bend, slip = random.normal(size=(2, *_KNOTS, 3))
    slip = _PRIOR_BEND_VOXELS * slip + random.normal(0, _PRIOR_SHIFT_VOXELS, 3)
    fields = _BEND_VOXELS * bend, _BEND_VOXELS * bend + random.random() * slip
    return [Warp(np.eye(4), (field * voxel_mm).astype(np.float32), knots) for field in fields]


def _shaded(image: np.ndarray, random: np.random.Generator) -> np.ndarray:
    gain, offset, kink = random.normal(0, _SHADING, 3).tolist()
    noise = (random.random(image.shape, np.float32) - 0.5) * (12**0.5 * _NOISE * random.random())
    return (1 + gain) * image + offset + kink / 2 * (np.abs(image) - 1) + noise
