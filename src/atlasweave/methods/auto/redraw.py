"""The U-Net's second opinion, and how much it counts beside the corrector's.

The two err in different ways, so their mix tends to beat both.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from atlasweave.image.soft_labels import Region, SoftLabels, side_by_side
from atlasweave.learning.corrector import centred
from atlasweave.learning.unet.drawing import drawn
from atlasweave.learning.unet.layers import UNet
from atlasweave.learning.unet.lessons import Lesson
from atlasweave.learning.unet.training import train_unet
from atlasweave.library.library import Library
from atlasweave.methods.auto.draft import Draft
from atlasweave.methods.auto.trials import Trial
from atlasweave.runtime.threads import thread_map

_FEWEST_ERRORS_PER_TRIAL = 300
_ERRORS_PER_STEP = 5
_FEWEST_STEPS, _MOST_STEPS = 1200, 4500
_HELD_OUT_EVERY = 4
_SHARE_OF_STEPS_ON_ALL = 0.3
_LEAST_SHARE, _MOST_SHARE = 0.15, 0.7


@dataclass(frozen=True, eq=False)
class Redrawer:
    unet: UNet
    shares: np.ndarray
    """The U-Net's share in each structure's probabilities, by index."""

    def arrays(self) -> dict[str, np.ndarray]:
        return self.unet.arrays() | {"shares": self.shares}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Redrawer:
        others = {name: own for name, own in arrays.items() if name != "shares"}
        return cls(UNet.from_arrays(others), arrays["shares"])

    def redrawn(self, draft: Draft) -> Draft:
        return _mixed(draft, _opinion(draft, self.unet), self.shares)


def learn_redrawer(
    library: Library, trials: Sequence[Trial]
) -> tuple[Redrawer, list[Trial]] | None:
    """With it come some trials, redrawn before the U-Net had seen them.

    None if the trials leave too little to learn, or if the U-Net is of no use on those.
    """
    errors = thread_map(lambda trial: trial.wrong_voxels(), trials)
    if len(trials) < 2 or np.mean(errors) < _FEWEST_ERRORS_PER_TRIAL:
        return None
    steps = int(np.clip(sum(errors) / _ERRORS_PER_STEP, _FEWEST_STEPS, _MOST_STEPS))
    lessons = thread_map(lambda t: Lesson.of(t.draft.view.fine, t.draft.vote, t.truth()), trials)
    spacing_mm = np.median([own.sheet.scan.grid.spacing_mm for own in lessons], axis=0)
    seed, last_steps = library.settings.seed, int(_SHARE_OF_STEPS_ON_ALL * steps)
    unet = UNet.untrained(spacing_mm, len(library.structures), seed)
    others = [own for n, own in enumerate(lessons) if n % _HELD_OUT_EVERY]
    unet = train_unet(unet, others, steps - last_steps, seed=seed, title="Training the U-Net")

    held_out = trials[::_HELD_OUT_EVERY]
    opinions = [_opinion(trial.draft, unet) for trial in held_out]
    shares = best_shares(
        [(t.draft.beliefs[-1], own, t.truth()) for t, own in zip(held_out, opinions, strict=True)],
        len(library.structures),
    )
    if shares.max() < _LEAST_SHARE:
        return None
    tested = [
        replace(trial, draft=_mixed(trial.draft, own, shares))
        for trial, own in zip(held_out, opinions, strict=True)
    ]
    title = "Training it on all atlases"
    unet = train_unet(unet, lessons, last_steps, seed=seed + 1, pace=0.5, title=title)
    return Redrawer(unet, shares), tested


def best_shares(
    cases: Sequence[tuple[SoftLabels, SoftLabels, SoftLabels]], structure_count: int
) -> np.ndarray:
    """The second belief's shares that bring its mix with the first nearest to the third, the truth.

    A few cases say little of one structure, so each share is drawn half-way to the common one.
    """
    gains, spreads = np.zeros((2, structure_count + 1))
    for first, second, truth in cases:
        first, truth = first.resampled(second.grid), truth.resampled(second.grid)
        for index, region in truth.regions.items():
            _, (own, other, right) = side_by_side([first, second, truth], index)
            gains[index] += np.vdot(right - own, other - own) / region.values.sum()
            spreads[index] += np.vdot(other - own, other - own) / region.values.sum()
    common = gains.sum() / (spreads.sum() + 1e-9)
    separate = np.clip((gains + 1e-9 * common) / (spreads + 1e-9), 0, 1)
    return np.clip((separate + common) / 2, 0, _MOST_SHARE)


def _opinion(draft: Draft, unet: UNet) -> SoftLabels:
    return centred(drawn(draft.view.fine, draft.vote, unet))


def _mixed(draft: Draft, opinion: SoftLabels, shares: np.ndarray) -> Draft:
    last, regions = draft.beliefs[-1].resampled(opinion.grid), {}
    for index in sorted(last.regions.keys() | opinion.regions.keys()):
        box, (own, other) = side_by_side([last, opinion], index)
        if mix := Region(box, own + np.float32(shares[index]) * (other - own)).trimmed():
            regions[index] = mix
    # Where the two disagree, their mix is unsure, and would otherwise be drawn too small.
    return replace(draft, beliefs=(*draft.beliefs[:-1], centred(SoftLabels(last.grid, regions))))
