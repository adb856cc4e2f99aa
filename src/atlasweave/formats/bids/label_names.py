"""What BIDS calls the values of a label map."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from atlasweave.formats.bids.names import BidsFile
from atlasweave.formats.files import Refusal, one_line
from atlasweave.formats.structures.colours import as_colour
from atlasweave.formats.structures.names import undecorated
from atlasweave.formats.tables import read_csv
from atlasweave.image.volumes import Structure


def described_structures(label_maps: Iterable[Path]) -> tuple[Structure, ...]:
    """The structures of some label files, which must agree on the name of each value."""
    found: dict[int, tuple[Structure, Path]] = {}
    tables_in, read = cache(_tables_in), cache(_read_lookup_table)
    for file in filter(None, map(BidsFile.of, label_maps)):
        folders = file.path.absolute().parents[: 4 if "ses" in file.entities else 3]
        tables = [path for folder in folders for path in tables_in(folder) if _applies(path, file)]
        has_table = tables and not (file.suffix == "mask" and "label" in file.entities)
        for structure in read(tables[0]) if has_table else _named_mask(file):
            first, other = found.setdefault(structure.id, (structure, file.path))
            if first != structure and undecorated(first.name) != undecorated(structure.name):
                problem = f"its value {first.id} is {structure.name}, but {first.name} in {other}"
                raise Refusal(file.path, problem, "Give each structure one value in all label maps")
    return tuple(structure for structure, _ in found.values())


def _tables_in(folder: Path) -> list[Path]:
    """The most specific first."""
    return sorted(folder.glob("*dseg.tsv"), key=lambda path: -len(path.name))


def _applies(table: Path, file: BidsFile) -> bool:
    parts = {*(f"{key}-{value}" for key, value in file.entities.items()), *file.suffixes}
    return parts.issuperset(table.stem.split("_")[:-1])


def _named_mask(file: BidsFile) -> tuple[Structure, ...]:
    is_named = "label" in file.entities and file.suffix != "dseg"
    return (Structure(1, file.entities["label"]),) if is_named else ()


def _read_lookup_table(path: Path) -> tuple[Structure, ...]:
    columns = {"index": (), "name": (), "color": ()}
    structures = []
    for row in read_csv(path, columns, required=("index", "name")):
        if (label := row.number("index")) < 0 or not label.is_integer():
            raise Refusal(path, f"line {row.line} has the index {label:g}", "Give a whole number")
        code = re.fullmatch(r"#([\da-fA-F]{6})", row.cells.get("color", ""))
        colour = as_colour(bytes.fromhex(code[1])) if code else None
        if label and (name := one_line(row.cells["name"])) not in ("", "n/a"):
            structures.append(Structure(int(label), name, colour))
    return tuple(structures)
