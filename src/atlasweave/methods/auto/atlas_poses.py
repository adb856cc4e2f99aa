"""Turning the atlases so that their anatomy lies alike, whatever their headers say."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from statistics import mode

import numpy as np

from atlasweave.image.axis_order import AxisOrder
from atlasweave.image.target import Target
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Library
from atlasweave.localisation.atlas_summary import summary_of
from atlasweave.localisation.locate import Search
from atlasweave.methods.auto.voting import best_location
from atlasweave.runtime.execution import spread

_TITLE = "Finding the atlases' poses"
_LEAST_FLATNESS = 0.02
"""Centres whose least variance is under this share of their greatest leave the pose open."""
_MOST_RESIDUAL = 0.25
"""Of the centres' variance, after the best rotation."""


def alike_in_pose(library: Library) -> Library:
    """The library with each atlas in the axis order that suits the others.

    Each is first matched to one typical atlas, as groups that differ would each vouch for
    themselves. If any has to turn, each is then checked against all the others.
    """
    if len(library.atlases) < 2:
        return library
    atlases = _turned(library, [_typical(library)])
    if any(new is not old for new, old in zip(atlases, library.atlases, strict=True)):
        atlases = _turned(replace(library, atlases=atlases), atlases)
    # Most scans will lie as most atlases' headers say, and then need no turning.
    back = mode(atlas.axis_order for atlas in atlases).inverse
    return replace(library, atlases=tuple(a.reordered(a.axis_order.then(back)) for a in atlases))


def joined_in_pose(library: Library, added: Collection[str]) -> Library:
    """The library with the added atlases in the axis order that suits the others."""
    settled = [atlas for atlas in library.atlases if atlas.name not in added]
    new = tuple(atlas for atlas in library.atlases if atlas.name in added)
    turned = {a.name: a for a in _turned(replace(library, atlases=new), settled)}
    return replace(library, atlases=tuple(turned.get(a.name, a) for a in library.atlases))


def _typical(library: Library) -> Atlas:
    """Of those with the most structures, the one whose intensities are most like the others'."""
    summaries = spread("Surveying atlases", partial(_histogram, library), library.atlases)
    likeness = np.array(summaries) @ np.mean(summaries, axis=0)
    scores = [
        (len(atlas.ids), score) for atlas, score in zip(library.atlases, likeness, strict=True)
    ]
    return library.atlases[scores.index(max(scores))]


def _histogram(library: Library, atlas: Atlas) -> np.ndarray:
    return summary_of(atlas, library.settings).histogram


def _turned(library: Library, references: Sequence[Atlas]) -> tuple[Atlas, ...]:
    find = partial(_order_among, replace(library, atlases=tuple(references)))
    found = zip(library.atlases, spread(_TITLE, find, library.atlases), strict=True)
    return tuple(atlas.reordered(atlas.axis_order.then(order)) for atlas, order in found)


def _order_among(references: Library, atlas: Atlas) -> AxisOrder:
    others = tuple(other for other in references.atlases if other.name != atlas.name)
    if not others:
        return AxisOrder()
    references = replace(references, atlases=others)
    by_labels = [order for other in others if (order := _order_by_labels(references, atlas, other))]
    if by_labels:
        return mode(by_labels)
    target = Target(atlas.scan(), atlas.orientation)
    return best_location(Search(references, target), references, target.scan).order


def _order_by_labels(library: Library, atlas: Atlas, reference: Atlas) -> AxisOrder | None:
    """From the structures' centres, if they settle it. Unlike images, they tell left from right."""
    sides = [summary_of(side, library.settings).moments for side in (atlas, reference)]
    shared = (sides[0].volumes_ml > 0) & (sides[1].volumes_ml > 0)
    if shared.sum() < 4:
        return None
    here, there = (side.centres_mm[shared] - side.centres_mm[shared].mean(axis=0) for side in sides)
    left, strengths, right = np.linalg.svd(there.T @ here)
    explained = strengths.sum() ** 2 / (np.square(here).sum() * np.square(there).sum() + 1e-9)
    if strengths[2] < _LEAST_FLATNESS * strengths[0] or explained < 1 - _MOST_RESIDUAL:
        return None
    return AxisOrder.nearest(left @ right)
