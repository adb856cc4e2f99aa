"""The stages of `auto`, in their order. Labelling and learning both step through them."""

from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.target import Target
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Learned, Library
from atlasweave.library.settings import Settings
from atlasweave.localisation import locate
from atlasweave.methods.auto.clean_up import CleanUp, smoothed
from atlasweave.methods.auto.correction import Correction
from atlasweave.methods.auto.initial import initial_labelling
from atlasweave.methods.auto.leave_one_out import Training, case_count, leave_one_out
from atlasweave.methods.auto.model import Model
from atlasweave.methods.auto.options import AutoOptions
from atlasweave.methods.auto.quality import (
    doubts_about,
    learn_quality,
    mirror_doubts,
    quality_features,
)
from atlasweave.methods.auto.refinement import Refinement
from atlasweave.methods.auto.regions import AtlasRegion, fusion_mm
from atlasweave.methods.auto.stage import Stage
from atlasweave.methods.auto.state import Labelling
from atlasweave.methods.estimate import Estimate


def stages(settings: Settings, options: AutoOptions) -> list[Stage]:
    """What follows the atlases' vote. A second correction on the same grid does not help."""
    has_two_grids = fusion_mm(settings) != settings.fine_mm
    sequence: list[tuple[Stage, bool]] = [
        (Correction.first(settings), options.corrections >= 1),
        (Correction.second(settings, options.revisit), options.corrections >= 2 and has_two_grids),
        (Refinement(), options.unet and options.corrections >= 1),
        (CleanUp(), options.clean_up),
    ]
    return [stage for stage, is_on in sequence if is_on]


def label(library: Library, target: Target, options: AutoOptions) -> Estimate:
    model = Model.from_arrays(library.learned.arrays)
    labelling = initial_labelling(library, target, options)
    if labelling is None:
        doubt = "The library's structures seem to lie outside this scan."
        return Estimate(SoftLabels(target.scan.grid, {}), (), doubts=(doubt,))
    labelling = apply_stages(library, model, labelling, options)
    confidence = model.quality.confidence(quality_features(labelling)) if model.quality else {}
    doubts = doubts_about(labelling.agreement, labelling.mismatch, confidence, model.quality)
    doubts = (*mirror_doubts(library, labelling), *doubts)
    probabilities = smoothed(labelling, options.smoothness).probabilities.turned(
        labelling.order.inverse
    )
    return Estimate(probabilities, tuple(labelling.affines), confidence, doubts)


def apply_stages(
    library: Library, model: Model, labelling: Labelling, options: AutoOptions
) -> Labelling:
    for stage in stages(library.settings, options):
        if stage.name in model.stages:
            labelling = stage.apply(library, model.stages[stage.name], labelling)
    return labelling


def prepare(library: Library, atlas: Atlas) -> None:
    """Derive all that `auto` needs of one atlas, unless it is stored already."""
    locate.prepare(library, atlas)
    AtlasRegion.of(atlas, library.settings)


def learn(library: Library) -> Learned:
    """Label atlases from each other, and learn every stage from their errors."""
    options = AutoOptions()
    cases = leave_one_out(library, options, case_count(library))
    if len({case.subject for case in cases}) < 2:
        return Learned()
    model, training = learn_stages(library, Training.of(cases), options)
    return Learned(model.arrays(), training.dice_by_atlas(library))


def learn_stages(
    library: Library, training: Training, options: AutoOptions
) -> tuple[Model, Training]:
    learned = {}
    for stage in stages(library.settings, options):
        if outcome := stage.learn(library, training):
            learned[stage.name], training = outcome.parameters, outcome.training
    return Model(learned, learn_quality(library, training)), training
