"""The stages of `auto`, in their order."""

from collections.abc import Collection
from dataclasses import replace

from atlasweave.image.soft_labels import Region, SoftLabels, side_by_side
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
    is_far = options.revisit and model.quality.departs_far(traits)
    if is_far and (again := vote_again(library, target, voted, found, options)):
        second = redrawn(library, again, model, options)
        shares = model.quality.shares(traits, traits_of(again, second))
        found = second.blended(found.resampled(second.grid), shares).capped()
        found = _cleaned(found, model, options)
        traits = traits_of(voted, found)  # the second vote follows the result, and proves nothing
    verdict = judged(library, voted, traits, model.quality)
    present = {n: region for n, region in found.regions.items() if n not in verdict.absent}
    found = smoothed(SoftLabels(found.grid, present), voted.channels[0], options.smoothness)
    found = found.turned(voted.order.inverse)
    return Estimate(found, voted.voters, verdict.confidence, verdict.doubts, verdict.doubted)


def redrawn(library: Library, voted: Voted, model: Model, options: AutoOptions) -> SoftLabels:
    """The vote after both networks. They err in different ways, so their mean beats each."""
    found, moved = voted.vote, list[int]()
    network = model.network if options.unet else None
    if model.corrector and options.corrector:
        found, moved = corrected(library, voted, model.corrector, is_final=not network)
    if network:
        found = _cleaned(found, model, options)
        found = _mean(network.redrawn(replace(voted, vote=found)), found, moved)
    return _cleaned(found, model, options)


def _mean(drawn: SoftLabels, other: SoftLabels, indices: Collection[int]) -> SoftLabels:
    """For some structures. The rest stay as they are `drawn`."""
    chosen = {index: region for index, region in other.regions.items() if index in indices}
    other, regions = SoftLabels(other.grid, chosen).resampled(drawn.grid), dict(drawn.regions)
    for index in other.regions:
        box, (first, second) = side_by_side([drawn, other], index)
        regions[index] = Region(box, (first + second) / 2)
    return SoftLabels(drawn.grid, regions).capped()


def _cleaned(found: SoftLabels, model: Model, options: AutoOptions) -> SoftLabels:
    return largest_pieces(found, model.in_one_piece if options.clean_up else ())


def prepare(library: Library, atlas: Atlas) -> None:
    """Derive all that `auto` needs of one atlas, unless it is stored already."""
    locate.prepare(library, atlas)
    AtlasRegion.of(atlas, library.settings)
