"""What a person meant by an edit: which slices they corrected, and where they only scribbled."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from atlasweave.fusion.geodesic import euclidean_distance, geodesic_distance
from atlasweave.fusion.propagation.outline import SURROUNDINGS, pixel_mm
from atlasweave.image.filters import gaussian
from atlasweave.image.grid import Box, bounding_box
from atlasweave.image.volumes import Scan

_OPEN_SHARE = 0.75
"""A moved outline borders the old label on about half of its rim, and a stroke on all of it."""
_STROKE_ASPECT = 2.5
"""A stroke is at least so many times as long as it is wide."""
_EDGE_CONTRAST = 1.0
"""In standard deviations. A stroke with this much to either side is a thin structure's outline."""
_STROKE_REACH, _LONGEST_REACH = 0.75, 20
"""A share of the stroke's length, and pixels."""
_CROSSED_SHARE = 0.5
"""Of what a patch of paint covers most. A structure of which it covers less was only crossed."""
_GAMMA = 3
"""The pixels of path that a change of one standard deviation is worth."""
_TISSUE_DEVIATIONS = 2.5
"""What lies this near to a stroke's median intensity is the same tissue."""


@dataclass(frozen=True, eq=False)
class Edits:
    labels: np.ndarray
    """With each stroke grown into its tissue."""
    known: np.ndarray
    """What is vouched for: on a corrected slice, the edited structures and their surroundings."""
    corrected: np.ndarray
    """The edited voxels that say where an outline belongs."""


def interpret(scan: Scan, before: np.ndarray, after: np.ndarray) -> Edits:
    edited = before != after
    known = edited.copy()
    spacing = scan.grid.spacing_mm / pixel_mm(scan.grid)
    slices = [
        (plane, changed, _are_strokes(scan.voxels[plane], after[plane], changed))
        for plane, changed in _edited_slices(edited)
    ]
    # Among corrected slices, what looks like a stroke is more likely a structure's thin end.
    is_scribbled = 2 * sum(are_strokes for *_, are_strokes in slices) > len(slices)
    strokes = np.zeros_like(edited)
    for plane, changed, are_strokes in slices:
        old, new = before[plane], after[plane]
        if is_scribbled and are_strokes:
            strokes[plane] |= changed
            continue
        touched = np.setdiff1d([old[changed], new[changed]], 0)
        seeds = np.isin(old, touched) | np.isin(new, touched)
        distance = euclidean_distance(seeds, spacing_mm=spacing, reach_mm=2 * SURROUNDINGS)
        known[plane] |= distance <= SURROUNDINGS
    corrected = edited & ~strokes
    box = bounding_box(edited) or scan.grid.whole
    corrected[box] &= ~_crossed(before[box], after[box])
    return Edits(_with_strokes_grown(scan, before, after, strokes, known), known, corrected)


def _with_strokes_grown(
    scan: Scan, before: np.ndarray, after: np.ndarray, strokes: np.ndarray, known: np.ndarray
) -> np.ndarray:
    """Each stroke grows only into the label that it covers most."""
    labels = after.copy()
    for label in np.unique(after[strokes]):
        pieces, _ = ndimage.label(strokes & (after == label), np.ones((3, 3, 3)))
        for number, box in enumerate(ndimage.find_objects(pieces), 1):
            length_mm = scan.grid.crop(box).extent_mm.max()
            reach_mm = min(_STROKE_REACH * length_mm, _LONGEST_REACH * pixel_mm(scan.grid))
            around = scan.grid.grow(box, reach_mm)
            stroke = pieces[around] == number
            values, counts = np.unique(before[around][stroke], return_counts=True)
            covered = before[around] == values[counts.argmax()]
            tissue = _grown(scan.crop(around), stroke, covered, reach_mm)
            labels[around][tissue & covered & ~known[around]] = label
    return labels


def _crossed(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The edited voxels of structures that were merely in the way of another's brush."""
    result, edited = np.zeros(before.shape, bool), before != after
    for label in np.setdiff1d(after[edited & (before > 0)], 0):
        painted = edited & (after == label)
        box = bounding_box(painted) or ()
        pieces, _ = ndimage.label(painted[box], np.ones((3, 3, 3)))
        for number, inner in enumerate(ndimage.find_objects(pieces), 1):
            piece = pieces[inner] == number
            old = before[box][inner][piece]
            values, counts = np.unique(old, return_counts=True)
            minor = values[(values > 0) & (counts < _CROSSED_SHARE * counts.max())]
            result[box][inner][piece] = np.isin(old, minor)
    return result


def _edited_slices(edited: np.ndarray) -> Iterator[tuple[Box, np.ndarray]]:
    """Few slices, in any planes, that hold all edits; each with the edits that it adds."""
    places = np.argwhere(edited)
    while len(places):
        counts = [np.bincount(column) for column in places.T]
        axis = int(np.argmax([count.max() for count in counts]))
        index = int(counts[axis].argmax())
        plane = tuple(slice(index, index + 1) if n == axis else slice(None) for n in range(3))
        is_here = places[:, axis] == index
        changed = np.zeros(edited[plane].shape, bool)
        changed[tuple((places[is_here] * (np.arange(3) != axis)).T)] = True
        yield plane, changed
        places = places[~is_here]


def _are_strokes(image: np.ndarray, new: np.ndarray, changed: np.ndarray) -> bool:
    """Whether a slice's edits are lines through tissue that was otherwise left as it was."""
    if changed.size in changed.shape or changed.all():
        return False
    image, new, changed = (each.squeeze() for each in (image, new, changed))
    distance, nearest = ndimage.distance_transform_edt(~changed, return_indices=True)
    is_open = new != new[tuple(nearest)]
    if is_open[distance == 1].mean() < _OPEN_SHARE:
        return False
    width = 2 * ndimage.distance_transform_edt(changed).max()
    pieces, _ = ndimage.label(changed, np.ones((3, 3)))
    length = max(span.stop - span.start for box in ndimage.find_objects(pieces) for span in box)
    measured = np.isfinite(image)
    inside, beside = image[changed & measured], image[is_open & (distance <= 2) & measured]
    if length < _STROKE_ASPECT * width or not (inside.size and beside.size):
        return False
    return bool(abs(np.median(inside) - np.median(beside)) <= _EDGE_CONTRAST * inside.std())


def _grown(scan: Scan, stroke: np.ndarray, covered: np.ndarray, reach_mm: float) -> np.ndarray:
    """What looks like a stroke, and is geodesically nearer to it than to what lies beyond reach.

    That ends at the strongest edge on the way, and halfway if there is none.
    """
    spacing_mm = scan.grid.spacing_mm
    image = gaussian(np.nan_to_num(scan.voxels), 0.7 * pixel_mm(scan.grid) / spacing_mm)
    differences = image - np.median(image[stroke])
    deviation = 1.4826 * np.median(np.abs(differences[stroke]))
    differences /= max(deviation, 1e-3 * np.abs(differences).max()) or 1
    is_alike = np.abs(differences) < _TISSUE_DEVIATIONS
    is_beyond = euclidean_distance(stroke, spacing_mm=spacing_mm, reach_mm=2 * reach_mm) >= reach_mm
    to_stroke, to_beyond = (
        geodesic_distance(
            differences, seeds, spacing_mm=spacing_mm, gamma=_GAMMA * pixel_mm(scan.grid), sweeps=3
        )
        for seeds in (stroke & is_alike, is_beyond & covered)
    )
    pieces, _ = ndimage.label(stroke | is_alike & ~is_beyond & (to_stroke < to_beyond))
    return np.isin(pieces, pieces[stroke])
