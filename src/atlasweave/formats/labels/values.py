"""Label ids from stored values: whole numbers, one mask per channel, or colours."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from atlasweave.formats.files import Refusal, reading
from atlasweave.formats.labels.placement import Noted
from atlasweave.formats.labels.segments import Segment, overlay
from atlasweave.formats.readers.stored import Stored
from atlasweave.formats.structures.lists import structures_for
from atlasweave.image.grid import Box, bounding_box
from atlasweave.image.volumes import LabelMap

MAX_ID = 2**32 - 1
SWAPPED = "If it is a scan, image and labels are swapped"
_SAVE_IDS = "Save it as one volume, with a whole number for each structure"
_ROUNDING = 0.01
_BRIGHT = 128
"""A palette has a byte this high in it, and the ids of three time points hardly do."""


@dataclass(frozen=True, eq=False)
class _Channel:
    """Cropped to its labelled voxels, since there may be hundreds."""

    box: Box
    ids: np.ndarray

    @classmethod
    def of(cls, voxels: np.ndarray) -> _Channel:
        box = bounding_box(voxels) or (slice(0, 1),) * 3
        return cls(box, voxels[box].copy("K"))

    @property
    def highest(self) -> int:
        return int(self.ids.max())

    @property
    def is_mask(self) -> bool:
        return bool(((self.ids == 0) | (self.ids == self.highest)).all())

    def on(self, stored: Stored) -> Noted:
        voxels = np.zeros(stored.grid.shape, self.ids.dtype, "F")
        voxels[self.box] = self.ids
        return LabelMap(voxels, stored.grid), ()


def channel_labels(stored: Stored, channel: int) -> LabelMap:
    return LabelMap(_ids(stored, stored.slabs(channel)), stored.grid)


def stored_labels(
    stored: Stored, choice: int | None, scan_channels: int | None
) -> Noted | list[Segment]:
    """A file's label map with notes or, if it holds masks that overlap, those.

    `scan_channels` is None if its scan is not known. `choice` picks among a scan's channels, so
    it applies only to a file that has a label map for each of those.
    """
    if stored.channels == 1:
        return channel_labels(stored, 0), ()
    channels = [_Channel.of(_ids(stored, slabs)) for slabs in stored.every_channel()]
    if stored.is_colour:
        return _from_colours(stored, channels)
    are_masks = all(channel.is_mask for channel in channels)
    cover = np.zeros(stored.grid.shape, np.uint16, "F")
    for channel in channels:
        cover[channel.box] += channel.ids != 0
    if are_masks and (background := _background(stored, channels, cover)) is not None:
        return _from_masks(stored, channels[:background] + channels[background + 1 :], cover)
    # One anatomy's time points overlap, unless only one of them is labelled.
    are_apart = cover.max() == 1 and sum(channel.highest > 0 for channel in channels) > 1
    follows_scan = scan_channels == len(channels) or (scan_channels is None and choice is not None)
    if _is_palette(stored, channels, cover):
        if scan_channels == len(channels) and not are_apart:
            problem = "may hold colours, or a label map for each of its scan's channels"
            raise Refusal(stored.name, problem, _SAVE_IDS)
        return _from_colours(stored, channels)
    if are_masks and (are_apart or not follows_scan):
        return _from_masks(stored, channels, cover)
    if not (follows_scan or scan_channels in (1, None)):
        problem = f"holds {len(channels)} label maps, for a scan of {scan_channels} channels"
        raise Refusal(stored.name, problem, "Save the one that belongs to the scan by itself")
    return channels[stored.channel(choice)].on(stored)


def _is_palette(stored: Stored, channels: list[_Channel], cover: np.ndarray) -> bool:
    """Most formats store colours as they do any other three channels, or four with opacity."""
    if len(channels) == 4:
        opaque = channels[3].on(stored)[0].voxels == 255
        if not np.array_equal(opaque, cover > 0):
            return False
    return len(channels) in (3, 4) and _BRIGHT <= max(c.highest for c in channels) <= 255


def _background(stored: Stored, masks: list[_Channel], cover: np.ndarray) -> int | None:
    """The first or the last mask, if it holds exactly the voxels that no other does."""
    corners = np.ix_(*[[0, -1]] * 3)
    corner_counts = {}
    for index in 0, len(masks) - 1:
        inside = masks[index].on(stored)[0].voxels != 0
        if cover.all() and inside.any() and (cover[inside] == 1).all():
            corner_counts[index] = np.count_nonzero(inside[corners])
    return max(corner_counts, key=corner_counts.__getitem__, default=None)


def _from_masks(stored: Stored, masks: list[_Channel], cover: np.ndarray) -> Noted | list[Segment]:
    """Masks are numbered from 1, unless each is filled with an id of its own."""
    filled = [mask for mask in masks if mask.highest]
    ids = [mask.highest for mask in filled]
    if len(set(ids)) == len(ids) and set(ids) - {1, 255}:
        masks, structures = filled, structures_for(ids)
    else:
        structures = structures_for(range(1, len(masks) + 1))
    segments = [Segment(s, partial(m.on, stored)) for s, m in zip(structures, masks, strict=True)]
    if cover.max() > 1:
        return segments
    labels, _, notes = overlay(stored.name, segments, structures, stored.grid)
    return labels, notes


def _from_colours(stored: Stored, channels: list[_Channel]) -> Noted:
    """A colour's id is its hexadecimal code, which is the same in every case."""
    red, green, blue = (channel.on(stored)[0] for channel in channels[:3])
    if np.array_equal(red.voxels, green.voxels) and np.array_equal(red.voxels, blue.voxels):
        return red, ()
    codes = red.voxels.astype(np.uint32) << 16 | green.voxels.astype(np.uint32) << 8 | blue.voxels
    if codes.all() or max(channel.highest for channel in channels[:3]) > 255:
        problem = "holds colours that are not bytes on a black background"
        raise Refusal(stored.name, problem, _SAVE_IDS)
    note = "the labels are colours, and each one's id is 65536 red + 256 green + blue"
    return replace(red, voxels=codes), (note,)


def _ids(stored: Stored, slabs: Iterable[np.ndarray]) -> np.ndarray:
    with reading(stored.name, "a label map"):
        parts = [_whole(stored, slab).T for slab in slabs]
        return np.ascontiguousarray(np.concatenate(parts)).T


def _whole(stored: Stored, values: np.ndarray) -> np.ndarray:
    name = stored.name
    if values.dtype.kind == "f":
        if not np.isfinite(values).all():
            raise Refusal(name, "has NaN or infinite labels", "Set the background to 0")
        # Storing moved each id by up to half a step, which rounding undoes if that is under 0.5.
        tolerance = _ROUNDING + stored.value_step / 2
        recoverable = tolerance < 0.5
        whole = np.rint(values)
        if (off := np.abs(values - whole) > (tolerance if recoverable else _ROUNDING)).any():
            if not recoverable:
                problem = f"is stored in steps of {stored.value_step:.3g}, which has lost its ids"
                raise Refusal(name, problem, f"Save it as integers with no slope. {SWAPPED}")
            problem = f"has fractions such as {round(float(values[off][0]), 2)}"
            problem += ", like a probability map or an interpolated mask"
            fix = f"Threshold it, or resample by nearest neighbour. {SWAPPED}"
            raise Refusal(name, problem, fix)
        values = whole
    low, high = int(values.min()), int(values.max())
    if low < 0 or high > MAX_ID:
        problem = f"has the label {low if low < 0 else high}, outside 0 to {MAX_ID:,}"
        raise Refusal(name, problem, f"Renumber it. {SWAPPED}")
    return values.astype(np.min_scalar_type(high), copy=False)
