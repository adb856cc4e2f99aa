"""A time series, and its 4D label map, frame by frame."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from atlasweave.formats.files import Refusal
from atlasweave.formats.labels.placement import place_labels
from atlasweave.formats.labels.values import channel_labels
from atlasweave.formats.readers.stored import Stored
from atlasweave.formats.scans import LoadedScan, ReadOptions, Source, open_volume, read_stored
from atlasweave.image.grid import Grid
from atlasweave.image.volumes import LabelMap


def read_frames(source: Source, options: ReadOptions) -> list[LoadedScan]:
    return [read_stored(frame, options) for frame in _frames_of(open_volume(source, options))]


def read_label_frames(path: Path, grid: Grid, count: int) -> LabelMap:
    """Label values of shape (*grid.shape, count)."""
    stored = open_volume(path)
    if stored.channels != count:
        raise Refusal(path, f"has {stored.channels} frames, not {count}", "Save all of them")
    frames = [place_labels(channel_labels(each, 0), grid)[0] for each in _frames_of(stored)]
    return LabelMap(np.stack([frame.voxels.T for frame in frames]).T, grid)


def _frames_of(stored: Stored) -> Iterator[Stored]:
    """Each frame as a volume of its own, from one pass through the file."""

    def held(slabs: list[np.ndarray]) -> Stored:
        return replace(stored, channels=1, slabs=lambda _: iter(slabs), all_slabs=None)

    return (held(list(slabs)) for slabs in stored.every_channel())
