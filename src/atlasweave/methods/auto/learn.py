"""Learning from the atlases' own errors.

Whatever is chosen or promised here rests on out-of-fold results: no network is judged on an atlas
that it was trained on.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np

from atlasweave.learning.corrector import examples_from
from atlasweave.learning.network import Examples, Network, train_network
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Learned, Library
from atlasweave.localisation import locate
from atlasweave.methods.auto.finish import largest_pieces
from atlasweave.methods.auto.model import Model
from atlasweave.methods.auto.options import AutoOptions
from atlasweave.methods.auto.redraw import learn_redrawer
from atlasweave.methods.auto.regions import AtlasRegion
from atlasweave.methods.auto.rounds import Round, revisited, rounds_of
from atlasweave.methods.auto.trials import (
    Scores,
    Trial,
    by_structure,
    leave_one_out,
    mean_dice,
    scores_of,
)
from atlasweave.methods.auto.trust import Signs, Trust, signs_of
from atlasweave.runtime.execution import spread
from atlasweave.runtime.progress import tracked_map
from atlasweave.runtime.threads import thread_map

_FEWEST_TRIALS, _MOST_TRIALS = 8, 64
_BOXED_VOXELS_IN_HAND = 8e7
"""A trial holds about 20 bytes for each voxel in the box of each structure."""
_FOLDS = 4
_EXAMPLES_PER_TRIAL, _MOST_EXAMPLES = 35_000, 840_000
_SOUND_SHARE = 0.6
_MOST_REVISITED = 12
_GOOD_ENOUGH_DICE = 0.92


def prepare(library: Library, atlas: Atlas) -> None:
    """Derive all that `auto` needs of one atlas, unless it is stored already."""
    locate.prepare(library, atlas)
    AtlasRegion.of(atlas, library.settings)
    atlas.scan_fingerprint()


def learn(library: Library) -> Learned:
    options = AutoOptions()
    trials = leave_one_out(library, options, trial_count(library))
    if len(trials) < 2:
        return Learned()
    model, trials, scores = learn_corrector(library, trials, options)
    teachers = _teachers(trials, scores)
    sound = [own for own in trials if own.atlas.name in teachers]
    redrawer, redrawn = learn_redrawer(library, sound) or (None, [])
    in_one_piece, trials, scores = learn_clean_up(trials, scores)
    model = replace(model, in_one_piece=in_one_piece, redrawer=redrawer)
    trust = _learn_trust(library, trials, scores, [_cleaned(in_one_piece, own) for own in redrawn])
    atlas_dice = {
        trial.atlas.name: {library.structures[n - 1].id: dice for n, dice in own.items()}
        for trial, own in zip(trials, scores, strict=True)
    }
    return Learned(replace(model, trust=trust).arrays(), atlas_dice)


def trial_count(library: Library) -> int:
    """How many atlases to label from the others: as many as fit in memory together."""
    regions = (AtlasRegion.of(atlas, library.settings) for atlas in library.atlases)
    boxed = float(np.mean([own.boxed_voxels for own in regions]))
    affordable = _BOXED_VOXELS_IN_HAND / max(boxed, 1)
    return int(np.clip(affordable, _FEWEST_TRIALS, _MOST_TRIALS))


def learn_corrector(
    library: Library, trials: list[Trial], options: AutoOptions
) -> tuple[Model, list[Trial], Scores]:
    """Train round after round, and keep them up to the one that scores best."""
    model, scores = Model(), scores_of(trials)
    teachers, best = _teachers(trials, scores), (model, trials, scores)
    for step in rounds_of(library.settings)[: options.corrections]:
        if model.networks:
            model = replace(model, revisited=_worst_structures(scores) if options.revisit else ())
            again = partial(_revisit_one, library, model.revisited)
            trials = spread("Aligning structures again", again, trials)
        if not (fitted := _cross_fit(library, trials, step, teachers)):
            break
        network, trials = fitted
        model, scores = replace(model, networks=(*model.networks, network)), scores_of(trials)
        if mean_dice(scores) > mean_dice(best[2]):
            best = model, trials, scores
    return best


def learn_clean_up(
    trials: Sequence[Trial], scores: Scores
) -> tuple[tuple[int, ...], list[Trial], Scores]:
    """Find the structures that gain from keeping only their largest piece."""
    before = by_structure(scores)
    tidy = thread_map(lambda trial: _cleaned(before, trial).dice(), trials)
    chosen = tuple(n for n, dice in by_structure(tidy).items() if dice > before[n])
    final = [
        own | {n: other[n] for n in chosen if n in own}
        for own, other in zip(scores, tidy, strict=True)
    ]
    return chosen, thread_map(partial(_cleaned, chosen), trials), final


def _cleaned(indices: Collection[int], trial: Trial) -> Trial:
    *earlier, last = trial.draft.beliefs
    return trial.believing(*earlier, largest_pieces(last, indices))


def _learn_trust(
    library: Library, trials: Sequence[Trial], scores: Scores, redrawn: Sequence[Trial]
) -> Trust | None:
    def signs(own: Sequence[Trial]) -> dict[str, Signs]:
        return dict(thread_map(lambda t: (t.atlas.name, signs_of(t.draft.beliefs)), own))

    before, after = signs(trials), signs(redrawn)
    fits = [(trial.draft.agreement, trial.draft.mismatch) for trial in trials]
    trust = Trust.fit(list(before.values()), scores, fits, len(library.structures))
    return trust and trust.shifted([before[name] for name in after], list(after.values()))


def _teachers(trials: Sequence[Trial], scores: Scores) -> set[str]:
    """The atlases worth learning from. Labels that fusion misses grossly are likely wrong."""
    means = np.array([np.mean(list(own.values())) for own in scores])
    sound = means >= _SOUND_SHARE * np.median(means)
    return {trial.atlas.name for trial in compress(trials, sound)}


def _cross_fit(
    library: Library, trials: Sequence[Trial], step: Round, teachers: Collection[str]
) -> tuple[Network, list[Trial]] | None:
    """A network trained on all trials, and each trial corrected by one that never saw it."""
    seed, folds = library.settings.seed, min(_FOLDS, len(trials))

    def gather(trial: Trial) -> list[Examples]:
        if trial.atlas.name not in teachers:
            return []
        scene, known = step.scene(trial.draft), trial.atlas.indices
        truth = trial.truth().resampled(scene.scan.grid)
        count = min(_EXAMPLES_PER_TRIAL, _MOST_EXAMPLES // len(trials))
        return examples_from(scene, truth, known, count=count, seed=seed)

    def train(fold: int) -> Network:
        return train_network(
            Examples.joined(lessons[fold]), len(library.structures), seed=seed + fold
        )

    def correct(n: int) -> Trial:
        return replace(trials[n], draft=step.corrected(trials[n].draft, networks[n % folds]))

    examples = tracked_map("Collecting their errors", gather, trials)
    lessons = [
        [part for n, own in enumerate(examples) if n % folds != fold for part in own]
        for fold in range(folds + 1)
    ]
    if not all(lessons):
        return None
    networks = tracked_map("Training the corrector", train, range(folds + 1))
    return networks[folds], tracked_map("Testing the corrector", correct, range(len(trials)))


def _worst_structures(scores: Scores) -> tuple[int, ...]:
    dice = by_structure(scores)
    poor = sorted((n for n in dice if dice[n] < _GOOD_ENOUGH_DICE), key=dice.__getitem__)
    return tuple(poor[:_MOST_REVISITED])


def _revisit_one(library: Library, indices: Collection[int], trial: Trial) -> Trial:
    return replace(trial, draft=revisited(trial.draft, library, indices))
