"""The corrector's rounds. Labelling and learning step through them alike."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from atlasweave.learning.corrector import correct
from atlasweave.learning.features import Scene
from atlasweave.learning.network import Network
from atlasweave.library.library import Library
from atlasweave.library.settings import Settings
from atlasweave.methods.auto.draft import Draft
from atlasweave.methods.auto.regions import fusion_mm
from atlasweave.methods.auto.revisit import revisit


@dataclass(frozen=True)
class Round:
    grid: str
    """Which of a view's two scans it works on."""
    unit_mm: float
    reach: float
    """How far a boundary may move, in units."""
    memory: int
    """How many beliefs it sees besides the last."""

    def scene(self, draft: Draft) -> Scene:
        scan = getattr(draft.view, self.grid)
        seen = draft.beliefs[-1 - self.memory :]
        *earlier, current = (belief.resampled(scan.grid) for belief in seen)
        return Scene(scan, current, earlier, self.unit_mm, self.reach)

    def corrected(self, draft: Draft, network: Network) -> Draft:
        return replace(draft, beliefs=(*draft.beliefs, correct(self.scene(draft), network)))


def rounds_of(settings: Settings) -> list[Round]:
    """One round for each grid. A second on the same grid does not help."""
    first = Round("medium", fusion_mm(settings), reach=4, memory=2)
    if first.unit_mm == settings.fine_mm:
        return [first]
    return [first, Round("fine", settings.fine_mm, reach=3, memory=2)]


def revisited(draft: Draft, library: Library, indices: Collection[int]) -> Draft:
    """The draft with two more beliefs: the second alignment's, and its mean with the last."""
    last = draft.beliefs[-1].resampled(draft.view.fine.grid)
    again = revisit(draft.view.fine, last, draft.placed(library), indices, library.settings)
    beliefs = *draft.beliefs[:-1], last, again, again.blended(last)
    return replace(draft, beliefs=beliefs, vote=again)
