"""Reasons to distrust a result, for the whole scan and for each structure, in the user's words."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from atlasweave.formats.files import listed
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.library.library import Library
from atlasweave.methods.auto.quality import QualityEstimator, Traits
from atlasweave.methods.auto.state import Voted

_LEAST_AGREEMENT = 0.05
"""Scans of another anatomy stay below this share of agreeing forest votes."""
_MOST_MISMATCH = 50.0
"""For a library too small to show what is usual. Left-out atlases of five anatomies stay below."""
_MIXED_HANDEDNESS = 0.25
"""With so many atlases mirrored, as in crops of both sides, a mirrored scan is normal."""
_FEWEST_FOR_ASYMMETRY, _ASYMMETRY_NOISE = 8, 0.0015
"""Left-out heads beat their mirror images by -0.001 to 0.012."""
_RELIABLE_DICE = 0.75
"""A structure that is usually worse is doubtful in every scan, as its confidence says."""
_DOUBTFUL_DICE, _DOUBTFUL_ODDS = 0.8, 3
"""A structure must both fall below this, and have so many times the usual odds against it."""
_SIZE_FACTOR = 2
_GREY_MARGIN = 50
_REMNANT_SHARE, _REMNANT_BLUR = 1 / 3, 0.5
"""So far below the least volume, and with blur that adds so much, a structure is not there."""
_LEAST_DICE_WITH_VOTE = 0.5
"""For a library too small to show what is usual."""
_CAUSES = (
    "its outline is unclear in the scan",
    "the scan and the atlases disagree on where it lies",
    "it came out unusually small",
)
_MOST_NAMED = 3


@dataclass(frozen=True)
class Verdict:
    doubts: tuple[str, ...]
    confidence: Mapping[int, float]
    absent: frozenset[int]
    """The structures of which the result holds only a remnant."""
    doubted: frozenset[int]
    """Empty if the whole scan is doubtful."""


def judged(
    library: Library, voted: Voted, traits: Mapping[int, Traits], quality: QualityEstimator
) -> Verdict:
    unlike = unlikeness(voted.location.agreement, voted.mismatch, quality.fits)
    doubts = *_mirror_doubts(library, voted, quality), *unlike
    known, scored = quality.volumes_ml, quality.usual_dice
    traits = {index: seen for index, seen in traits.items() if index in known}
    absent = frozenset(index for index in traits if _is_remnant(index, traits[index], quality))
    traits = {index: seen for index, seen in traits.items() if index not in absent}
    reasons = {
        index: reason
        for index in known
        if scored.get(index, 1) >= _RELIABLE_DICE
        and (
            reason := trouble(index, traits[index], quality)
            if index in traits
            else _missing(index, voted.vote, quality)
        )
    }
    confidence = {n: quality.confidence(n, seen) for n, seen in traits.items() if n in scored}
    doubted = frozenset(() if doubts else reasons)
    worst = sorted(reasons, key=lambda index: confidence.get(index, 0))
    doubts += tuple(f"{_name(library, index)} {reasons[index]}." for index in worst[:_MOST_NAMED])
    if rest := [_name(library, index) for index in worst[_MOST_NAMED:]]:
        doubts += (f"Also doubtful: {listed(rest)}.",)
    return Verdict(doubts, confidence, absent, doubted)


def trouble(index: int, traits: Traits, quality: QualityEstimator) -> str | None:
    """What is wrong with a structure that was found, as the rest of a sentence."""
    (least_ml, _, most_ml), volume_ml = quality.volumes_ml[index], traits.volume_ml
    # A few atlases show only a part of what is normal.
    leeway = max(len(quality.fits), 1) ** -1.5
    factor, margin = _SIZE_FACTOR * (1 + 2 * leeway), _GREY_MARGIN * (1 + leeway)
    if volume_ml > factor * most_ml or (volume_ml < least_ml / factor and not traits.is_cut):
        return (
            f"is implausibly {'large' if volume_ml > most_ml else 'small'}: {_ml(volume_ml)} ml, "
            f"against {_ml(least_ml)} to {_ml(most_ml)} in the atlases"
        )
    darkest, _, brightest = quality.greys[index]
    if not darkest - margin < traits.grey < brightest + margin:
        return f"is much {'darker' if traits.grey < darkest else 'brighter'} than in the atlases"
    if index not in quality.usual_dice:
        is_far = traits.departure > np.log(1 - _LEAST_DICE_WITH_VOTE)
        return f"may be wrong, as {_CAUSES[1]}" if is_far else None
    expected, usual = quality.confidence(index, traits), quality.usual_dice[index]
    excess = quality.excess(index, traits)
    if expected >= _DOUBTFUL_DICE or sum(excess) < np.log(_DOUBTFUL_ODDS):
        return None
    cause = _CAUSES[np.argmax(excess)]
    return f"may be wrong, as {cause}: its expected Dice is {expected:.2f}, against {usual:.2f}"


def unlikeness(agreement: float, mismatch: float, fits: np.ndarray) -> tuple[str, ...]:
    agreements, mismatches, _ = fits.T
    # Where one small structure is labelled, few votes agree even on the atlases.
    if agreement < min(_LEAST_AGREEMENT, 0.5 * np.median(agreements) if fits.size else 1):
        return (
            "The scan is unlike the library: the atlases do not agree on where they lie in it.",
        )
    limit = _MOST_MISMATCH
    if fits.size:
        # An atlas that was itself misplaced must not excuse a misplaced scan.
        usual = np.median(mismatches)
        limit = float(usual * np.clip((mismatches.max() / usual) ** 1.5, 1.15, 1.5))
    if mismatch > limit:
        return ("The scan is unlike the library: even aligned, the atlases do not resemble it.",)
    return ()


def seems_mirrored(asymmetry: float, of_atlases: np.ndarray) -> bool:
    """For a nearly symmetric anatomy, if the atlases show that its slight asymmetry is regular."""
    if len(of_atlases) < _FEWEST_FOR_ASYMMETRY or np.median(of_atlases) == 1:
        return False
    is_regular = np.mean(of_atlases > 0) >= 0.9
    return bool(is_regular and asymmetry < -_ASYMMETRY_NOISE)


def _is_remnant(index: int, traits: Traits, quality: QualityEstimator) -> bool:
    is_small = traits.volume_ml < _REMNANT_SHARE * quality.volumes_ml[index].least
    if traits.is_cut or not is_small or index not in quality.usual_dice:
        return False
    return quality.excess(index, traits)[0] > _REMNANT_BLUR


def _missing(index: int, vote: SoftLabels, quality: QualityEstimator) -> str | None:
    """A structure that lies mostly beyond the view is not missed."""
    voted_ml = vote.regions[index].values.sum() * vote.grid.voxel_ml if index in vote.regions else 0
    if voted_ml < _REMNANT_SHARE * quality.volumes_ml[index].least:
        return None
    return "was not found where the atlases have it: it is absent, or unlike theirs"


def _name(library: Library, index: int) -> str:
    """An index may stand for an overlap of several structures."""
    value = library.atlases[0].structure_ids[index - 1]
    return " and ".join(s.name for s in library.structures if value in s.values)


def _ml(volume_ml: float) -> str:
    return f"{float(f'{volume_ml:.2g}'):g}"


def _mirror_doubts(library: Library, voted: Voted, quality: QualityEstimator) -> tuple[str, ...]:
    mirrored_share = np.mean([atlas.axis_order.mirrors for atlas in library.atlases])
    if mirrored_share >= _MIXED_HANDEDNESS:
        return ()
    if voted.order.mirrors:
        return (
            "Its anatomy is a mirror image of the atlases', so its header or theirs has left and "
            "right exchanged, or the slices reversed. The labels follow the anatomy.",
        )
    if seems_mirrored(voted.asymmetry, quality.fits[:, 2]):
        return (
            "Its mirror image fits the atlases a little better than it does. The labels follow "
            "the header: check that it does not have left and right exchanged.",
        )
    return ()
