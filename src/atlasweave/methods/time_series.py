"""Labels for every frame of a time series, from a method's labels for a few key frames."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from statistics import fmean

import numpy as np

from atlasweave.alignment.deformable import LEVELS, Aligner, Level
from atlasweave.formats.files import listed
from atlasweave.image.annotation import label_values
from atlasweave.image.grid import Box
from atlasweave.image.intensity import own_window, to_bytes
from atlasweave.image.resample import Warp, rescale_scan, warp_scan
from atlasweave.image.soft_labels import Region, SoftLabels, side_by_side
from atlasweave.image.target import Target
from atlasweave.image.volumes import ByteImage, LabelMap, Volume
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Library
from atlasweave.library.settings import Settings
from atlasweave.methods.estimate import Estimate
from atlasweave.methods.labelling import by_index
from atlasweave.methods.registry import Method
from atlasweave.runtime.threads import thread_map

_FRAMES_PER_KEY = 5
_KEYS_PER_FRAME = 2
_MARGIN = 0.15
"""Around the key frames' labels, as a share of the labelled region's side."""
_LEAST_MOTION = 0.2
"""A smaller change of volume may be the labels' own error."""
_LEAST_EXCESS = 0.03
"""Of a structure's volume. Alignment can exceed a true change by less."""
_FAR_LEVELS = (
    Level(2.4, cell=4, radius=4, regularisation=0.15, smoothing=0.5),
    Level(1.4, cell=4, radius=3, regularisation=0.15, smoothing=0.5),
    *[Level(0.85, cell=4, radius=2, regularisation=0.15)] * 3,
    *[Level(0.7, cell=2, radius=1, regularisation=0.375, smoothing=0.8)] * 3,
)
"""Between key frames, which lie far apart. One person's frames need less regularisation."""


def label_frames(library: Library, method: Method, frames: Sequence[Target]) -> list[Estimate]:
    """An estimate for each frame. The frames share a grid."""
    keys = {0: method(library, frames[0])}
    if _box_of(keys.values(), frames[0]) is None:
        keys = {n: method(library, frames[n]) for n in [len(frames) // 2]} | keys
    if (box := _box_of(keys.values(), frames[0])) is None:
        return [keys[0]] * len(frames)
    motion = _Motion(frames, box, library.settings)
    first = int(motion.differences(0).argmax())
    extremes = sorted({first, int(motion.differences(first).argmax())})
    keys |= {key: method(library, frames[key]) for key in extremes if key not in keys}
    while len(keys) < len(frames) // _FRAMES_PER_KEY:
        nearest = np.min([motion.differences(key) for key in keys], axis=0)
        if not nearest.any():
            break
        furthest = int(nearest.argmax())
        keys[furthest] = method(library, frames[furthest])
    motion = _Motion(frames, _box_of(keys.values(), frames[0]) or box, library.settings)
    ends = _with_unseen_phases(library, motion, {key: keys[key] for key in extremes})
    # One key frame's error would otherwise pass for the largest or smallest volume.
    keys = ends | {
        key: _median(motion.moved(own), *motion.carried(ends, key, is_far=True))
        for key, own in keys.items()
        if key not in ends
    }
    differences = {key: motion.differences(key) for key in keys}

    def label(frame: int) -> Estimate:
        if frame in keys:
            return keys[frame]
        nearest = sorted(keys, key=lambda key: differences[key][frame])[:_KEYS_PER_FRAME]
        if not differences[nearest[0]][frame]:
            return keys[nearest[0]]
        carried = motion.carried({key: keys[key] for key in nearest}, frame)
        return _mean(carried, [differences[key][frame] ** -2.0 for key in nearest])

    return thread_map(label, range(len(frames)))


class _Motion:
    """The frames around the labels, as bytes in one window on a regular grid."""

    def __init__(self, frames: Sequence[Target], box: Box, settings: Settings) -> None:
        grid = frames[0].scan.grid
        box = grid.grow(box, _MARGIN * settings.region_mm)
        self._grid, self._spacing_mm = (
            grid.crop(box).coarsened(settings.fine_mm),
            settings.medium_mm,
        )
        self._scans = [frame.scan.crop(box) for frame in frames]
        self._window = settings.hounsfield_window or own_window(self._scans[0].voxels)

    @cached_property
    def _images(self) -> list[ByteImage]:
        return [rescale_scan(to_bytes(scan, self._window), self._grid) for scan in self._scans]

    def differences(self, key: int) -> np.ndarray:
        """Each frame's root mean square difference from one of them."""
        reference = self._images[key].voxels.astype(np.float32)
        return np.sqrt([np.square(image.voxels - reference).mean() for image in self._images])

    def carried(
        self, keys: Mapping[int, Estimate], frame: int, *, is_far: bool = False
    ) -> list[Estimate]:
        """Other frames' estimates, aligned to a frame."""
        levels = _FAR_LEVELS if is_far else LEVELS
        aligner = Aligner(self._images[frame], self._spacing_mm, levels)
        return [
            self.moved(estimate, aligner.align(self._images[key], Warp()))
            for key, estimate in keys.items()
        ]

    def moved(self, estimate: Estimate, warp: Warp | None = None) -> Estimate:
        grid, regions = self._grid, {}
        for index, region in estimate.probabilities.resampled(grid).regions.items():
            if warp:
                values = warp_scan(Volume(region.within(grid.whole), grid), grid, warp).voxels
                region = Region(grid.whole, values).trimmed() or region
            regions[index] = region
        return replace(estimate, probabilities=SoftLabels(grid, regions))


def _with_unseen_phases(
    library: Library, motion: _Motion, keys: Mapping[int, Estimate]
) -> dict[int, Estimate]:
    """Key frames of a phase that no atlas shows get help from a better one, and a doubt.

    The signs of such a phase are a moving structure of a volume that no atlas has, or one that
    has changed more by alignment, which understates motion, than by the method.
    """
    result = {key: motion.moved(estimate) for key, estimate in keys.items()}
    structures = list(by_index(library.structures).values())
    count = len(label_values(library.structures))

    def by_structure(volumes_ml: np.ndarray) -> np.ndarray:
        return np.array([volumes_ml[list(structure.values)].sum() for structure in structures])

    def measured(estimate: Estimate) -> np.ndarray:
        return by_structure(_volumes_ml(estimate.probabilities.labels(), count))

    known = np.array([by_structure(_atlas_volumes_ml(atlas)) for atlas in library.atlases])
    least, most = np.where(known > 0, known, np.inf).min(axis=0), known.max(axis=0)
    found = {key: measured(estimate) for key, estimate in result.items()}
    moves = np.ptp([*found.values()], axis=0) > _LEAST_MOTION * np.max([*found.values()], axis=0)
    unseen = {key: moves & ((ml < least) | (ml > most)) for key, ml in found.items()}
    best = max(keys, key=lambda key: (not unseen[key].any(), sum(keys[key].confidence.values())))
    for key, signs in unseen.items():
        if key != best:
            (carried,) = motion.carried({best: result[best]}, key, is_far=True)
            change, own_change = np.abs([measured(carried), found[key]] - found[best])
            signs |= moves & (change > own_change + _LEAST_EXCESS * found[best])
            if signs.any():
                result[key] = _further_from(result[best], result[key], carried)
        if names := [structure.name for structure in compress(structures, signs)]:
            doubt = (
                f"The atlases seem to lack this phase of {listed(names)}, so the fractions may be "
                "too small. Add atlases of it."
            )
            result[key] = replace(result[key], doubts=(*result[key].doubts, doubt))
    return result


def _atlas_volumes_ml(atlas: Atlas) -> np.ndarray:
    count = len(atlas.structure_ids)
    return atlas.derived("volumes", count, lambda: {"ml": _volumes_ml(atlas.labels(), count)})["ml"]


def _volumes_ml(labels: LabelMap, count: int) -> np.ndarray:
    """By index, from 0 to `count`."""
    sizes = np.bincount(labels.voxels[labels.voxels != 0], minlength=count + 1)
    return sizes[: count + 1] * labels.grid.voxel_ml


def _further_from(start: Estimate, own: Estimate, carried: Estimate) -> Estimate:
    """At each voxel, whichever of a frame's two estimates has changed more since another frame.

    Both understate motion: the method's leans to the atlases' phase, and the carried one to the
    frame that it came from.
    """
    maps, regions = [each.probabilities for each in (start, own, carried)], {}
    for index in sorted(maps[1].regions.keys() | maps[2].regions.keys()):
        box, (before, first, second) = side_by_side(maps, index)
        is_further = np.abs(first - before) > np.abs(second - before)
        regions[index] = Region(box, np.where(is_further, first, second))
    return replace(own, probabilities=SoftLabels(maps[0].grid, regions).capped())


def _median(own: Estimate, *others: Estimate) -> Estimate:
    maps, regions = [estimate.probabilities for estimate in (own, *others)], {}
    for index in sorted({index for soft in maps for index in soft.regions}):
        box, values = side_by_side(maps, index)
        regions[index] = Region(box, np.median(values, axis=0))
    return replace(own, probabilities=SoftLabels(maps[0].grid, regions).capped())


def _mean(estimates: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    shares = np.divide(weights, sum(weights)).tolist()
    maps = [estimate.probabilities for estimate in estimates]
    regions = {}
    for index in sorted({index for soft in maps for index in soft.regions}):
        box, values = side_by_side(maps, index)
        regions[index] = Region(box, np.average(values, 0, shares).astype(np.float32))
    confidence = {
        index: fmean([estimate.confidence[index] for estimate in estimates], shares)
        for index in estimates[0].confidence
        if all(index in estimate.confidence for estimate in estimates)
    }
    return Estimate(SoftLabels(maps[0].grid, regions), estimates[0].atlases_used, confidence)


def _box_of(estimates: Iterable[Estimate], frame: Target) -> Box | None:
    """The part of the frames that holds all labels."""
    corners = [
        soft.grid.crop(region.box).corners_mm
        for soft in (estimate.probabilities for estimate in estimates)
        for region in filter(None, (each.trimmed(0.5) for each in soft.regions.values()))
    ]
    return frame.scan.grid.box_around(np.concatenate(corners)) if corners else None
