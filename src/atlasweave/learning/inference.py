"""Running the U-Net over a whole region, tile by tile."""

from itertools import product

import numpy as np

from atlasweave.image.filters import dilate
from atlasweave.image.grid import Box, Grid, bounding_box, nested, overlap
from atlasweave.image.resample import rescale, warp_labels
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.volumes import LabelMap
from atlasweave.learning.head import keep_likeliest
from atlasweave.learning.inputs import NetworkInput, patch_of
from atlasweave.learning.shares import VOTE_RANKS, WHOLE, ShareMap, Shares
from atlasweave.learning.unet import FEW_LABELS, Patch, UNet
from atlasweave.runtime.lanes import LANES
from atlasweave.runtime.threads import chunks, thread_map

_TILE_VOXELS = 150_000
_VOXELS_AT_ONCE = 4096
_FAINT = 0.1
_REACH_VOXELS = 10
"""How far beyond the faintest vote the network looks. It sees no further."""


def predict(source: NetworkInput, unet: UNet) -> SoftLabels:
    """The U-Net's probabilities, on a grid as near to the scan's as it can cope with."""
    grid = source.grid.with_spacing(unet.spacing_for(source.grid.spacing_mm))
    result = Shares.empty(grid.shape, VOTE_RANKS)
    result.amounts[..., 0] = WHOLE

    def fill(tile: Box) -> None:
        padded = _padded(tile, unet.stride)
        part = grid.crop(padded)
        vote, indices = source.vote.sampled(part), np.arange(unet.no_vote)
        if len(indices) > FEW_LABELS:
            indices = np.union1d(0, np.flatnonzero(np.bincount(vote.labels.ravel())))
        found = likeliest(unet, patch_of(source.image(part), vote, source.inside(part)), indices)
        for whole, values in zip(result, found.part(overlap(padded, tile)[0]), strict=True):
            whole[tile] = values

    thread_map(fill, _tiles(source.vote, grid))
    return ShareMap(result, grid, unet.no_vote).soft()


def likeliest(unet: UNet, patch: Patch, indices: np.ndarray) -> Shares:
    """The network's answer for one patch, among the labels `indices`."""
    features = unet.features(patch)[0].reshape(1, 1, -1, LANES)
    found, vote = Shares.empty(patch.image.shape[:3], VOTE_RANKS), patch.vote.flat()
    for run in chunks(len(vote.labels), _VOXELS_AT_ONCE):
        values, _ = unet.probabilities(features[:, :, run], vote.part(run), indices)
        keep_likeliest(values, indices, vote.amounts[run], *found.flat().part(run))
    return found


def _tiles(vote: ShareMap, grid: Grid) -> list[Box]:
    """Small boxes that closely cover the vote and its surroundings."""

    def cuts(span: slice, longest: float) -> list[slice]:
        length = span.stop - span.start
        count = min(int(np.ceil(length / longest)), length)
        ends = np.linspace(span.start, span.stop, count + 1).round().astype(int).tolist()
        return list(map(slice, ends, ends[1:], strict=False))

    coarse = grid.coarsened(2 * grid.spacing_mm.min())
    labels, amounts = (array[..., 0] for array in vote.shares)
    voted = ((labels > 0) | (amounts < (1 - _FAINT) * WHOLE)).view(np.uint8)
    reach = _REACH_VOXELS * grid.spacing_mm.min() / coarse.spacing_mm
    near = dilate(rescale(voted, vote.grid, coarse) > 0, np.maximum(reach, 1))
    wanted = warp_labels(LabelMap(near.view(np.uint8), coarse), grid, outside=0).voxels
    sides = np.cbrt(_TILE_VOXELS * grid.spacing_mm.prod()) / grid.spacing_mm
    tiles = product(*map(cuts, box, sides, strict=False)) if (box := bounding_box(wanted)) else ()
    return [nested(tile, inner) for tile in tiles if (inner := bounding_box(wanted[tile]))]


def _padded(tile: Box, stride: np.ndarray) -> Box:
    """With surroundings, and with sides that the network can halve."""
    sides = np.array([span.stop - span.start for span in tile])
    extra = stride + -sides % stride
    starts = np.array([span.start for span in tile]) - (extra + 1) // 2
    extra += stride == 1
    return tuple(map(slice, starts.tolist(), (starts + sides + extra).tolist(), strict=False))
