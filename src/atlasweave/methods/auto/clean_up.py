"""The last touches: stray pieces go, and boundaries are smoothed."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
lazy from scipy.ndimage import label

from atlasweave.fusion.graph_cut import graph_cut
from atlasweave.image.filters import dilate
from atlasweave.image.grid import Grid
from atlasweave.image.soft_labels import Region, SoftLabels
from atlasweave.library.arrays import Arrays
from atlasweave.library.library import Library
from atlasweave.methods.auto.leave_one_out import LeftOutCase, Training
from atlasweave.methods.auto.stage import LearnedStage
from atlasweave.methods.auto.state import Labelling
from atlasweave.runtime.threads import thread_map


class CleanUp:
    """Keeps only the largest piece of each structure that gains from it."""

    name = "clean_up"

    def apply(self, library: Library, parameters: Arrays, labelling: Labelling) -> Labelling:
        return _cleaned(labelling, parameters["in_one_piece"].tolist())

    def learn(self, library: Library, training: Training) -> LearnedStage:
        def cleaned(cases: Sequence[LeftOutCase], indices: Collection[int]) -> list[LeftOutCase]:
            return thread_map(
                lambda case: replace(case, labelling=_cleaned(case.labelling, indices)), cases
            )

        before = training.dice_by_structure
        tried = training.with_cases(cleaned(training.cases, before))
        chosen = [index for index, dice in tried.dice_by_structure.items() if dice > before[index]]
        scores = [
            old | {index: new[index] for index in chosen if index in old}
            for old, new in zip(training.scores, tried.scores, strict=True)
        ]
        cases, refined = cleaned(training.cases, chosen), cleaned(training.refined, chosen)
        training = replace(training, cases=cases, scores=scores, refined=refined)
        return LearnedStage({"in_one_piece": np.array(chosen, int)}, training)


def largest_pieces(soft: SoftLabels, indices: Collection[int]) -> SoftLabels:
    """Keep only the largest connected piece of each chosen structure."""
    kept = {
        n: _largest_piece(region, soft.grid) for n, region in soft.regions.items() if n in indices
    }
    return SoftLabels(soft.grid, soft.regions | kept)


def smoothed(labelling: Labelling, smoothness: float) -> Labelling:
    """With the graph cut's labels, if there is to be one."""
    if not smoothness:
        return labelling
    scan = labelling.view.fine
    labels = graph_cut(labelling.probabilities.resampled(scan.grid), scan, smoothness=smoothness)
    return replace(labelling, probabilities=SoftLabels.of(labels))


def _cleaned(labelling: Labelling, indices: Collection[int]) -> Labelling:
    return replace(labelling, probabilities=largest_pieces(labelling.probabilities, indices))


def _largest_piece(region: Region, grid: Grid) -> Region:
    pieces, count = label(region.values > 0.5, np.ones((3, 3, 3)))
    if count < 2:
        return region
    largest = int(np.bincount(pieces[pieces > 0]).argmax())
    cut_off = {
        int(piece)
        for axis, (span, size) in enumerate(zip(region.box, grid.shape, strict=True))
        for end, at_edge in ((0, span.start == 0), (-1, span.stop == size))
        if at_edge
        for piece in np.unique(pieces.take(end, axis))
    }
    # Pieces that both leave the view may be joined beyond it.
    strays = ~np.isin(pieces, [0, *(cut_off if largest in cut_off else [largest])])
    # The fringe goes too, or it could rise again on the scan's own grid.
    return Region(region.box, np.where(dilate(strays, 1), 0, region.values))
