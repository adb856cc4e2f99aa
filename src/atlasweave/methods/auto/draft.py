"""From a scan to the atlases' fused opinion: correspond, select, align and fuse."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from atlasweave.alignment.deformable import LEVELS, Aligner
from atlasweave.image.intensity import measured_box
from atlasweave.image.resample import Warp
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.target import Target
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Library
from atlasweave.library.settings import Settings
from atlasweave.localisation.atlas_region import fine_image
from atlasweave.localisation.locate import Location, Search
from atlasweave.methods.auto.fuse import Aligned, fuse
from atlasweave.methods.auto.options import AutoOptions
from atlasweave.methods.auto.regions import AtlasRegion, Placed, View, expected_box
from atlasweave.runtime.execution import spread

_FEWEST_VOTERS = 4
_AUDITION = AutoOptions(atlases=2, patches=False)


@dataclass(frozen=True, eq=False)
class Draft:
    view: View
    affines: dict[str, np.ndarray]
    """Of the atlases that voted, best first."""
    beliefs: tuple[SoftLabels, ...]
    """What each stage so far has made of the scan. The last is the best."""
    vote: SoftLabels
    """The atlases' own latest word."""
    agreement: float
    """The share of the forests' votes that agree on where the region is."""
    mismatch: float
    """How unlike the scan the aligned atlases remain, in descriptor grey levels."""

    def placed(self, library: Library) -> list[Placed]:
        atlases = {atlas.name: atlas for atlas in library.atlases}
        return [
            Placed(AtlasRegion.of(atlases[name], library.settings), affine)
            for name, affine in self.affines.items()
        ]


def make_draft(library: Library, target: Target, options: AutoOptions) -> Draft | None:
    """None if the labelled region is out of view."""
    measured = measured_box(target.scan.voxels)
    if measured is None:
        return None
    target = replace(target, scan=target.scan.crop(measured))
    return _draft_at(_best_location(library, target), library, target, options)


def _best_location(library: Library, target: Target) -> Location:
    """Where the forests are in two minds, the place at which aligned atlases fit best."""
    search = Search(library, target)
    priors = {search.settle(own): own.plausibility for own in search.contenders()}

    def misfit(location: Location) -> float:
        draft = _draft_at(location, library, target, _AUDITION)
        if draft is None or not draft.mismatch:  # none of the structures would be in view
            return np.inf
        return draft.mismatch / (draft.agreement + 1e-3) ** 0.15 / priors[location] ** 0.4

    return min(priors, key=misfit) if len(priors) > 1 else next(iter(priors))


def _draft_at(
    location: Location, library: Library, target: Target, options: AutoOptions
) -> Draft | None:
    settings = library.settings
    ranked = sorted(library.atlases, key=lambda atlas: -location.fits[atlas.name])
    chosen = choose_voters(ranked, options.atlases)
    affines = {atlas.name: location.affines[atlas.name] for atlas in chosen}
    placed = [Placed(AtlasRegion.of(atlas, settings), affines[atlas.name]) for atlas in chosen]
    box = expected_box(target.scan.grid, placed, settings)
    if box is None:
        return None
    view = View.of(fine_image(target.scan, box, settings), settings)
    aligner = Aligner(view.fine, settings.medium_mm, LEVELS if options.deformable else ())
    tasks = [(atlas, affines[atlas.name]) for atlas in chosen]
    warps = spread("Aligning atlases", partial(_align, aligner, settings), tasks)
    aligned = [Aligned(own.region, warp) for own, warp in zip(placed, warps, strict=True)]
    beliefs, mismatch = fuse(view, aligned, settings, options)
    return Draft(view, affines, beliefs, beliefs[-1], location.agreement, mismatch)


def choose_voters(ranked: Sequence[Atlas], count: int) -> list[Atlas]:
    """The best atlases, and as many more as it takes for each structure to have a few voters."""
    chosen = list(ranked[:count])
    voters = Counter(index for atlas in chosen for index in atlas.indices)
    for atlas in ranked[count:]:
        if any(voters[index] < min(count, _FEWEST_VOTERS) for index in atlas.indices):
            chosen.append(atlas)
            voters.update(atlas.indices)
    return chosen


def _align(aligner: Aligner, settings: Settings, task: tuple[Atlas, np.ndarray]) -> Warp:
    region = AtlasRegion.of(task[0], settings)
    return aligner.align(region.view.fine, Warp(task[1]), focus=region.focus)
