"""Training samples for the U-Net: patches that are turned, stretched, bent and shaded at random."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from atlasweave.image.grid import Grid, affine_of, hull
from atlasweave.image.resample import Warp, warp_labels
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.volumes import LabelMap
from atlasweave.learning.inputs import NetworkInput, patch_of
from atlasweave.learning.shares import WHOLE, ShareMap, Shares
from atlasweave.learning.unet import FEW_LABELS, Patch, UNet
from atlasweave.runtime.lanes import LANES

# Standard deviations. Mirroring is left out, as it gains nothing even where anatomy is symmetric.
_TURN, _TURN_IN_SLICES = 0.15, 0.6
_STRETCH = 0.12
_SHADING, _RAMP, _STRUCTURE_CONTRAST, _NOISE = 0.09, 0.13, 0.12, 0.07
_BEND_VOXELS, _SLIP_VOXELS = 1, 0.7
# A vote that is made worse than it was keeps the network from merely copying it.
_VOTE_SHIFT_VOXELS, _VOTE_BEND_VOXELS = 2, 2.5

# Shares of the patches.
_TRUE_VOTE = 0.4
_WITHOUT_VOTE = 0.2
_PLAIN = 0.2
"""These are not interpolated, and so are as sharp as a new scan."""
_ANYWHERE = 0.05

_MOST_PATCHES_WITHOUT_VOTE = 15
"""In a region of more, one patch shows too little to tell where it lies."""
_KNOTS = 3


@dataclass(frozen=True, eq=False)
class Sample:
    patch: Patch
    truth: Shares
    indices: np.ndarray
    """The background's, those of the structures that are here or voted for, and some others."""
    unlabelled: np.ndarray
    """For each index, whether the truth leaves it in its background."""


@dataclass(frozen=True, eq=False)
class TrainingCase:
    network_input: NetworkInput
    truth: ShareMap
    known: Collection[int]
    """The structures that the truth speaks for."""
    annotated: LabelMap | None
    """1 where it speaks. None stands for everywhere."""
    places_mm: np.ndarray
    """Where patches lie: on every structure."""

    @classmethod
    def of(
        cls,
        source: NetworkInput,
        truth: SoftLabels,
        known: Collection[int],
        annotated: LabelMap | None = None,
    ) -> TrainingCase:
        grid, truth = source.grid, truth.resampled(source.grid)
        places = [grid.centre_mm[None]]
        for region in truth.regions.values():
            voxels = np.flatnonzero(region.values > 0.3)
            # Large structures get more patches, but far from in proportion.
            chosen = np.linspace(0, len(voxels) - 1, int(20 * len(voxels) ** 0.25)).astype(int)
            within = np.transpose(np.unravel_index(voxels[chosen], region.values.shape))
            places.append(grid.crop(region.box).to_mm(within))
        if truth.regions:
            labelled = hull(region.box for region in truth.regions.values())
            truth = truth.resampled(grid.crop(grid.grow(labelled, grid.spacing_mm)))
        return cls(source, ShareMap.of(truth, 2), known, annotated, np.vstack(places))

    def sample(self, unet: UNet, shape: tuple[int, ...], random: np.random.Generator) -> Sample:
        source, is_plain = self.network_input, random.random() < _PLAIN
        grid = self._random_grid(unet, shape, random, is_plain)
        warp, vote_warp = _random_warps(grid, unet, random, is_plain)
        inside, truth = source.inside(grid, warp), self.truth.sampled(grid, warp)
        truth.amounts[:] *= inside
        if self.annotated:
            truth.amounts[:] *= warp_labels(self.annotated, grid, warp, outside=0).voxels[..., None]
        is_small = source.channels[0].voxels.size < _MOST_PATCHES_WITHOUT_VOTE * inside.size
        if is_small and random.random() < _WITHOUT_VOTE:
            vote = Shares.empty(shape, 1)
            vote.labels[:], vote.amounts[:] = unet.no_vote, WHOLE
        else:
            vote = source.vote.sampled(grid, vote_warp)
        image = _shaded(source.image(grid, warp), truth, unet.no_vote, random)
        indices = _considered(truth, vote, unet.no_vote, random)
        unlabelled = np.array([index not in self.known for index in indices.tolist()])
        return Sample(patch_of(image, vote, inside), truth, indices, unlabelled)

    def _random_grid(
        self, unet: UNet, shape: tuple[int, ...], random: np.random.Generator, is_plain: bool
    ) -> Grid:
        """Thick slices stay whole."""
        own = self.network_input.grid
        linear = np.diag(unet.spacing_for(own.spacing_mm))
        if not is_plain:
            is_thick = unet.has_thick_slices
            a, b, c = random.normal(0, (_TURN_IN_SLICES, 0, 0) if is_thick else [_TURN] * 3) / 2
            half = np.array([[0, -c, b], [c, 0, -a], [-b, a, 0]])
            scales = np.exp(_STRETCH * (random.normal() + random.normal(size=3) / 2))
            scales[0] = 1 if is_thick else scales[0]
            linear = np.linalg.solve(np.eye(3) - half, np.eye(3) + half) * scales @ linear
        middle, scan_middle = np.array(shape) // 2, np.array(own.shape) // 2
        place = own.to_index(self.places_mm[random.integers(len(self.places_mm))])
        place += random.normal(0, middle / 4)
        if random.random() < _ANYWHERE:
            place = random.random(3) * own.shape
        # A patch need reach only a little beyond the scan.
        play = np.maximum(scan_middle - 0.7 * middle + 0.6, 1)
        place = np.clip(place, scan_middle - play, scan_middle + play).round()
        return Grid(shape, affine_of(linear, own.to_mm(place) - linear @ middle))


def _random_warps(
    grid: Grid, unet: UNet, random: np.random.Generator, is_plain: bool
) -> list[Warp]:
    """One for the scan and its truth, and one for the vote."""
    bend, miss = random.normal(size=(2, _KNOTS, _KNOTS, _KNOTS, 3))
    bend *= _BEND_VOXELS * (not is_plain)
    miss = _VOTE_BEND_VOXELS * miss + random.normal(0, _VOTE_SHIFT_VOXELS, 3)
    fields = np.array([bend, bend + miss * max(random.random() - _TRUE_VOTE, 0) / (1 - _TRUE_VOTE)])
    if unet.has_thick_slices:  # each may have been taken in its own breath, and have slipped
        fields = fields[:, np.linspace(0, _KNOTS - 1, grid.shape[0]).round().astype(int)]
        fields += random.normal(0, _SLIP_VOXELS * (not is_plain), (grid.shape[0], 1, 1, 3))
        fields[..., 0] = 0
    counts = fields.shape[1:4]
    knots = Grid(counts, grid.affine * [*np.subtract(grid.shape, 1) / np.subtract(counts, 1), 1])
    fields_mm = (fields * unet.spacing_mm.min()).astype(np.float32)
    return [Warp(np.eye(4), field_mm, knots) for field_mm in fields_mm]


def _shaded(
    image: np.ndarray, truth: Shares, label_count: int, random: np.random.Generator
) -> np.ndarray:
    *sides, channels = image.shape
    gain, offset, kink = random.normal(0, _SHADING, (3, channels)).astype(np.float32)
    result = (random.random(image.shape, np.float32) - 0.5) * (12**0.5 * _NOISE * random.random())
    result += (1 + gain) * image + offset + kink / 2 * (np.abs(image) - 1)
    i, j, k = (
        (np.arange(n, dtype=np.float32) * 2 / n - 1) * random.normal(0, _RAMP) for n in sides
    )
    result += (i[:, None, None] + j[:, None] + k)[..., None]
    if random.random() < 0.5:  # as contrast agent or disease would
        changes = random.normal(0, _STRUCTURE_CONTRAST / WHOLE, (label_count, channels))
        for rank in range(2):
            change = changes.astype(np.float32).take(truth.labels[..., rank], 0)
            result += change * truth.amounts[..., rank, None]
    return result


def _considered(
    truth: Shares, vote: Shares, label_count: int, random: np.random.Generator
) -> np.ndarray:
    if label_count <= FEW_LABELS:
        return np.arange(label_count)
    is_here = np.zeros(label_count + 1, bool)
    is_here[0] = is_here[truth.labels] = is_here[vote.labels] = True
    here, others = np.flatnonzero(is_here[:-1]), np.flatnonzero(~is_here[:-1])
    # A few that are not here teach it not to find them here. They fill up the vectors.
    spare = LANES // 2 + -(len(here) + 1 + LANES // 2) % LANES
    return np.concatenate([here, random.permutation(others)[:spare]])
