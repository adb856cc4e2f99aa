"""Labelling one scan."""

from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.target import Target
from atlasweave.library.library import Library
from atlasweave.methods.auto.draft import make_draft
from atlasweave.methods.auto.finish import largest_pieces, smoothed
from atlasweave.methods.auto.model import Model
from atlasweave.methods.auto.options import AutoOptions
from atlasweave.methods.auto.rounds import revisited, rounds_of
from atlasweave.methods.auto.trust import doubts_about, signs_of
from atlasweave.methods.estimate import Estimate


def label(library: Library, target: Target, options: AutoOptions) -> Estimate:
    model = Model.from_arrays(library.learned.arrays)
    draft = make_draft(library, target, options)
    if draft is None:
        doubt = "The library's structures seem to lie outside this scan."
        return Estimate(SoftLabels(target.scan.grid, {}), (), doubts=(doubt,))
    steps = zip(rounds_of(library.settings), model.networks[: options.corrections], strict=False)
    for number, (step, network) in enumerate(steps):
        if number:
            draft = revisited(draft, library, model.revisited if options.revisit else ())
        draft = step.corrected(draft, network)
    if model.redrawer and options.unet and options.corrections:
        draft = model.redrawer.redrawn(draft)
    *earlier, belief = draft.beliefs
    belief = largest_pieces(belief, model.in_one_piece if options.clean_up else ())
    confidence = model.trust.confidence(signs_of([*earlier, belief])) if model.trust else {}
    belief = smoothed(belief, draft.view.fine, options.smoothness)
    doubts = doubts_about(draft.agreement, draft.mismatch, confidence, model.trust)
    return Estimate(belief, tuple(draft.affines), confidence, doubts)
