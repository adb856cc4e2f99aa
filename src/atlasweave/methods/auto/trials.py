"""Atlases in the role of new scans, each labelled from the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.target import Target
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Library
from atlasweave.methods.auto.draft import Draft, make_draft
from atlasweave.methods.auto.options import AutoOptions
from atlasweave.runtime.execution import spread
from atlasweave.runtime.threads import thread_map

Scores = Sequence[dict[int, float]]
"""For each trial, Dice by structure index."""


@dataclass(frozen=True, eq=False)
class Trial:
    atlas: Atlas
    draft: Draft

    def truth(self) -> SoftLabels:
        return SoftLabels.of(self.atlas.labels())

    def believing(self, *beliefs: SoftLabels) -> Trial:
        return replace(self, draft=replace(self.draft, beliefs=beliefs))

    def dice(self) -> dict[int, float]:
        """Of the last belief, on the atlas's own grid."""
        truth = self.truth()
        return self.draft.beliefs[-1].resampled(truth.grid).dice(truth)

    def wrong_voxels(self) -> int:
        """Of the last belief, on the fine grid."""
        grid = self.draft.view.fine.grid
        found, true = (
            own.resampled(grid).labels() for own in (self.draft.beliefs[-1], self.truth())
        )
        return int(np.count_nonzero(found.voxels != true.voxels))


def leave_one_out(library: Library, options: AutoOptions, most: int) -> list[Trial]:
    """Trials of at most so many atlases, spread evenly. A lone atlas has none."""
    distinct = list({atlas.scan_fingerprint(): atlas for atlas in library.atlases}.values())
    if len(distinct) < 2:
        return []
    places = np.linspace(0, len(distinct) - 1, min(len(distinct), most)).round()
    left_out = [distinct[int(place)] for place in places]
    trials = spread("Labelling atlases from each other", partial(_try, library, options), left_out)
    return [trial for trial in trials if trial]


def scores_of(trials: Sequence[Trial]) -> Scores:
    return thread_map(Trial.dice, trials)


def by_structure(scores: Scores) -> dict[int, float]:
    indices = sorted(set().union(*scores))
    return {n: float(np.mean([own[n] for own in scores if n in own])) for n in indices}


def mean_dice(scores: Scores) -> float:
    return float(np.mean(list(by_structure(scores).values())))


def _try(library: Library, options: AutoOptions, atlas: Atlas) -> Trial | None:
    own = atlas.scan_fingerprint()
    others = tuple(other for other in library.atlases if other.scan_fingerprint() != own)
    draft = make_draft(
        replace(library, atlases=others), Target(atlas.scan(), atlas.orientation), options
    )
    return Trial(atlas, draft) if draft else None
