"""Atlases that the model labelled. They teach, but they are no truth."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from atlasweave.formats.datasets.checks import fingerprint
from atlasweave.image.annotation import label_values
from atlasweave.image.volumes import Scan
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Library

MARK = " (model-labelled)"
"""Ends such an atlas's name, so that it shows wherever the name does."""


def by_persons(atlases: Iterable[Atlas]) -> tuple[Atlas, ...]:
    return tuple(atlas for atlas in atlases if atlas.labelled_by == "person")


def by_model(atlases: Iterable[Atlas]) -> tuple[Atlas, ...]:
    return tuple(atlas for atlas in atlases if atlas.labelled_by == "model")


def with_scores(library: Library, atlas_dice: Mapping[str, dict[int, float]]) -> Library:
    """With model-labelled atlases, only scores from before they joined are free of them.

    Their labels stem from a person's atlas, so they would vouch for it in leave-one-out.
    """
    if not by_model(library.atlases):
        return library
    names = {atlas.name for atlas in by_persons(library.atlases)}
    scores = {name: dice for name, dice in atlas_dice.items() if name in names}
    return replace(library, learned=replace(library.learned, atlas_dice=scores))


def capped_confidence(library: Library, confidence: Mapping[int, float]) -> Mapping[int, float]:
    """By structure index. Agreeing with the model's own labels must not raise it."""
    if not by_model(library.atlases):
        return confidence
    scores, capped = library.learned.atlas_dice.values(), {}
    for index, value in enumerate(label_values(library.structures), 1):
        measured = [dice[value] for dice in scores if value in dice]
        if measured and index in confidence:
            capped[index] = min(confidence[index], float(np.mean(measured)))
    return capped


def without_copies_of(scan: Scan, library: Library) -> Library:
    """The library to label a canonical scan with. Its earlier labels would outvote all others."""
    candidates = by_model(library.atlases)
    alike = [a for a in candidates if a.as_given.orientation.grid.shape == scan.grid.shape]
    wanted = fingerprint(scan) if alike else None
    if not (copies := [atlas for atlas in alike if atlas.scan_fingerprint().hex() == wanted]):
        return library
    return replace(library, atlases=tuple(a for a in library.atlases if a not in copies))


def giving_way(atlases: Iterable[Atlas]) -> list[Atlas]:
    """Without the model-labelled atlases whose scans a person has labelled too."""
    atlases = list(atlases)
    if not by_model(atlases):
        return atlases

    def scan_of(atlas: Atlas) -> bytes:
        return replace(atlas, structure_ids=atlas.ids).scan_fingerprint()

    drawn = set(map(scan_of, by_persons(atlases)))
    return [a for a in atlases if a.labelled_by == "person" or scan_of(a) not in drawn]
