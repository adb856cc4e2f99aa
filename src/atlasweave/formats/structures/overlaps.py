"""Structures that share voxels. Each distinct combination of them has a label value of its own."""

import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count

from atlasweave.image.volumes import Structure

type Combination = frozenset[int]
"""The ids of all structures that a voxel belongs to."""

_FIRST_VALUE, _VALUE_COUNT = 10_000, 50_000
"""Overlaps lie well above the usual ids, and within the 16 bits that editors allow."""


def combinations_of(structures: Iterable[Structure]) -> dict[int, Combination]:
    """What each label value stands for."""
    members = defaultdict(set)
    for structure in structures:
        for value in structure.values:
            members[value].add(structure.id)
    return {value: frozenset(ids) for value, ids in members.items()}


def values_by_combination(structures: Sequence[Structure]) -> dict[Combination, int]:
    """The inverse. Where several values stand for one combination, an id is preferred."""
    table = combinations_of(structures)
    return {table[value]: value for value in (*table, *(s.id for s in structures))}


def with_combinations(
    structures: Sequence[Structure], sizes: Mapping[Combination, int], new_ids: Collection[int]
) -> tuple[Structure, ...]:
    """The structures, with a label value for each combination that has none. `sizes` are voxels.

    No label map uses the `new_ids` yet. Each of those goes to the largest combination in which
    its structure is the smallest, so one that lies within another keeps its id in a label map.
    """
    table = combinations_of(structures)
    totals: dict[int, int] = defaultdict(int)
    for combination, size in sizes.items():
        for label in combination:
            totals[label] += size
    names = {structure.id: structure.name for structure in structures}
    unclaimed, homeless = set(new_ids), []
    for combination in sorted(sizes, key=lambda ids: (-sizes[ids], sorted(ids))):
        smallest = min(combination, key=lambda label: (totals[label], names[label]))
        if smallest in unclaimed:
            unclaimed.remove(smallest)
            table[smallest] = combination
        else:
            homeless.append(combination)
    for combination in sorted(set(homeless) - set(table.values()), key=sorted):
        # A hash gives it the same value in every build and in every corrected result.
        start = _FIRST_VALUE + zlib.crc32(repr(sorted(combination)).encode()) % _VALUE_COUNT
        table[next(value for value in count(start) if value not in table)] = combination
    further = defaultdict(list)
    for value in sorted(table):
        for label in table[value] - {value}:
            further[label].append(value)
    return tuple(replace(s, overlap_values=tuple(further[s.id])) for s in structures)


def joined(first: Structure, second: Structure) -> Structure:
    """One structure, with the label values that it has in two label maps of one numbering."""
    return replace(first, overlap_values=tuple(sorted((first.values | second.values) - {first.id})))


def absent_values(structures: Sequence[Structure], values: Collection[int]) -> tuple[int, ...]:
    """The overlaps that a label map rules out: it has all their structures, but not that value."""
    present = {s.id for s in structures if not s.values.isdisjoint(values)}
    table = combinations_of(structures)
    return tuple(sorted(v for v, ids in table.items() if ids <= present and v not in values))


def in_layers(structures: Iterable[Structure]) -> list[list[Structure]]:
    """The structures in a few layers, within each of which no two overlap."""
    layers: list[tuple[set[int], list[Structure]]] = []
    for structure in structures:
        layer = next((each for each in layers if each[0].isdisjoint(structure.values)), None)
        if layer is None:
            layers.append(layer := (set(), []))
        layer[0].update(structure.values)
        layer[1].append(structure)
    return [members for _, members in layers]
