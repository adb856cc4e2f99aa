"""Structures' names and colours, and the files that hold them."""

import colorsys
import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from statistics import fmean

from atlasweave.formats.files import Refusal, listed, reading
from atlasweave.formats.overlaps import combinations_of, joined
from atlasweave.formats.structure_names import matching_keys, namesakes_among
from atlasweave.image.volumes import Structure
from atlasweave.runtime.atomic import published
from atlasweave.runtime.json_files import decoded

Colour = tuple[int, int, int]

_SNAP_ROW = re.compile(r'\s*(\d+)\s+(\d+)\s+(\d+)\s+(\d+)\s+[\d.]+\s+\d\s+\d\s+"(.*)"\s*')
_COMMENT = "# atlasweave structure: "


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


def read_json(path: Path) -> dict:
    with reading(path, "a JSON object"):
        try:
            return dict(json.loads(path.read_bytes()).items())
        except json.JSONDecodeError as error:
            problem = f"not valid JSON at line {error.lineno} ({error.msg})"
            raise Refusal(path, problem, "Correct that line") from None


def by_value(structures: Sequence[Structure]) -> list[Structure]:
    """A name and a colour for each label value, such as `heart + tumour` for an overlap."""
    by_id = {structure.id: structure for structure in structures}
    result = []
    for value, ids in sorted(combinations_of(structures).items()):
        members = [by_id[value]] if value in by_id else [by_id[label] for label in sorted(ids)]
        colour = as_colour(map(fmean, zip(*map(colour_of, members), strict=True)))
        result.append(Structure(value, " + ".join(each.name for each in members), colour))
    return result


def read_itksnap_labels(path: Path) -> tuple[Structure, ...]:
    """The structures of an ITK-SNAP label description file; none if it is some other text."""
    with reading(path, "a text file"):
        lines = path.read_text("utf-8-sig", errors="replace").splitlines()
        comments = [line.removeprefix(_COMMENT) for line in lines if line.startswith(_COMMENT)]
        details = {s.id: s for s in (decoded(text.encode(), Structure) for text in comments)}
    rows = [row for line in lines if (row := _SNAP_ROW.fullmatch(line)) and int(row[1])]
    overlaps = combinations_of(details.values()).keys() - details.keys()
    return tuple(
        replace(details.get(n, Structure(n, "")), name=row[5], colour=colour)
        for row in rows
        for n, colour in [(int(row[1]), as_colour(map(int, row.group(2, 3, 4))))]
        if n not in overlaps
    )


def write_itksnap_labels(path: Path, structures: Sequence[Structure]) -> None:
    """Each label value has a row. Aliases, and which values overlap, are in comments."""
    lines = ["# ITK-SnAP Label Description File", "# IDX -R- -G- -B- -A-- VIS MSH LABEL"]
    shared = {value for structure in structures for value in structure.overlap_values}
    for structure in structures:
        if structure.aliases or not shared.isdisjoint(structure.values):
            facts = {name: value for name, value in vars(structure).items() if name != "colour"}
            lines.append(_COMMENT + json.dumps(facts))
    lines.append('0 0 0 0 0 0 0 "Clear Label"')
    for structure in by_value(structures):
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


def slicer_tags(layers: Sequence[Sequence[Structure]], shape: Sequence[int]) -> dict[str, str]:
    tags = {
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    placed = [(structure, layer) for layer, members in enumerate(layers) for structure in members]
    for n, (structure, layer) in enumerate(sorted(placed, key=lambda pair: pair[0].id)):
        fields = {
            "ID": f"Segment_{structure.id}",
            "Name": one_line(structure.name),
            "NameAutoGenerated": "0",
            "Color": " ".join(f"{part / 255:.6f}" for part in colour_of(structure)),
            "ColorAutoGenerated": "0",
            "LabelValue": str(structure.id),
            "Layer": str(layer),
            "Extent": " ".join(f"0 {size - 1}" for size in shape),
        }
        tags |= {f"Segment{n}_{key}": value for key, value in fields.items()}
    return tags


def one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f]+", " ", text).strip()


def as_colour(parts: Iterable[float]) -> Colour:
    red, green, blue = (min(max(round(part), 0), 255) for part in parts)
    return red, green, blue
