"""The stages of `auto`, in their order."""

from dataclasses import replace
from functools import reduce

from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.target import Target
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Library
from atlasweave.localisation import locate
from atlasweave.methods.auto.clean_up import largest_pieces, smoothed
from atlasweave.methods.auto.correction import corrected, mean_of
from atlasweave.methods.auto.doubts import judged
from atlasweave.methods.auto.model import Model
from atlasweave.methods.auto.options import AutoOptions
from atlasweave.methods.auto.quality import traits_of
from atlasweave.methods.auto.regions import AtlasRegion
from atlasweave.methods.auto.state import Voted
from atlasweave.methods.auto.voting import vote_again, vote_on
from atlasweave.methods.estimate import Estimate


def label(library: Library, target: Target, options: AutoOptions) -> Estimate:
    model = Model.from_arrays(library.learned.arrays)
    options = replace(options, atlases=options.atlases or model.voters)
    voted = vote_on(library, target, options)
    if voted is None:
        doubt = "The library's structures seem to lie outside this scan."
        return Estimate(SoftLabels(target.scan.grid, {}), (), doubts=(doubt,))
    found = finished(library, voted, model, options)
    traits = traits_of(voted, found)
    is_far = options.revisit and model.quality and model.quality.departs_far(traits)
    if is_far and (again := vote_again(library, target, voted, found, options)):
        found = _cleaned(mean_of(finished(library, again, model, options), found), model, options)
        traits = traits_of(voted, found)  # the second vote follows the result, and proves nothing
    verdict = judged(library, voted, traits, model.quality)
    present = {n: region for n, region in found.regions.items() if n not in verdict.absent}
    found = smoothed(SoftLabels(found.grid, present), voted.channels[0], options.smoothness)
    return Estimate(
        found.turned(voted.order.inverse), voted.voters, verdict.confidence, verdict.doubts
    )


def finished(library: Library, voted: Voted, model: Model, options: AutoOptions) -> SoftLabels:
    """What becomes of the atlases' vote."""
    opinions = []
    if model.network and options.unet:
        opinions.append(model.network.redrawn(voted))
    if model.corrector and options.corrector:
        opinions.append(corrected(library, voted, model.corrector))
    return _cleaned(reduce(mean_of, opinions) if opinions else voted.vote, model, options)


def _cleaned(found: SoftLabels, model: Model, options: AutoOptions) -> SoftLabels:
    return largest_pieces(found, model.in_one_piece if options.clean_up else ())


def prepare(library: Library, atlas: Atlas) -> None:
    """Derive all that `auto` needs of one atlas, unless it is stored already."""
    locate.prepare(library, atlas)
    AtlasRegion.of(atlas, library.settings)
