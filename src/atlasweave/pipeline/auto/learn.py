"""Learning from the atlases themselves: each is labelled from the others, and errors are studied.

Whatever is chosen or promised here rests on out-of-fold results: no network is judged on an atlas
that it was trained on.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from atlasweave.fusion.corrector import examples_from
from atlasweave.fusion.network import Examples, Network, train_network
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Learned, Library
from atlasweave.pipeline import locate
from atlasweave.pipeline.auto.draft import Draft, make_draft
from atlasweave.pipeline.auto.finish import largest_pieces
from atlasweave.pipeline.auto.model import Model
from atlasweave.pipeline.auto.options import AutoOptions
from atlasweave.pipeline.auto.regions import AtlasRegion
from atlasweave.pipeline.auto.rounds import Round, revisited, rounds_of
from atlasweave.pipeline.auto.trust import Trust, signs_of
from atlasweave.pipeline.execution import spread
from atlasweave.pipeline.task import Target
from atlasweave.runtime.progress import tracked_map
from atlasweave.runtime.threads import thread_map

_MOST_TRIALS = 24
_FOLDS = 4
_EXAMPLES = 700_000
_MOST_REVISITED = 10
_GOOD_ENOUGH_DICE = 0.9
_WORTHWHILE_GAIN = 0.005


def prepare(library: Library, atlas: Atlas) -> None:
    """Derive all that `auto` needs of one atlas, unless it is stored already."""
    locate.prepare(library, atlas)
    AtlasRegion.of(atlas, library.settings)


@dataclass(frozen=True, eq=False)
class _Trial:
    """An atlas in the role of a new scan."""

    atlas: Atlas
    draft: Draft

    def truth(self) -> SoftLabels:
        return SoftLabels.of(self.atlas.labels())

    def dice(self, *beliefs: SoftLabels) -> list[dict[int, float]]:
        """Of each belief, or of the last, on the fine grid."""
        grid = self.draft.view.fine.grid
        truth = self.truth().resampled(grid)
        missed = dict.fromkeys(self.atlas.indices, 0.0)
        return [
            missed | own.resampled(grid).dice(truth) for own in beliefs or self.draft.beliefs[-1:]
        ]


def learn(library: Library, options: AutoOptions | None = None) -> Learned:
    distinct = list({atlas.folder: atlas for atlas in library.atlases}.values())
    if len(distinct) < 2:
        return Learned()
    options = options or AutoOptions()
    places = np.linspace(0, len(distinct) - 1, min(len(distinct), _MOST_TRIALS)).round()
    left_out = [distinct[int(place)] for place in places]
    drafted = spread("Labelling atlases from each other", partial(_try, library, options), left_out)
    trials = [trial for trial in drafted if trial]
    if len(trials) < 2:
        return Learned()

    model, scores = Model(), _scores(trials)
    for step in rounds_of(library.settings)[: options.corrections]:
        changed, chosen = trials, model.revisited
        if model.networks:
            changed, chosen = _revisit(library, trials, scores if options.revisit else [])
        network, changed = _cross_fit(library, changed, step)
        changed_scores = _scores(changed)
        if _mean(changed_scores) <= _mean(scores):
            break
        model = replace(model, networks=(*model.networks, network), revisited=chosen)
        trials, scores = changed, changed_scores
    return _conclude(library, model, trials, scores)


def _try(library: Library, options: AutoOptions, atlas: Atlas) -> _Trial | None:
    others = tuple(other for other in library.atlases if other.folder != atlas.folder)
    draft = make_draft(
        replace(library, atlases=others), Target(atlas.scan(), atlas.upright), options
    )
    return _Trial(atlas, draft) if draft and draft.beliefs[-1].regions else None


def _cross_fit(
    library: Library, trials: Sequence[_Trial], step: Round
) -> tuple[Network, list[_Trial]]:
    """A network trained on all trials, and each trial corrected by one that never saw it."""
    seed, folds = library.settings.seed, min(_FOLDS, len(trials))

    def gather(trial: _Trial) -> list[Examples]:
        scene, count = step.scene(trial.draft), _EXAMPLES // len(trials)
        truth = trial.truth().resampled(scene.scan.grid)
        return examples_from(scene, truth, trial.atlas.indices, count=count, seed=seed)

    def train(fold: int) -> Network:
        kept = [part for n, own in enumerate(examples) if n % folds != fold for part in own]
        return train_network(Examples.joined(kept), len(library.structures), seed=seed + fold)

    def correct(n: int) -> _Trial:
        return replace(trials[n], draft=step.corrected(trials[n].draft, networks[n % folds]))

    examples = tracked_map("Collecting their errors", gather, trials)
    networks = tracked_map("Training the corrector", train, range(folds + 1))
    return networks[folds], tracked_map("Testing the corrector", correct, range(len(trials)))


def _revisit(
    library: Library, trials: Sequence[_Trial], scores: Sequence[dict[int, float]]
) -> tuple[list[_Trial], tuple[int, ...]]:
    """Align the worst structures again, and keep that for those where it helps."""
    before = _by_structure(scores)
    worst = sorted((n for n in before if before[n] < _GOOD_ENOUGH_DICE), key=before.__getitem__)
    again = partial(_revisit_one, library, worst[:_MOST_REVISITED])
    tried = spread("Aligning structures again", again, trials)
    after = _by_structure(_scores(tried))
    chosen = tuple(sorted(n for n in before if after[n] > before[n] + _WORTHWHILE_GAIN))

    def only_chosen(trial: _Trial) -> _Trial:
        *older, last, second, blend = trial.draft.beliefs
        kept = (
            SoftLabels(
                last.grid, last.regions | {n: own.regions[n] for n in chosen if n in own.regions}
            )
            for own in (second, blend)
        )
        return replace(trial, draft=replace(trial.draft, beliefs=(*older, last, *kept)))

    return [only_chosen(trial) for trial in tried], chosen


def _revisit_one(library: Library, indices: Collection[int], trial: _Trial) -> _Trial:
    return replace(trial, draft=revisited(trial.draft, library, indices))


def _conclude(
    library: Library, model: Model, trials: Sequence[_Trial], scores: Sequence[dict[int, float]]
) -> Learned:
    """Choose the clean-up, and learn how far to trust a result."""

    def cleaned(trial: _Trial, indices: Collection[int]) -> SoftLabels:
        return largest_pieces(trial.draft.beliefs[-1], indices)

    whole = _by_structure(scores)
    tidy = thread_map(lambda trial: trial.dice(cleaned(trial, whole))[0], trials)
    chosen = tuple(n for n, dice in _by_structure(tidy).items() if dice > whole[n])
    final = [
        own | {n: other[n] for n in chosen if n in own}
        for own, other in zip(scores, tidy, strict=True)
    ]
    signs = thread_map(lambda own: signs_of(cleaned(own, chosen), own.draft.beliefs[0]), trials)
    likeness = np.array([trial.draft.likeness for trial in trials])
    trust = Trust.fit(signs, final, likeness, len(library.structures))
    atlas_dice = {
        trial.atlas.name: {library.structures[n - 1].id: dice for n, dice in own.items()}
        for trial, own in zip(trials, final, strict=True)
    }
    return Learned(replace(model, in_one_piece=chosen, trust=trust).arrays(), atlas_dice)


def _scores(trials: Sequence[_Trial]) -> list[dict[int, float]]:
    return thread_map(lambda trial: trial.dice()[0], trials)


def _by_structure(scores: Sequence[dict[int, float]]) -> dict[int, float]:
    indices = sorted(set().union(*scores))
    return {n: float(np.mean([own[n] for own in scores if n in own])) for n in indices}


def _mean(scores: Sequence[dict[int, float]]) -> float:
    return float(np.mean(list(_by_structure(scores).values())))
