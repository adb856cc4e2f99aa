"""Keeping only the structures that the user has chosen."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from atlasweave.formats.files import Refusal, listed
from atlasweave.formats.structures.lists import ignore_id, structures_for
from atlasweave.formats.structures.names import namesakes_among
from atlasweave.image.volumes import LabelMap, Structure


def chosen_among(
    known: Sequence[Structure], names: Sequence[str]
) -> tuple[tuple[Structure, ...], list[str]]:
    """The structures that names, aliases or ids stand for, and the names that stand for none.

    An id need not be known. The mark for voxels that nobody labelled is always kept.
    """
    keys, by_key = namesakes_among(known, *([Structure(0, name)] for name in names))
    ids, unknown = {*filter(None, [ignore_id(known)])}, []
    for name in names:
        number = re.fullmatch(r"(?:label_)?([1-9]\d*)", name)
        # A data set passes its choice on as ids, which a structure's name must not capture.
        if number and name.startswith("label_"):
            ids.add(int(number[1]))
        elif keys[name] in by_key:
            ids.add(by_key[keys[name]].id)
        elif number:
            ids.add(int(number[1]))
        else:
            unknown.append(name)
    return structures_for(sorted(ids), known), unknown


def require_chosen(
    source: object, known: Sequence[Structure], names: Sequence[str]
) -> tuple[Structure, ...]:
    chosen, unknown = chosen_among(known, names)
    if unknown:
        choices = listed([structure.name for structure in known], 40)
        fix = f"Choose from {choices}" if known else "Give ids, or name them in a dataset.json"
        raise Refusal(source, f"has no structure called {listed(unknown)}", fix)
    return chosen


def as_choice(structures: Sequence[Structure]) -> tuple[str, ...]:
    """Names that choose exactly these structures."""
    return tuple(f"label_{structure.id}" for structure in structures)


def keeping(labels: LabelMap, values: Collection[int]) -> LabelMap:
    """The label map with all other values as background."""
    kept = np.zeros_like(labels.voxels)
    np.copyto(kept, labels.voxels, where=np.isin(labels.voxels, list(values)))
    return LabelMap(kept, labels.grid)
