"""The stages of `auto`, in their order."""

from dataclasses import replace

from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.target import Target
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Library
from atlasweave.localisation import locate
from atlasweave.methods.auto.clean_up import largest_pieces, smoothed
from atlasweave.methods.auto.correction import corrected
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
    found = redrawn(library, voted, model, options)
    traits = traits_of(voted, found)
    is_far = options.revisit and model.quality and model.quality.departs_far(traits)
    if is_far and (again := vote_again(library, target, voted, found, options)):
        found = _cleaned(_mean(redrawn(library, again, model, options), found), model, options)
        traits = traits_of(voted, found)  # the second vote follows the result, and proves nothing
    verdict = judged(library, voted, traits, model.quality)
    present = {n: region for n, region in found.regions.items() if n not in verdict.absent}
    found = finished(library, voted, SoftLabels(found.grid, present), model, options)
    found = smoothed(found, voted.channels[0], options.smoothness).turned(voted.order.inverse)
    return Estimate(found, voted.voters, verdict.confidence, verdict.doubts)


def redrawn(library: Library, voted: Voted, model: Model, options: AutoOptions) -> SoftLabels:
    """The vote after the first network. How sure that one is tells most about failures."""
    found = voted.vote
    if model.network and options.unet:
        found = model.network.redrawn(voted)
    elif model.corrector and options.corrector:
        found = corrected(library, voted, found, model.corrector)
    return _cleaned(found, model, options)


def finished(
    library: Library, voted: Voted, found: SoftLabels, model: Model, options: AutoOptions
) -> SoftLabels:
    """What was `redrawn`, after the second network if there are two."""
    if model.network and options.unet and model.corrector and options.corrector:
        return _cleaned(corrected(library, voted, found, model.corrector), model, options)
    return found


def _mean(first: SoftLabels, second: SoftLabels) -> SoftLabels:
    """On the first one's grid."""
    return first.blended(second.resampled(first.grid)).capped()


def _cleaned(found: SoftLabels, model: Model, options: AutoOptions) -> SoftLabels:
    return largest_pieces(found, model.in_one_piece if options.clean_up else ())


def prepare(library: Library, atlas: Atlas) -> None:
    """Derive all that `auto` needs of one atlas, unless it is stored already."""
    locate.prepare(library, atlas)
    AtlasRegion.of(atlas, library.settings)
