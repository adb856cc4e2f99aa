"""What every stage after the vote can do."""

from dataclasses import dataclass
from typing import Protocol

from atlasweave.library.arrays import Arrays
from atlasweave.library.library import Library
from atlasweave.methods.auto.leave_one_out import Training
from atlasweave.methods.auto.state import Labelling


@dataclass(frozen=True, eq=False)
class LearnedStage:
    parameters: Arrays
    training: Training
    """As the stage leaves it. No network is judged on an atlas that it was trained on."""


class Stage(Protocol):
    @property
    def name(self) -> str:
        """Its key in a stored model."""

    def learn(self, library: Library, training: Training) -> LearnedStage | None:
        """None if the stage does not help this library."""

    def apply(self, library: Library, parameters: Arrays, labelling: Labelling) -> Labelling: ...
