"""What a `dataset.json` says about structures: their ids, regions and aliases, and which count."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

from atlasweave.formats.archives import is_zipped
from atlasweave.formats.datasets.descriptions import description_in, read_description
from atlasweave.formats.files import Refusal, entries, one_line, reading
from atlasweave.formats.structures.label_tables import read_itksnap_labels
from atlasweave.formats.structures.lists import merged_by_name, without_aliases
from atlasweave.formats.structures.names import matching_keys, name_key, namesakes_among
from atlasweave.image.volumes import Structure
from atlasweave.runtime.atomic import published

_BACKGROUND = ("background", "bg", "clear label", "none", "unlabeled", "unlabelled", "")


@dataclass(frozen=True)
class Declaration:
    structures: tuple[Structure, ...] = ()
    """Those that are given an id."""
    alias_groups: tuple[Structure, ...] = ()
    """Further ones that have aliases, but only the id 0."""
    choice: tuple[str, ...] = ()
    """The entry `structures`: the names of the only ones that count."""
    is_complete: bool = False
    """Whether it has the entry `labels`, beside which files' further names do not count."""

    def resolved(self, file: Sequence[Structure]) -> list[Structure]:
        """A label file's structures, under their names instead of aliases."""
        return without_aliases(file, (*self.structures, *self.alias_groups))

    def merged(
        self, files: Iterable[Sequence[Structure]], first: Sequence[Structure] = ()
    ) -> tuple[Structure, ...]:
        """Its structures and those of some label files, under the ids of namesakes in `first`."""
        known = merged_by_name(first, self.structures) if first else self.structures
        merged = merged_by_name(known, *map(self.resolved, files))
        groups = [group for group in (*self.structures, *self.alias_groups) if group.aliases]
        keys, by_key = namesakes_among(merged, groups)
        aliases = {by_key[key].id: g.aliases for g in groups if (key := keys[g.name]) in by_key}
        return tuple(
            replace(s, aliases=tuple(dict.fromkeys(s.aliases + aliases.get(s.id, ()))))
            for s in merged
        )


def declaration_in(folder: Path, tabled: Iterable[Structure] = ()) -> Declaration:
    """A folder's `dataset.json`, with colours and further names from a label table."""
    files = [path for path in entries(folder) if path.is_file()]
    texts = [p for p in files if p.suffix.lower() in (".txt", ".label") and not is_zipped(p)]
    texts = [path for path in texts if path.stat().st_size < 1e7]
    described = {s.id: s for s in chain(*map(read_itksnap_labels, texts), tabled)}
    if path := description_in(folder):
        return read_declaration(path, described.values())
    return Declaration(tuple(described[label] for label in sorted(described)))


def first_declaration(
    folders: Iterable[Path], tabled: Sequence[Structure] = ()
) -> tuple[Declaration, list[str]]:
    """That of the first folder that has one, and warnings. Nobody asked for these files."""
    notes: list[str] = []
    for folder in dict.fromkeys(folders):
        try:
            if declaration_in(folder) != Declaration():
                return declaration_in(folder, tabled), notes
        except Refusal as refusal:
            if Path(refusal.file).is_file():
                notes.append(f"Not used for the names of structures: {refusal}")
    return Declaration(tuple(tabled)), notes


def read_declaration(path: Path, described: Iterable[Structure] = ()) -> Declaration:
    description = read_description(path)
    with reading(path, "a dataset.json", 'Write "labels" as {"1": "liver"} or {"liver": 1}'):
        labelled = _labels(path, description)
    with reading(path, "a dataset.json", 'Write "aliases" as {"liver": ["Leber", "foie"]}'):
        groups = _alias_groups(description.get("aliases") or {})
    with reading(path, "a dataset.json", 'Write "structures" as ["liver", "spleen"]'):
        choice = _names(description.get("structures") or [])
    found = {structure.id: structure for structure in described}
    for new in labelled:
        old = found.get(new.id, new)
        values = new.overlap_values or old.overlap_values
        found[new.id] = replace(new, colour=old.colour, overlap_values=values)
    structures, groups = _with_aliases(path, [found[label] for label in sorted(found)], groups)
    return Declaration(tuple(structures), tuple(groups), choice, bool(labelled))


def write_draft(path: Path, folder: Path, names: Sequence[str], groups: list[list[str]]) -> None:
    """Write the folder's `dataset.json` with a list of `names`, and `groups` joined as aliases."""
    source = description_in(folder)
    description = read_description(source) if source else {}
    aliases = {g.name: list(g.aliases) for g in _alias_groups(description.get("aliases") or {})}
    for name, *others in groups:
        absorbed = [each for other in others for each in (other, *aliases.pop(other, ()))]
        aliases[name] = [*aliases.get(name, ()), *absorbed]
    leaders = {other: name for name, *others in groups for other in others}
    chosen = list(dict.fromkeys(leaders.get(name, name) for name in names))
    text = json.dumps(
        description | {"structures": chosen, "aliases": aliases}, indent=2, ensure_ascii=False
    )
    with published(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8")


def _labels(path: Path, description: Mapping[str, Any]) -> list[Structure]:
    """From id to name, or nnU-Net v2's name to id or to a region's ids. Later names are aliases."""
    labels = description.get("labels") or {}
    if isinstance(labels, list):
        labels = dict(enumerate(labels, int(name_key(_names(labels[0])[0]) not in _BACKGROUND)))
    is_by_id = all(str(key).strip().isdecimal() and _is_text(labels[key]) for key in labels)
    regions: dict[frozenset[int], list[str]] = defaultdict(list)
    for key, value in labels.items():
        ids, names = ([key], _names(value)) if is_by_id else (value, _names(key))
        ids = ids if isinstance(ids, list) else [ids]
        for label in ids:
            if not re.fullmatch(r"\s*\d+(\.0)?\s*", str(label)):
                problem = f"the label {names[0]!r} has the id {label!r}"
                raise Refusal(path, problem, "Give a whole number")
        if (values := frozenset(int(float(label)) for label in ids) - {0}) and any(names):
            regions[values] += filter(None, names)
    # A region takes an id that no smaller one has: nnU-Net's own choice, if it states one.
    stated = dict(zip(regions, description.get("regions_class_order") or (), strict=False))
    free = count(max((max(values) for values in regions), default=0) + 1)
    structures: dict[int, Structure] = {}
    for values in sorted(regions, key=len):
        unclaimed = sorted(values - structures.keys(), key=lambda n: (n != stated.get(values), n))
        label, (name, *aliases) = unclaimed[0] if unclaimed else next(free), regions[values]
        structures[label] = Structure(label, name, None, (*aliases,), (*sorted(values - {label}),))
    return list(structures.values())


def _alias_groups(aliases: Mapping[str, Any]) -> list[Structure]:
    """From a name to a list of its aliases, or from one alias to its name."""
    groups: dict[str, list[str]] = defaultdict(list)
    for key, value in aliases.items():
        name, others = (value, [key]) if isinstance(value, str) else (key, value)
        groups[one_line(name)] += _names(others)
    return [Structure(0, name, aliases=tuple(others)) for name, others in groups.items()]


def _with_aliases(
    path: Path, structures: list[Structure], groups: Sequence[Structure]
) -> tuple[list[Structure], list[Structure]]:
    """Give each group's names to the structure that has one of them. Also returns the rest."""
    owners: dict[str, str] = {}
    rest = []
    for group in groups:
        names = group.name, *group.aliases
        for name in names:
            if (owner := owners.setdefault(name_key(name), group.name)) != group.name:
                problem = f"gives the name {name} to both {owner} and {group.name}"
                raise Refusal(path, problem, "List each alias under one structure")
        keys = matching_keys([[s.name for s in structures], *([name] for name in names)])
        wanted = {keys[name] for name in names}
        match [n for n, structure in enumerate(structures) if keys[structure.name] in wanted]:
            case []:
                rest.append(group)
            case [n]:
                old = structures[n]
                others = dict.fromkeys(name for name in (*old.aliases, *names) if name != old.name)
                structures[n] = replace(old, aliases=tuple(others))
            case [first, second, *_]:
                both = f"{structures[first].name} and {structures[second].name}"
                problem = f"makes {both} aliases, but gives them different ids"
                raise Refusal(path, problem, 'Keep one of them in "labels"')
    return structures, rest


def _is_text(value: object) -> bool:
    return all(isinstance(each, str) for each in (value if isinstance(value, list) else [value]))


def _names(value: Any) -> tuple[str, ...]:
    names = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str | int) for name in names):
        raise TypeError(value)
    return tuple(one_line(str(name)) for name in names)
