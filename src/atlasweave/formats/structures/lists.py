"""Lists of structures: for the values of a label map, and merged by name from several files."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from statistics import fmean

from atlasweave.formats.files import Refusal, listed
from atlasweave.formats.structures.colours import as_colour, colour_of
from atlasweave.formats.structures.names import matching_keys, namesakes_among
from atlasweave.formats.structures.overlaps import combinations_of, joined
from atlasweave.image.volumes import Structure


def structures_for(ids: Iterable[int], known: Iterable[Structure] = ()) -> tuple[Structure, ...]:
    """A structure for each id. One that nobody has named is called `label_<id>`."""
    by_id = {structure.id: structure for structure in known}
    return tuple(by_id.get(int(n)) or Structure(int(n), f"label_{n}") for n in ids)


def is_named(structure: Structure) -> bool:
    return structure.name != structures_for([structure.id])[0].name


def structures_having(
    values: Collection[int], named: Iterable[Structure], first: Sequence[Structure] = ()
) -> tuple[Structure, ...]:
    """`first`, and then in order of id whatever further structures some label values stand for."""
    by_id = {structure.id: structure for structure in first}
    for structure in named:
        by_id[structure.id] = joined(by_id.get(structure.id, structure), structure)
    kept = [by_id.pop(structure.id) for structure in first]
    new = [structure for structure in by_id.values() if not structure.values.isdisjoint(values)]
    new += structures_for(set(values) - combinations_of((*kept, *new)).keys())
    return *kept, *sorted(new, key=lambda structure: structure.id)


def by_value(structures: Sequence[Structure]) -> list[Structure]:
    """A name and a colour for each label value, such as `heart + tumour` for an overlap."""
    by_id = {structure.id: structure for structure in structures}
    result = []
    for value, ids in sorted(combinations_of(structures).items()):
        members = [by_id[value]] if value in by_id else [by_id[label] for label in sorted(ids)]
        colour = as_colour(map(fmean, zip(*map(colour_of, members), strict=True)))
        result.append(Structure(value, " + ".join(each.name for each in members), colour))
    return result


def ignore_id(structures: Iterable[Structure]) -> int | None:
    """The id by which an nnU-Net data set marks voxels that nobody has labelled, if it has one."""
    return next((structure.id for structure in structures if structure.name == "ignore"), None)


def without_aliases(found: Sequence[Structure], known: Sequence[Structure]) -> list[Structure]:
    """A file's structures, with each alias of a known one replaced by its name. Names go first."""
    aliases = {alias: structure.name for structure in known for alias in structure.aliases}
    keys = matching_keys([*([s.name for s in side] for side in (known, found)), *zip(aliases)])
    taken = {keys[structure.name] for structure in known}
    names = {keys[alias]: name for alias, name in aliases.items() if keys[alias] not in taken}
    return [replace(s, name=names.get(keys[s.name], s.name)) for s in found]


def merged_by_name(
    known: Sequence[Structure], *files: Iterable[Structure]
) -> tuple[Structure, ...]:
    """Add structures whose ids mean something only within their own files.

    A known name or alias keeps its id. A new one keeps the id that its files agree on if that
    is free, and otherwise gets the next one above all others.
    """
    result = {structure.id: structure for structure in known}
    found = [list(file) for file in files]
    keys, by_key = namesakes_among(known, *found)
    namesakes = defaultdict(list)
    for structure in chain(*found):
        namesakes[keys[structure.name]].append(structure)
    homeless = []
    taken = set(combinations_of(known))
    for key, (first, *others) in namesakes.items():
        if key in by_key:
            namesake = result[by_key[key].id]
            if first.id == namesake.id:  # it was read into this numbering
                namesake = joined(namesake, first)
            result[namesake.id] = replace(namesake, colour=namesake.colour or first.colour)
        elif first.id > 0 and first.id not in taken and all(s.id == first.id for s in others):
            result[first.id] = first
            taken.add(first.id)
        else:
            homeless.append(first)
    free = (label for label in count(max(result, default=0) + 1) if label not in taken)
    for structure, label in zip(homeless, free, strict=False):
        result[label] = replace(structure, id=label)
    return tuple(result[label] for label in sorted(result))


def require_shared_structure(dataset: Path, cases: Sequence[Collection[str]]) -> None:
    """Refuse several cases of which no two have a structure's name in common."""
    if len(cases) > 1 and max(Counter(chain(*cases)).values(), default=0) == 1:
        first, second = (listed(sorted(case), most=3) for case in cases[:2])
        problem = f"its cases share no structure (one has {first}; another has {second})"
        raise Refusal(dataset, problem, "Give each structure one name or id, or list aliases")
