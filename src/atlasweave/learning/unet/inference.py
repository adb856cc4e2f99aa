"""Running the U-Net over a whole region, tile by tile."""

from itertools import product

import numpy as np

from atlasweave.image.filters import dilate
from atlasweave.image.grid import Box, Grid, bounding_box, nested, overlap
from atlasweave.image.resample import rescale_scan
from atlasweave.image.soft_labels import Region, SoftLabels
from atlasweave.image.volumes import ByteImage
from atlasweave.learning.unet.inputs import NetworkInput
from atlasweave.learning.unet.layers import UNet
from atlasweave.runtime.threads import thread_map

_TILE_VOXELS = 80_000
_FAINT = 0.05
_RADIUS_VOXELS = 4
"""How far beyond the faintest prior probability the network looks."""
_NEGLIGIBLE = 0.01


def predict(scan: ByteImage, prior: SoftLabels, unet: UNet) -> SoftLabels:
    """The U-Net's probabilities, on the scan's grid. They stay near the prior's structures."""
    grid = scan.grid.with_spacing(unet.spacing_for(scan.grid.spacing_mm))
    prior = prior.resampled(grid)
    network_input = NetworkInput.of(rescale_scan(scan, grid), prior)
    near = dilate(prior.total() > _FAINT, _RADIUS_VOXELS * grid.spacing_mm.min() / grid.spacing_mm)
    regions = {
        index: Region(box, np.zeros(prior_map.grid.shape, np.float32))
        for index, prior_map in network_input.priors.by_index.items()
        if (box := grid.box_around(prior_map.grid.corners_mm))
    }

    def fill(tile: Box) -> None:
        padded = _padded(tile, unet.stride)
        patch, inside = network_input.patch(grid.crop(padded))
        probabilities = unet.run(patch)[0].reshape(-1, *inside.shape)[:, *overlap(padded, tile)[0]]
        for index, values in zip(patch.indices[1:].tolist(), probabilities[1:], strict=True):
            there, here = overlap(regions[index].box, tile)
            regions[index].values[there] = values[here] * (values[here] > _NEGLIGIBLE)

    thread_map(fill, _tiles(near, grid))
    found = {index: trimmed for index, region in regions.items() if (trimmed := region.trimmed())}
    return SoftLabels(grid, found).resampled(scan.grid)


def _tiles(wanted: np.ndarray, grid: Grid) -> list[Box]:
    """Small boxes that cover a mask closely."""

    def cuts(span: slice, longest: float) -> list[slice]:
        length = span.stop - span.start
        count = min(int(np.ceil(length / longest)), length)
        ends = np.linspace(span.start, span.stop, count + 1).round().astype(int).tolist()
        return list(map(slice, ends, ends[1:], strict=False))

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
