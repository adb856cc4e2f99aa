"""What is usual for each structure, and the Dice to expect of a result that departs from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np

from atlasweave.image.resample import rescale_scan
from atlasweave.image.soft_labels import Region, SoftLabels
from atlasweave.methods.auto.state import Voted

_BLUR_SLOPE, _DEPARTURE_SLOPE, _SMALLNESS_SLOPE = 0.8, 1.3, 0.4
"""Of the log odds against a structure. They were fitted to held-out atlases of several anatomies,
both sound and made to fail, as one library has too few failures to learn them from."""
_FAR_DEPARTURE = 1.3
_FEWEST_TO_TRIM = 10
"""With so many atlases, the most extreme one does not set a structure's range."""

type Dice = Mapping[int, float]


class Traits(NamedTuple):
    """What can be seen of one structure in a result, without its truth."""

    volume_ml: float
    grey: float
    """Its mean level in the first channel."""
    blur: float
    """The log of the Dice that its own probabilities expect to lose."""
    departure: float
    """The log of the Dice that it loses against the vote."""
    is_cut: bool
    """Whether it touches the edge of the view."""


class _Range(NamedTuple):
    least: float
    median: float
    most: float


def traits_of(voted: Voted, found: SoftLabels) -> dict[int, Traits]:
    """For each structure that is likelier than not somewhere."""
    grid = found.grid
    votes, scan = voted.vote.resampled(grid).regions, rescale_scan(voted.channels[0], grid)
    traits = {}
    for index, region in found.regions.items():
        chosen = region.values > 0.5
        if size := np.count_nonzero(chosen):
            traits[index] = Traits(
                size * grid.voxel_ml,
                float(scan.voxels[region.box][chosen].mean()),
                _log_loss(region, region, chosen),
                _log_loss(votes.get(index), region, chosen),
                any(
                    (span.start == 0 and chosen.take(0, axis).any())
                    or (span.stop == grid.shape[axis] and chosen.take(-1, axis).any())
                    for axis, span in enumerate(region.box)
                ),
            )
    return traits


def _log_loss(belief: Region | None, region: Region, chosen: np.ndarray) -> float:
    """Of the soft Dice between some probabilities and the `chosen` voxels of a region."""
    if belief is None:
        return 0
    shared = belief.within(region.box)[chosen].sum()
    return float(np.log(1.01 - 2 * shared / (np.count_nonzero(chosen) + belief.values.sum())))


@dataclass(frozen=True, eq=False)
class QualityEstimator:
    """What the atlases show. The first three tables' rows start with a structure's index."""

    dice: np.ndarray
    """Each atlas's, when labelled from the others. A lone subject has none."""
    losses: np.ndarray
    """The blur and the departure of held-out atlases' results."""
    truths: np.ndarray
    """The volume and the grey level of the atlases' own labels."""
    fits: np.ndarray
    """Each atlas's agreement, mismatch and asymmetry, with the others aligned to it."""

    @classmethod
    def fit(
        cls,
        truths: Sequence[Mapping[int, Traits]],
        dice: Sequence[Dice] = (),
        results: Sequence[Mapping[int, Traits]] = (),
        fits: Sequence[tuple[float, float, float]] = (),
    ) -> QualityEstimator:
        scores = [row for each in dice for row in each.items()]
        losses = [(n, t.blur, t.departure) for each in results for n, t in each.items()]
        drawn = [(n, t.volume_ml, t.grey) for each in truths for n, t in each.items()]
        tables = (np.reshape(rows, (-1, 3)) for rows in (losses, drawn, fits))
        return cls(np.reshape(scores, (-1, 2)), *tables)

    def arrays(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def joined(self, other: QualityEstimator) -> QualityEstimator:
        pairs = zip(self.arrays().values(), other.arrays().values(), strict=True)
        return QualityEstimator(*map(np.vstack, pairs))

    @cached_property
    def usual_dice(self) -> dict[int, float]:
        return _by_index(self.dice, np.median) if self.losses.size else {}

    @cached_property
    def volumes_ml(self) -> dict[int, _Range]:
        return _by_index(self.truths[:, :2], _range)

    @cached_property
    def greys(self) -> dict[int, _Range]:
        return _by_index(self.truths[:, ::2], _range)

    def usual_losses(self, index: int) -> np.ndarray:
        """Those of all structures, for one that no held-out atlas had."""
        own = self.losses[self.losses[:, 0] == index]
        return np.median((own if len(own) else self.losses)[:, 1:], axis=0)

    def excess(self, index: int, traits: Traits) -> tuple[float, float, float]:
        """What blur, departure and smallness each add to the log odds against a structure."""
        blur, departure = self.usual_losses(index)
        smallness = 0 if traits.is_cut else np.log(self.volumes_ml[index].median / traits.volume_ml)
        return (
            _BLUR_SLOPE * (traits.blur - blur),
            _DEPARTURE_SLOPE * (traits.departure - departure),
            _SMALLNESS_SLOPE * max(smallness, 0),
        )

    def departs_far(self, traits: Mapping[int, Traits]) -> bool:
        """Whether a result lies much further from its vote than the atlases' results did."""
        if not (traits and self.losses.size):
            return False
        departures = [seen.departure for seen in traits.values()]
        usual = [self.usual_losses(index)[1] for index in traits]
        return bool(np.exp(departures).sum() > _FAR_DEPARTURE * np.exp(usual).sum())

    def shares(self, first: Mapping[int, Traits], second: Mapping[int, Traits]) -> dict[int, float]:
        """The first of two results' weights. Each structure counts by the odds that it is right."""

        def odds(index: int, traits: Mapping[int, Traits]) -> float:
            return float(np.exp(-sum(self.excess(index, traits[index])))) if index in traits else 0

        return {
            index: odds(index, first) / (odds(index, first) + odds(index, second))
            for index in self.volumes_ml.keys() & {*first, *second}
        }

    def confidence(self, index: int, traits: Traits) -> float:
        """The Dice to expect."""
        usual = np.clip(self.usual_dice[index], 0.01, 0.99)
        return float(usual / (usual + (1 - usual) * np.exp(sum(self.excess(index, traits)))))


def projected[Case](votes: Mapping[Case, Dice], tested: Mapping[Case, Dice]) -> dict[Case, Dice]:
    """Each case's final Dice: as tested, or else its vote's with the usual share of error gone.

    A few tests say little of one structure, so each share is drawn towards the common one. A vote
    that mostly misses is seldom mended, and keeps more of its error.
    """
    errors: dict[int, np.ndarray] = {}
    for case, dice in tested.items():
        for index, value in dice.items():
            errors[index] = errors.get(index, 0) + np.array([1 - value, 1 - votes[case][index]])
    usual = np.mean([*errors.values()] or [np.zeros(2)], axis=0) / max(len(tested), 1) + 1e-6

    def final(index: int, dice: float) -> float:
        after, before = errors.get(index, 0) + 2 * usual
        return float(max(1 - (1 - dice) * (after / before) ** min(2 * dice, 1), 0))

    return {
        case: tested.get(case) or {index: final(index, value) for index, value in dice.items()}
        for case, dice in votes.items()
    }


def _by_index[T](table: np.ndarray, summary: Callable[[np.ndarray], T]) -> dict[int, T]:
    return {int(n): summary(table[table[:, 0] == n, 1]) for n in np.unique(table[:, 0])}


def _range(values: np.ndarray) -> _Range:
    ordered, trim = sorted(values.tolist()), len(values) >= _FEWEST_TO_TRIM
    return _Range(ordered[trim], float(np.median(ordered)), ordered[-1 - trim])
