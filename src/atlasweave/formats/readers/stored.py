"""What every reader returns: a volume whose header is known and whose voxels are not yet read."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from atlasweave.formats.files import Refusal, reading
from atlasweave.image.grid import Grid
from atlasweave.image.volumes import Modality

MAX_VOXELS = 2**31
MAX_EXTENT_MM = 10_000
SLAB_VOXELS = 2**21

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""Its own inverse. DICOM and ITK count in LPS."""


@dataclass(frozen=True, eq=False)
class Stored:
    """Making one refuses an impossible header, before anything is allocated."""

    name: str
    grid: Grid
    channels: int
    slabs: Callable[[int], Iterator[np.ndarray]]
    """One channel's true values, a few slices of the last axis at a time. Not to be changed."""
    header: Any = None
    tags: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    modality: Modality | None = None
    """What the file states, if anything."""
    is_colour: bool = False
    """The first three channels are red, green and blue."""
    marks_outside: bool = False
    """NaN is the reader's mark for padding, and not a value of the file's."""
    value_step: float = 0
    """The slope by which stored integers were scaled, if they were."""
    all_slabs: Callable[[], Iterator[np.ndarray]] | None = None
    """Every channel's `slab_spans` in turn, from a file in which seeking is slow."""

    def __post_init__(self) -> None:
        _check_layout(self.name, self.grid, self.channels)

    def every_channel(self) -> Iterator[Iterator[np.ndarray]]:
        """Each channel's slabs, to be read in order."""
        if self.all_slabs is None:
            yield from map(self.slabs, range(self.channels))
            return
        slabs = self.all_slabs()
        for _ in range(self.channels):
            yield islice(slabs, len(slab_spans(self.grid.shape)))
        with reading(self.name, "an image"):
            next(slabs, None)  # on to the checksum

    def channel(self, choice: int | None) -> int:
        """The channel to read. A choice is for the files that need one, in a mixed cohort."""
        if self.channels == 1:
            return 0
        if choice is None or not 0 <= choice < self.channels:
            problem = f"holds {self.channels} channels or time points"
            raise Refusal(self.name, problem, f"Pick one with --channel 0 to {self.channels - 1}")
        return choice


def check_grid(name: str, grid: Grid, channels: int = 1) -> None:
    _check_layout(name, grid, channels)
    check_extent(name, grid)


def _check_layout(name: str, grid: Grid, channels: int) -> None:
    size = shape_text(grid.shape + (channels,) * (channels > 1))
    if min(*grid.shape, channels) < 1:
        raise Refusal(name, f"has no voxels ({size})", "Export it again")
    if math.prod(grid.shape) * channels > MAX_VOXELS:
        problem = f"claims {size} voxels, over the limit of 2^31"
        raise Refusal(name, problem, "Crop or downsample it")
    if not (np.isfinite(grid.affine).all() and grid.voxel_ml * 1e4 > grid.spacing_mm.prod()):
        problem = "has a voxel size or axes that are zero, parallel or not numbers"
        raise Refusal(name, problem, "Correct its geometry")


def check_extent(name: str, grid: Grid) -> None:
    if grid.extent_mm.max() > MAX_EXTENT_MM:
        problem = f"claims to be {grid.extent_mm.max() / 1000:.0f} m across, over the limit of 10 m"
        raise Refusal(name, problem, "Correct its voxel size or units")


def check_numbers(name: str, dtype: np.dtype) -> None:
    if dtype.kind not in "buif":
        raise not_grey(name)


def not_grey(name: str) -> Refusal:
    return Refusal(name, "holds colours, complex numbers or text", "Save it as grey values")


def is_colour(dtype: np.dtype) -> bool:
    return dtype.names in (("R", "G", "B"), ("R", "G", "B", "A"))


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def split_shape(shape: Sequence[int]) -> tuple[tuple[int, ...], int]:
    """Three axes of space, and the number of channels in all further axes."""
    sizes = [int(n) for n in (*shape, 1, 1, 1)]
    return tuple(sizes[:3]), math.prod(sizes[3:])


def slab_spans(shape: Sequence[int]) -> list[slice]:
    depth = max(SLAB_VOXELS // (shape[0] * shape[1]), 1)
    return [slice(start, min(start + depth, shape[2])) for start in range(0, shape[2], depth)]


def slabs_of(array: np.ndarray, channel: int = 0) -> Iterator[np.ndarray]:
    array = np.atleast_3d(array)
    volume = array
    while volume.ndim > 3:
        index, channel = divmod(channel, math.prod(volume.shape[3:-1]))
        volume = volume[..., index]
    return (volume[:, :, span] for span in slab_spans(volume.shape))


def open_array(array: np.ndarray, affine: np.ndarray, name: str = "the array") -> Stored:
    if affine.shape != (4, 4) or affine.dtype.kind not in "uif":
        raise Refusal(
            name, "its affine is not 4x4 numbers", "Pass (voxels, index-to-RAS-mm affine)"
        )
    if colour := is_colour(array.dtype):
        array = array[..., None].view(np.uint8)
    check_numbers(name, array.dtype)
    shape, channels = split_shape(array.shape)
    grid = Grid(shape, affine.astype(np.float64))
    return Stored(name, grid, channels, partial(slabs_of, array), is_colour=colour)
