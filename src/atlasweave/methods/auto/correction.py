"""A round of the corrector, a small network that moves each structure's boundary."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from atlasweave.learning.corrector import correct, examples_from
from atlasweave.learning.features import FeatureImages
from atlasweave.learning.network import Examples, Network, train_network
from atlasweave.library.arrays import Arrays
from atlasweave.library.library import Library
from atlasweave.library.settings import Settings
from atlasweave.methods.auto.leave_one_out import LeftOutCase, Training
from atlasweave.methods.auto.regions import PlacedAtlas, fusion_mm
from atlasweave.methods.auto.stage import LearnedStage
from atlasweave.methods.auto.state import Labelling
from atlasweave.methods.auto.structure_registration import register_structures
from atlasweave.runtime.execution import spread
from atlasweave.runtime.progress import tracked_map

_FOLDS = 4
_EXAMPLES_PER_CASE, _MOST_EXAMPLES = 35_000, 840_000
_MOST_REGISTERED = 12
_GOOD_ENOUGH_DICE = 0.92


@dataclass(frozen=True)
class Correction:
    name: str
    unit_mm: float
    radius: float
    """How far a boundary may move, in units."""
    is_second: bool = False
    """The second round works on the fine grid."""
    registers: bool = False
    """Whether the atlases are first aligned again, around each of the worst structures."""

    @classmethod
    def first(cls, settings: Settings) -> Correction:
        return cls("first_correction", fusion_mm(settings), radius=4)

    @classmethod
    def second(cls, settings: Settings, registers: bool) -> Correction:
        return cls("second_correction", settings.fine_mm, 3, is_second=True, registers=registers)

    def apply(self, library: Library, parameters: Arrays, labelling: Labelling) -> Labelling:
        weights = dict(parameters)
        indices = weights.pop("registered").tolist()
        if self.is_second:
            labelling = _registered(library, indices if self.registers else (), labelling)
        return self._corrected(labelling, Network.from_arrays(weights))

    def learn(self, library: Library, training: Training) -> LearnedStage | None:
        indices, cases = _worst_structures(training) if self.registers else [], training.cases
        if self.is_second:
            register = partial(_registered_case, library, indices)
            cases = spread("Aligning single structures", register, cases)
        networks = self._train(library, replace(training, cases=cases))
        if networks is None:
            return None
        *by_fold, final = networks

        def test(case: LeftOutCase) -> LeftOutCase:
            network = by_fold[case.subject % len(by_fold)]
            return replace(case, labelling=self._corrected(case.labelling, network))

        tested = training.with_cases(tracked_map("Testing the corrector", test, cases))
        if tested.mean_dice <= training.mean_dice:
            return None
        return LearnedStage({**final.arrays(), "registered": np.array(indices, int)}, tested)

    def _train(self, library: Library, training: Training) -> list[Network] | None:
        """A network for each fold, which never saw that fold, and then one that saw them all."""
        cases, seed = training.cases, library.settings.seed
        folds = min(_FOLDS, len({case.subject for case in cases}))

        def gather(case: LeftOutCase) -> list[Examples]:
            if case.atlas.name not in training.training_atlases:
                return []
            images = self._images(case.labelling)
            truth = case.truth().resampled(images.scan.grid)
            count = min(_EXAMPLES_PER_CASE, _MOST_EXAMPLES // len(cases))
            return examples_from(images, truth, case.atlas.indices, count=count, seed=seed)

        def train(fold: int) -> Network:
            examples = Examples.joined(by_fold[fold])
            return train_network(examples, len(library.structures), seed=seed + fold)

        found = list(zip(cases, tracked_map("Collecting their errors", gather, cases), strict=True))
        by_fold = [
            [part for case, parts in found if case.subject % folds != fold for part in parts]
            for fold in range(folds + 1)
        ]
        if not all(by_fold):
            return None
        return tracked_map("Training the corrector", train, range(folds + 1))

    def _images(self, labelling: Labelling) -> FeatureImages:
        scan = labelling.view.fine if self.is_second else labelling.view.medium
        context = [soft.resampled(scan.grid) for soft in labelling.context]
        current = labelling.probabilities.resampled(scan.grid)
        return FeatureImages(scan, current, context, self.unit_mm, self.radius)

    def _corrected(self, labelling: Labelling, network: Network) -> Labelling:
        corrected = correct(self._images(labelling), network)
        return replace(labelling, uncorrected=labelling.probabilities, probabilities=corrected)


def _registered(library: Library, indices: Collection[int], labelling: Labelling) -> Labelling:
    """On the fine grid, the mean of the estimate and the atlases' new vote on some structures."""
    scan, placed = labelling.view.fine, PlacedAtlas.all_of(library, labelling.affines)
    last = labelling.probabilities.resampled(scan.grid)
    vote = register_structures(scan, last, placed, indices, library.settings)
    return replace(labelling, vote=vote, context=(last, vote), probabilities=vote.blended(last))


def _registered_case(library: Library, indices: Collection[int], case: LeftOutCase) -> LeftOutCase:
    return replace(case, labelling=_registered(library, indices, case.labelling))


def _worst_structures(training: Training) -> list[int]:
    dice = training.dice_by_structure
    poor = sorted((n for n in dice if dice[n] < _GOOD_ENOUGH_DICE), key=dice.__getitem__)
    return poor[:_MOST_REGISTERED]
