"""From a scan to the atlases' vote: locate, select, align and fuse."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from atlasweave.alignment.deformable import Aligner, levels_for
from atlasweave.image.bias import without_bias
from atlasweave.image.intensity import measured_box
from atlasweave.image.resample import Warp
from atlasweave.image.target import Target
from atlasweave.image.volumes import Scan
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Library
from atlasweave.library.settings import Settings
from atlasweave.localisation.atlas_region import fine_image
from atlasweave.localisation.locate import Location, Search
from atlasweave.methods.auto.fuse import WarpedAtlas, fuse
from atlasweave.methods.auto.options import AutoOptions
from atlasweave.methods.auto.regions import AtlasRegion, PlacedAtlas, View, expected_box
from atlasweave.methods.auto.state import Labelling
from atlasweave.runtime.execution import spread

_FEWEST_VOTERS = 4
_QUICK_VOTE = AutoOptions(atlases=2, patches=False)
_CLEARLY_BETTER = 0.98
_FEWEST_FOR_ASYMMETRY, _ASYMMETRY_VOTE = 8, AutoOptions(atlases=6, patches=False)
_ASYMMETRY_OF_FIT = 0.002
"""Left-out heads correlate better with the atlases than their mirror images, by 0.1 to 1.4%."""
_AGREEMENT_POWER, _PRIOR_POWER = 0.15, 0.4
"""Mismatch varies far less than the votes do, so they and the prior only settle near ties."""


def initial_labelling(library: Library, target: Target, options: AutoOptions) -> Labelling | None:
    """None if the labelled region is out of view."""
    measured = measured_box(target.scan.voxels)
    if measured is None:
        return None
    target = replace(target, scan=target.scan.crop(measured))
    search = Search(library, target)
    location = best_location(search, library, target.scan)
    evenly = _gains_from_even_shading(location, library, target.scan)
    labelling = _vote_at(location, library, target.scan, options, evenly=evenly)
    if labelling and _mirror_image_fits_better(search, location, library, target.scan):
        return replace(labelling, may_be_mirrored=True)
    return labelling


def best_location(search: Search, library: Library, scan: Scan) -> Location:
    """Multi-start selection: of the places that the forests leave open, where atlases fit best."""
    priors = {search.settle(found): found.prior for found in search.contenders()}

    def misfit(location: Location) -> float:
        labelling = _vote_at(location, library, scan, _QUICK_VOTE, evenly=True)
        if labelling is None or not labelling.mismatch:  # none of the structures would be in view
            return np.inf
        agreement = (labelling.agreement + 1e-3) ** _AGREEMENT_POWER
        return labelling.mismatch / agreement / priors[location] ** _PRIOR_POWER

    return min(priors, key=misfit) if len(priors) > 1 else next(iter(priors))


def _mirror_image_fits_better(
    search: Search, location: Location, library: Library, scan: Scan
) -> bool:
    """For a nearly symmetric anatomy. It takes many atlases to show its slight asymmetry."""
    if len(library.atlases) < _FEWEST_FOR_ASYMMETRY or not (candidate := search.mirror_image()):
        return False
    sides = location, search.settle(candidate)
    proper_fit, mirrored_fit = (np.mean(list(side.fits.values())) for side in sides)
    if mirrored_fit < (1 + _ASYMMETRY_OF_FIT) * proper_fit:
        return False
    proper, mirrored = (
        _vote_at(side, library, scan, _ASYMMETRY_VOTE, evenly=True) for side in sides
    )
    return bool(proper and mirrored and mirrored.mismatch < proper.mismatch)


def _gains_from_even_shading(location: Location, library: Library, scan: Scan) -> bool:
    """Shading of middling strength may be the anatomy's, so the atlases' fit decides."""
    if library.settings.hounsfield_window:
        return False
    placed = PlacedAtlas.all_of(library, _voters(location, library, _QUICK_VOTE.atlases))
    box = expected_box(scan.grid, placed, library.settings)
    if box is None or without_bias(crop := scan.crop(box)) is crop:
        return False
    even, plain = (
        _vote_at(location, library, scan, _QUICK_VOTE, evenly=on) for on in (True, False)
    )
    return bool(even and plain and even.mismatch < _CLEARLY_BETTER * plain.mismatch)


def _voters(location: Location, library: Library, count: int) -> dict[str, np.ndarray]:
    ranked = sorted(library.atlases, key=lambda atlas: -location.fits[atlas.name])
    return {atlas.name: location.affines[atlas.name] for atlas in choose_voters(ranked, count)}


def _vote_at(
    location: Location, library: Library, scan: Scan, options: AutoOptions, *, evenly: bool
) -> Labelling | None:
    # The networks learn in the atlases' axes, so the scan is given to them in those.
    order, location = location.order, location.turned()
    scan = Scan(order.voxels(scan.voxels), order.turned(scan.grid))
    settings = library.settings
    affines = _voters(location, library, options.atlases)
    placed = PlacedAtlas.all_of(library, affines)
    box = expected_box(scan.grid, placed, settings)
    if box is None:
        return None
    view = View.of(fine_image(scan, box, settings, evenly=evenly), settings)
    levels = levels_for(view.fine.grid)
    aligner = Aligner(view.fine, settings.medium_mm, levels if options.deformable else ())
    tasks = [(atlas.region.atlas, atlas.affine) for atlas in placed]
    warps = spread("Aligning atlases", partial(_align, aligner, settings), tasks)
    aligned = [WarpedAtlas(atlas.region, warp) for atlas, warp in zip(placed, warps, strict=True)]
    fusion = fuse(view, aligned, settings, options)
    return Labelling(
        order=order,
        view=view,
        affines=affines,
        agreement=location.agreement,
        mismatch=fusion.mismatch,
        majority=fusion.majority,
        vote=fusion.best,
        context=(fusion.majority, fusion.regional),
        uncorrected=fusion.regional,
        probabilities=fusion.best,
    )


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
