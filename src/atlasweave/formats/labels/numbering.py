"""A label map that comes with names, beside structures that may be numbered differently."""

from collections.abc import Sequence
from dataclasses import replace

from atlasweave.formats.files import listed
from atlasweave.formats.labels.reading import NamedLabels, named_structures
from atlasweave.formats.scans import Source
from atlasweave.formats.structures.lists import is_named
from atlasweave.formats.structures.names import namesakes_among
from atlasweave.image.volumes import Structure


def in_numbering_of(
    known: Sequence[Structure], source: Source, own: Sequence[Structure]
) -> tuple[Source, list[str]]:
    """The source to read, given its `own` structures, and a warning if the names disagree.

    It is matched by name if any name has another id among `known`, and otherwise by id.
    """
    named, rivals = [*filter(is_named, own)], {each.id: each for each in filter(is_named, known)}
    aliases = ([Structure(0, alias)] for each in named for alias in each.aliases)
    keys, by_key = namesakes_among([*rivals.values()], named, *aliases)
    namesakes = {
        each: by_key[keys[name]]
        for each in named
        for name in (*each.aliases, each.name)
        if keys[name] in by_key
    }
    is_renumbered = any(each.id != namesake.id for each, namesake in namesakes.items())
    odd = [each for each in named if each not in namesakes and each.id in rivals]
    if not (is_renumbered or odd) or named_structures(source):
        return source, []
    if is_renumbered:
        renamed = (replace(each, name=namesakes.get(each, each).name) for each in own)
        return NamedLabels(source, tuple(renamed)), []
    pairs = listed([f"{each.name} with {rivals[each.id].name}" for each in odd])
    return source, [f"Matched by id, although their names differ: {pairs}."]
