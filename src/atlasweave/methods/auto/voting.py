"""From a scan to the atlases' vote: locate, select, align and fuse."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from atlasweave.alignment.deformable import Aligner, levels_for
from atlasweave.alignment.moments import Moments, fit_moments, stack_regularisation
from atlasweave.image.bias import without_bias
from atlasweave.image.grid import Box
from atlasweave.image.intensity import measured_box, own_window, to_bytes
from atlasweave.image.resample import Warp, rescale_scan
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.target import Target
from atlasweave.image.volumes import ByteImage, Scan
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Library
from atlasweave.library.settings import Settings
from atlasweave.localisation.atlas_region import fine_image
from atlasweave.localisation.atlas_summary import summary_of
from atlasweave.localisation.locate import Location, Search
from atlasweave.methods.auto.fuse import WarpedAtlas, fuse
from atlasweave.methods.auto.options import AutoOptions
from atlasweave.methods.auto.regions import AtlasRegion, PlacedAtlas, View, expected_box
from atlasweave.methods.auto.state import Voted
from atlasweave.runtime.execution import spread

FEW_VOTERS, MANY_VOTERS = 8, 16

_FEWEST_VOTERS = 4
_QUICK_VOTERS = 2
_QUICK_VOTE = AutoOptions(atlases=_QUICK_VOTERS, patches=False)
_LABEL_FIT_REGULARISATION = 0.3
_CLEARLY_BETTER = 0.98
_AGREEMENT_POWER, _PRIOR_POWER = 0.15, 0.4
"""Mismatch varies far less than the votes do, so they and the prior only settle near ties."""


def vote_on(library: Library, target: Target, options: AutoOptions) -> Voted | None:
    """None if the labelled region is out of view."""
    if (scan := _measured_part(target.scan)) is None:
        return None
    search = Search(library, replace(target, scan=scan))
    location = best_location(search, library, scan)
    evenly = _gains_from_even_shading(location, library, scan)
    voted = _vote_at(location, library, scan, options, evenly=evenly)
    return voted and replace(voted, asymmetry=_asymmetry(search, location))


def vote_again(
    library: Library, target: Target, voted: Voted, found: SoftLabels, options: AutoOptions
) -> Voted | None:
    """With each atlas starting from where its labels fit an estimate of the scan's."""
    if (scan := _measured_part(target.scan)) is None:
        return None
    labels = found.resampled(voted.vote.grid).turned(voted.order.inverse).labels()
    moments = Moments.of(labels, len(library.atlases[0].structure_ids))
    affines = {
        atlas.name: fit_moments(
            moments,
            summary_of(atlas, library.settings).moments,
            start=voted.location.affines[atlas.name],
            regularisation=stack_regularisation(scan.grid, _LABEL_FIT_REGULARISATION),
        )
        for atlas in library.atlases
    }
    location = replace(voted.location, affines=affines)
    return _vote_at(location, library, scan, options, evenly=voted.is_evened)


def _measured_part(scan: Scan) -> Scan | None:
    box = measured_box(scan.voxels)
    return scan.crop(box) if box else None


def best_location(search: Search, library: Library, scan: Scan) -> Location:
    """Multi-start selection: of the places that the forests leave open, where atlases fit best."""
    priors = {search.settle(found): found.prior for found in search.contenders()}

    def misfit(location: Location) -> float:
        voted = _vote_at(location, library, scan, _QUICK_VOTE, evenly=True)
        if voted is None or not voted.mismatch:  # none of the structures would be in view
            return np.inf
        agreement = (location.agreement + 1e-3) ** _AGREEMENT_POWER
        return voted.mismatch / agreement / priors[location] ** _PRIOR_POWER

    return min(priors, key=misfit) if len(priors) > 1 else next(iter(priors))


def _asymmetry(search: Search, location: Location) -> float:
    if not (candidate := search.mirror_image()):
        return 1
    sides = location, search.settle(candidate)
    proper_fit, mirrored_fit = (np.mean(list(side.fits.values())) for side in sides)
    return float(proper_fit - mirrored_fit)


def _gains_from_even_shading(location: Location, library: Library, scan: Scan) -> bool:
    """Shading of middling strength may be the anatomy's, so the atlases' fit decides."""
    if library.settings.hounsfield_window:
        return False
    placed = PlacedAtlas.all_of(library, _voters(location, library, _QUICK_VOTERS))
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
) -> Voted | None:
    # The U-Net learns in the atlases' axes, so the scan is given to it in those.
    order = location.order
    first, *further = map(order.voxels, scan.channels)
    scan = Scan(first, order.turned(scan.grid))
    settings = library.settings
    affines = _voters(location.turned(), library, options.atlases or MANY_VOTERS)
    placed = PlacedAtlas.all_of(library, affines)
    box = expected_box(scan.grid, placed, settings)
    if box is None:
        return None
    windowed = settings.windowed(scan.crop(box), evenly=evenly, soft_tissue=True)
    view = View.of(fine_image(windowed, settings), settings)
    levels = levels_for(view.fine.grid, settings.medium_mm)
    aligner = Aligner(view.fine, settings.medium_mm, levels if options.deformable else ())
    tasks = [(atlas.region.atlas, atlas.affine) for atlas in placed]
    warps = spread("Aligning atlases", partial(_align, aligner, settings), tasks)
    aligned = [WarpedAtlas(atlas.region, warp) for atlas, warp in zip(placed, warps, strict=True)]
    fusion = fuse(view, aligned, settings, options)
    return Voted(
        location=location,
        is_evened=evenly,
        channels=(view.fine, *(_further(channel, view, box, scan) for channel in further)),
        voters=tuple(affines),
        mismatch=fusion.mismatch,
        vote=fusion.vote,
    )


def _further(channel: np.ndarray, view: View, box: Box, scan: Scan) -> ByteImage:
    """It may be of another modality than the first, so it is windowed by its own values."""
    part = Scan(channel, scan.grid).crop(box)
    return rescale_scan(to_bytes(part, own_window(part.voxels)), view.fine.grid)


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
