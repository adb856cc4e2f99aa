"""Structures that lie on the left or the right, and what they become in a mirror."""

from collections.abc import Iterable, Sequence
from itertools import count

from atlasweave.formats.structures.names import on_other_side, undecorated
from atlasweave.formats.structures.overlaps import (
    combinations_of,
    values_by_combination,
    with_combinations,
)
from atlasweave.image.volumes import Structure


def with_both_sides(
    structures: Sequence[Structure], unused: Iterable[Structure] = ()
) -> tuple[Structure, ...]:
    """Add the other side of each structure, and of each overlap, that has only one.

    A new side takes the name and id that it has among the `unused` structures, if it is there.
    """
    result, unused = list(structures), list(unused)
    for structure in structures:
        if (name := _opposite_name(structure)) and not _opposite(structure, result):
            taken = combinations_of(result)
            side = _opposite(structure, [each for each in unused if each.id not in taken])
            if side is None:
                first = max(each.id for each in (*result, *unused)) + 1
                side = Structure(next(n for n in count(first) if n not in taken), name)
            result.append(Structure(side.id, side.name, side.colour, side.aliases))
    mirrored = _mirrored_combinations(result).values()
    if lacking := set(mirrored) - set(combinations_of(result).values()):
        return with_combinations(result, dict.fromkeys(lacking, 1), ())
    return tuple(result)


def exchanged_values(structures: Sequence[Structure]) -> dict[int, int]:
    """What each label value that changes in a mirror becomes. Needs `with_both_sides`."""
    values, before = values_by_combination(structures), combinations_of(structures)
    after = _mirrored_combinations(structures)
    return {value: values[ids] for value, ids in sorted(after.items()) if ids != before[value]}


def _mirrored_combinations(structures: Sequence[Structure]) -> dict[int, frozenset[int]]:
    opposites = {each.id: (_opposite(each, structures) or each).id for each in structures}
    return {
        value: frozenset(opposites[label] for label in ids)
        for value, ids in combinations_of(structures).items()
    }


def _opposite_name(structure: Structure) -> str | None:
    return next(filter(None, map(on_other_side, (structure.name, *structure.aliases))), None)


def _opposite(structure: Structure, among: Sequence[Structure]) -> Structure | None:
    """Names go before aliases, by which a pair outlasts a `rename`."""
    for name in filter(None, map(on_other_side, (structure.name, *structure.aliases))):
        wanted = undecorated(name)
        found = [each for each in among if undecorated(each.name) == wanted] or [
            each for each in among if wanted in map(undecorated, each.aliases)
        ]
        if found:
            return min(found, key=lambda each: each.name != name)
    return None
