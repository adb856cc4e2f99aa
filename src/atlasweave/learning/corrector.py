"""The corrector: it learns where label fusion goes wrong, and moves the boundaries."""

from collections.abc import Collection

import numpy as np

from atlasweave.image.soft_labels import Region, SoftLabels
from atlasweave.learning.features import BoundaryFeatures, FeatureImages
from atlasweave.learning.perceptron import Examples, Perceptron
from atlasweave.runtime.threads import chunks, thread_map

_VOXELS_AT_ONCE = 8192
_NEGLIGIBLE = 0.01


def correct(
    images: FeatureImages,
    perceptron: Perceptron,
    indices: Collection[int],
    *,
    is_final: bool = True,
) -> SoftLabels:
    """The current estimate, with new probabilities for some of its structures.

    Final ones are centred for Dice. For a later stage, that would only inflate small structures.
    """

    def revise(index: int) -> Region | None:
        band = BoundaryFeatures(images, index)
        values = (band.probability > 0.5).astype(np.float32)
        for rows in chunks(len(band.voxels), _VOXELS_AT_ONCE):
            predicted = perceptron.predict(band.at(rows), index)
            values[tuple(band.voxels[rows].T)] = np.where(predicted > _NEGLIGIBLE, predicted, 0)
        region = Region(band.box, values).trimmed()
        if region and is_final:
            return Region(region.box, centred_for_dice(region.values))
        return region

    regions = images.current.regions
    largest_first = sorted(indices, key=lambda index: -regions[index].values.size)
    revised = regions | dict(zip(largest_first, thread_map(revise, largest_first), strict=True))
    kept = {index: region for index, region in revised.items() if region}
    return SoftLabels(images.current.grid, kept).capped()


def centred_for_dice(probabilities: np.ndarray) -> np.ndarray:
    """Shift all odds, so that the voxels above one half give the best expected Dice.

    A voxel is worth including if its probability is over half of that Dice. A structure with no
    likely voxel is probably absent, and stays as it is.
    """
    ranked = np.sort(probabilities[probabilities > 0])[::-1]
    if ranked[0] <= 0.5:
        return probabilities
    overlaps = np.cumsum(ranked, dtype=float)
    threshold = float((overlaps / (np.arange(1, len(ranked) + 1) + overlaps[-1])).max())
    raised = probabilities * np.float32(1 / threshold - 1)
    return raised / (raised + (1 - probabilities))


def examples_from(
    images: FeatureImages, truth: SoftLabels, known: Collection[int], *, count: int, seed: int
) -> list[Examples]:
    """About `count` examples, of the structures that the truth's maker labelled."""
    indices = [index for index in images.current.regions if index in known]
    # Large structures get more examples, but far from in proportion.
    shares = np.array([images.current.regions[index].values.sum() for index in indices]) ** 0.25

    def draw(place: int) -> Examples:
        index = indices[place]
        band = BoundaryFeatures(images, index)
        total, random = len(band.voxels), np.random.default_rng([seed, index])
        wanted = min(int(count * shares[place] / shares.sum()) + 1, total)
        rows = np.sort(random.choice(total, wanted, replace=False))
        targets = np.zeros(wanted, np.float32)
        if region := truth.regions.get(index):
            targets = region.within(band.box)[tuple(band.voxels[rows].T)]
        return Examples(band.at(rows), np.full(wanted, index, np.uint16), targets)

    return thread_map(draw, range(len(indices)))
