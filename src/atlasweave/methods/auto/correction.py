"""The corrector, which moves the boundaries of the vote's smaller structures."""

from collections.abc import Sequence

import numpy as np

from atlasweave.image.soft_labels import SoftLabels
from atlasweave.learning.corrector import correct, examples_from
from atlasweave.learning.features import FeatureImages
from atlasweave.learning.perceptron import Examples, Perceptron, train_perceptron
from atlasweave.library.library import Library
from atlasweave.methods.auto.leave_one_out import LeftOutCase
from atlasweave.methods.auto.state import Voted
from atlasweave.runtime.threads import thread_map

_EXAMPLES_PER_CASE, _MOST_EXAMPLES = 35_000, 840_000
_MOST_BOXED_VOXELS = 1e6
"""The largest structures would take most of the time, and gain the least."""


def train_corrector(library: Library, cases: Sequence[LeftOutCase]) -> Perceptron | None:
    """None if the votes hold no structure that it could correct."""
    seed, count = library.settings.seed, min(_EXAMPLES_PER_CASE, _MOST_EXAMPLES // len(cases))

    def gather(case: LeftOutCase) -> list[Examples]:
        images = _images(library, case.voted)
        truth = case.truth().resampled(images.current.grid)
        known = set(case.atlas.known_indices) & set(_smallest(images.current))
        return examples_from(images, truth, known, count=count, seed=seed)

    if not (parts := [part for found in thread_map(gather, cases) for part in found]):
        return None
    labels = len(library.atlases[0].structure_ids)
    return train_perceptron(Examples.joined(parts), labels, seed=seed)


def corrected(
    library: Library, voted: Voted, corrector: Perceptron, *, is_final: bool
) -> tuple[SoftLabels, list[int]]:
    """All of the vote's structures, and the indices of those that the corrector has moved."""
    images = _images(library, voted)
    indices = _smallest(images.current)
    return correct(images, corrector, indices, is_final=is_final), indices


def _smallest(soft: SoftLabels) -> list[int]:
    """As many structures as there is time for, of those that are likelier than not somewhere."""
    bodies = {index: region.trimmed(0.5) for index, region in soft.regions.items()}
    sizes = {index: body.values.size for index, body in bodies.items() if body}
    ordered = sorted(sizes, key=sizes.__getitem__)
    return ordered[: np.searchsorted(np.cumsum(sorted(sizes.values())), _MOST_BOXED_VOXELS)]


def _images(library: Library, voted: Voted) -> FeatureImages:
    vote = voted.vote.resampled(voted.channels[0].grid)
    return FeatureImages(voted.channels, vote, library.settings.fine_mm)
