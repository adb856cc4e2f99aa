"""Structures' names and colours, and the files that hold them."""

import colorsys
import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from atlasweave.formats.files import Refusal, listed, reading
from atlasweave.formats.overlaps import combinations_of, joined
from atlasweave.formats.structure_names import matching_keys, namesakes_among
from atlasweave.image.volumes import Structure
from atlasweave.runtime.atomic import published

Colour = tuple[int, int, int]

_SNAP_ROW = re.compile(r'\s*(\d+)\s+(\d+)\s+(\d+)\s+(\d+)\s+[\d.]+\s+\d\s+\d\s+"(.*)"\s*')


def colour_of(structure: Structure) -> Colour:
    """A structure's own colour, or one that depends on its id alone."""
    if structure.colour:
        return structure.colour
    step = structure.id - 1
    hue = step * 0.381966 % 1  # the golden angle keeps neighbouring ids far apart
    red, green, blue = colorsys.hsv_to_rgb(hue, (0.8, 0.55)[step // 5 % 2], (1, 0.8)[step // 8 % 2])
    return round(255 * red), round(255 * green), round(255 * blue)


def structures_for(ids: Iterable[int], known: Iterable[Structure] = ()) -> tuple[Structure, ...]:
    """A structure for each id. One that nobody has named is called `label_<id>`."""
    by_id = {structure.id: structure for structure in known}
    return tuple(by_id.get(int(n)) or Structure(int(n), f"label_{n}") for n in ids)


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


def ignore_id(structures: Iterable[Structure]) -> int | None:
    """The id by which an nnU-Net data set marks voxels that nobody has labelled, if it has one."""
    return next((structure.id for structure in structures if structure.name == "ignore"), None)


def without_aliases(found: Sequence[Structure], known: Sequence[Structure]) -> list[Structure]:
    """A file's structures, with each alias of a known one replaced by its name. Names go first."""
    aliases = {alias: structure.name for structure in known for alias in structure.aliases}
    keys = matching_keys([[s.name for s in known], aliases, [s.name for s in found]])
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
    for key, (first, *others) in namesakes.items():
        if key in by_key:
            namesake = by_key[key]
            result[namesake.id] = replace(namesake, colour=namesake.colour or first.colour)
        elif first.id > 0 and first.id not in result and all(s.id == first.id for s in others):
            result[first.id] = first
        else:
            homeless.append(first)
    for label, structure in enumerate(homeless, max(result, default=0) + 1):
        result[label] = replace(structure, id=label)
    return tuple(result[label] for label in sorted(result))


def require_shared_structure(dataset: Path, cases: Sequence[Sequence[Structure]]) -> None:
    """Refuse several cases of which no two have a structure in common."""
    keys, _ = namesakes_among((), *cases)
    uses = Counter(key for case in cases for key in {keys[structure.name] for structure in case})
    if len(cases) > 1 and max(uses.values(), default=0) == 1:
        first, second = (listed(sorted(s.name for s in case), most=3) for case in cases[:2])
        problem = f"its cases share no structure (one has {first}; another has {second})"
        raise Refusal(dataset, problem, "Give each structure the same name or id in every case")


def read_json(path: Path) -> dict:
    with reading(path, "a JSON object"):
        try:
            return dict(json.loads(path.read_bytes()).items())
        except json.JSONDecodeError as error:
            problem = f"not valid JSON at line {error.lineno} ({error.msg})"
            raise Refusal(path, problem, "Correct that line") from None


def read_dataset_labels(path: Path) -> tuple[Structure, ...]:
    """The `labels` of a `dataset.json`: id to name, or nnU-Net v2's name to id."""
    with reading(path, "a dataset.json", 'Write "labels" as {"1": "liver"} or {"liver": 1}'):
        labels = read_json(path).get("labels") or {}
        pairs = list(enumerate(labels) if isinstance(labels, list) else labels.items())
        if not all(str(key).strip().isdecimal() and isinstance(name, str) for key, name in pairs):
            # A region of several ids names none of them.
            regions = [(ids if isinstance(ids, list) else [ids], name) for name, ids in pairs]
            pairs = [(ids[0], name) for ids, name in regions if len(ids) == 1]
        for label, name in pairs:
            if not re.fullmatch(r"\s*\d+(\.0)?\s*", str(label)):
                raise Refusal(
                    path, f"the label {name!r} has the id {label!r}", "Give a whole number"
                )
        names = {int(float(label)): one_line(name) for label, name in pairs}
    return tuple(Structure(n, names[n]) for n in sorted(names) if n > 0 and names[n])


def read_itksnap_labels(path: Path) -> tuple[Structure, ...]:
    """The structures of an ITK-SNAP label description file; none if it is some other text."""
    with reading(path, "a text file"):
        lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    rows = [row for line in lines if (row := _SNAP_ROW.fullmatch(line)) and int(row[1])]
    return tuple(Structure(int(r[1]), r[5], as_colour(map(int, r.group(2, 3, 4)))) for r in rows)


def write_itksnap_labels(path: Path, structures: Iterable[Structure]) -> None:
    lines = ["# ITK-SnAP Label Description File", "# IDX -R- -G- -B- -A-- VIS MSH LABEL"]
    lines.append('0 0 0 0 0 0 0 "Clear Label"')
    for structure in structures:
        name = one_line(structure.name).replace('"', "'")  # the format has no escapes
        lines.append('{} {} {} {} 1 1 1 "{}"'.format(structure.id, *colour_of(structure), name))
    with published(Path(path)) as draft:
        draft.write_text("\n".join(lines) + "\n", encoding="utf-8")


def slicer_segments(tags: Mapping[str, str]) -> list[tuple[Structure, int]]:
    """The segments of a `.seg.nrrd` header, each with its layer."""
    numbers = sorted(int(m[1]) for key in tags if (m := re.fullmatch(r"Segment(\d+)_Name", key)))
    segments = []
    for n in numbers:
        shares = tags.get(f"Segment{n}_Color", "").split()
        colour = as_colour(255 * float(share) for share in shares) if shares else None
        # Before Slicer 4.11, each segment had a layer of its own and no value.
        value, layer = tags.get(f"Segment{n}_LabelValue", 0), tags.get(f"Segment{n}_Layer", n)
        segments.append((Structure(int(value), tags[f"Segment{n}_Name"], colour), int(layer)))
    return segments


def slicer_tags(structures: Iterable[Structure], shape: Sequence[int]) -> dict[str, str]:
    tags = {
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    for n, structure in enumerate(structures):
        fields = {
            "ID": f"Segment_{structure.id}",
            "Name": one_line(structure.name),
            "NameAutoGenerated": "0",
            "Color": " ".join(f"{part / 255:.6f}" for part in colour_of(structure)),
            "ColorAutoGenerated": "0",
            "LabelValue": str(structure.id),
            "Layer": "0",
            "Extent": " ".join(f"0 {size - 1}" for size in shape),
        }
        tags |= {f"Segment{n}_{key}": value for key, value in fields.items()}
    return tags


def one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f]+", " ", text).strip()


def as_colour(parts: Iterable[float]) -> Colour:
    red, green, blue = (min(max(round(part), 0), 255) for part in parts)
    return red, green, blue
