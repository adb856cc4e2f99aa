"""What a library holds, and how well it labels its own atlases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from atlasweave.formats.files import listed
from atlasweave.image.volumes import Structure
from atlasweave.library.atlas import Arrays, Atlas, channel_names
from atlasweave.library.library import Library
from atlasweave.library.mirrors import exchanged_in, unmirrored
from atlasweave.library.model_labelled import by_model
from atlasweave.library.settings import Settings

_RELIABLE_DICE = 0.7
_FEWEST_FOR_OUTLIERS = 4
_OUTLIER_DEVIATIONS = 3.5
_OUTLIER_MARGIN = 0.1
"""Where all atlases score alike, a few deviations are no disagreement to speak of."""


@dataclass(frozen=True)
class StructureInfo:
    id: int
    name: str
    missing_from: tuple[str, ...]
    """The atlases that lack it, and so abstain on it."""
    expected_dice: float | None
    """The mean Dice of atlases labelled from the others; None if none could be."""
    dice_range: tuple[float, float] | None
    outliers: Mapping[str, float]
    """The Dice of each atlas that scores far below the rest."""


@dataclass(frozen=True)
class LibraryInfo:
    """A description of a library. It can stand for the library's path in any call."""

    path: Path
    atlases: tuple[str, ...]
    structures: tuple[StructureInfo, ...]
    settings: Settings
    notes: tuple[str, ...]
    """Warnings, in the user's words."""
    channels: tuple[str, ...] = ("",)
    """The name of each channel that a scan needs, or "" if it has none."""
    mirror: bool = False
    """Whether each atlas is also used mirrored."""

    def __fspath__(self) -> str:
        return str(self.path)


def summarise(path: Path, library: Library, notes: tuple[str, ...] = ()) -> LibraryInfo:
    structures, atlases = [], unmirrored(library.atlases)
    exchanged = exchanged_in(library.atlases)
    atlas_dice = {
        atlas.name: _whole_dice(atlas, library.structures, scores)
        for atlas in library.atlases
        if (scores := library.learned.atlas_dice.get(atlas.name))
    }
    for structure in library.labelled.values():
        dice = {name: s[structure.id] for name, s in atlas_dice.items() if structure.id in s}
        sides = structure.values | {(exchanged or {}).get(v, v) for v in structure.values}
        values = list(dice.values())
        structures.append(
            StructureInfo(
                structure.id,
                structure.name,
                tuple(a.name for a in atlases if sides.isdisjoint(a.ids)),
                float(np.mean(values)) if dice else None,
                (min(values), max(values)) if dice else None,
                outliers(dice),
            )
        )
    names = tuple(atlas.name for atlas in atlases)
    notes += _disagreements(atlas_dice, structures)
    if count := len(by_model(atlases)):
        notes += (
            f"{count} of the atlases are model-labelled. Expected Dice is from before they joined.",
        )
    return LibraryInfo(
        path,
        names,
        tuple(structures),
        library.settings,
        notes,
        channel_names(atlases),
        exchanged is not None,
    )


def _whole_dice(
    atlas: Atlas, structures: Sequence[Structure], scores: Mapping[int, float]
) -> dict[int, float]:
    """From scores by label value to those by id. Parts count by their volumes in the atlas."""

    def measure() -> Arrays:
        return {"sizes": np.bincount(atlas.labels().voxels.ravel())}

    dice = {}
    for structure in structures:
        parts = [value for value in structure.values if np.isfinite(scores.get(value, np.nan))]
        if len(parts) == 1:
            dice[structure.id] = scores[parts[0]]
        elif parts := [value for value in parts if value in atlas.ids]:
            sizes = atlas.derived("sizes", 1, measure)["sizes"]
            weights = [sizes[atlas.structure_ids.index(value) + 1] for value in parts]
            dice[structure.id] = float(np.average([scores[v] for v in parts], weights=weights))
    return dice


def outliers(dice: Mapping[str, float]) -> dict[str, float]:
    """The scores far below the median, measured in robust standard deviations."""
    if len(dice) < _FEWEST_FOR_OUTLIERS:
        return {}
    values = np.array(list(dice.values()))
    deviation = 1.4826 * np.median(np.abs(values - np.median(values)))
    floor = np.median(values) - max(_OUTLIER_DEVIATIONS * deviation, _OUTLIER_MARGIN)
    return {name: value for name, value in dice.items() if value < floor}


def _disagreements(
    atlas_dice: Mapping[str, Mapping[int, float]], structures: list[StructureInfo]
) -> tuple[str, ...]:
    """Hard structures fail now and then in any atlas, so one low score does not name it."""
    usual = {s.id: s.expected_dice for s in structures if s.expected_dice is not None}
    overall = {
        atlas: float(np.mean([scores[label] - usual[label] for label in shared]))
        for atlas, scores in atlas_dice.items()
        if (shared := scores.keys() & usual.keys())
    }
    notes = []
    for atlas in overall:
        odd = [s for s in structures if atlas in s.outliers]
        gross = any(
            s.outliers[atlas] < usual[s.id] / 2 and usual[s.id] > _RELIABLE_DICE for s in odd
        )
        if gross or (odd and atlas in outliers(overall)):
            named = listed([f"{s.name} (Dice {s.outliers[atlas]:.2f})" for s in odd])
            notes.append(
                f"Atlas {atlas} disagrees with the others on {named}. "
                "Check its labels: they may be wrong, or its anatomy unusual."
            )
    return tuple(notes)
