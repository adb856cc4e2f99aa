"""The corrector as a second opinion beside the U-Net's.

It is too small to learn the atlases by heart, and so errs in other ways.
"""

from collections.abc import Sequence

import numpy as np

from atlasweave.image.soft_labels import Region, SoftLabels, side_by_side
from atlasweave.learning.corrector import correct, examples_from
from atlasweave.learning.features import FeatureImages
from atlasweave.learning.perceptron import Examples, Perceptron, train_perceptron
from atlasweave.library.library import Library
from atlasweave.methods.auto.leave_one_out import LeftOutCase
from atlasweave.methods.auto.state import Voted
from atlasweave.runtime.threads import thread_map

_EXAMPLES_PER_CASE, _MOST_EXAMPLES = 35_000, 840_000


def train_corrector(library: Library, cases: Sequence[LeftOutCase]) -> Perceptron | None:
    """None if the votes hold none of the structures."""
    seed, count = library.settings.seed, min(_EXAMPLES_PER_CASE, _MOST_EXAMPLES // len(cases))

    def gather(case: LeftOutCase) -> list[Examples]:
        images = _images(library, case.voted)
        truth = case.truth().resampled(images.scan.grid)
        return examples_from(images, truth, case.atlas.known_indices, count=count, seed=seed)

    if not (parts := [part for found in thread_map(gather, cases) for part in found]):
        return None
    return train_perceptron(
        Examples.joined(parts), len(library.atlases[0].structure_ids), seed=seed
    )


def corrected(library: Library, voted: Voted, corrector: Perceptron) -> SoftLabels:
    return correct(_images(library, voted), corrector)


def mean_of(first: SoftLabels, second: SoftLabels) -> SoftLabels:
    """On the first one's grid. A structure that one of them lacks counts as zero there."""
    maps, regions = [first, second.resampled(first.grid)], {}
    for index in sorted(maps[0].regions.keys() | maps[1].regions.keys()):
        box, values = side_by_side(maps, index)
        regions[index] = Region(box, np.mean(values, axis=0))
    return SoftLabels(first.grid, regions)


def _images(library: Library, voted: Voted) -> FeatureImages:
    scan = voted.channels[0]
    return FeatureImages(scan, voted.vote.resampled(scan.grid), library.settings.fine_mm)
