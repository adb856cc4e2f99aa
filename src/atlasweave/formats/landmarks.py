"""Named points, in RAS mm: CSV, and Slicer's `.mrk.json` and `.fcsv`."""

import csv
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from atlasweave.formats.files import Refusal, name_of, one_line, portable, read_json, reading
from atlasweave.formats.tables import read_csv, write_csv
from atlasweave.runtime.atomic import published

LANDMARK_ENDINGS = _MARKUPS, _JSON, _FCSV, _CSV = ".mrk.json", ".json", ".fcsv", ".csv"

_SIGNS = {"RAS": (1, 1, 1), "LPS": (-1, -1, 1)}
_MM_PER_UNIT = {"mm": 1.0, "um": 0.001}
_FCSV_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID"
_SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/"
    "Schema/markups-schema-v1.0.3.json#"
)
_COLUMNS = {
    "name": ("label", "landmark", "point", "id"),
    "x": ("x_mm", "r", "r_mm", "l", "l_mm"),
    "y": ("y_mm", "a", "a_mm", "p", "p_mm"),
    "z": ("z_mm", "s", "s_mm"),
    "l": ("l_mm",),
    "p": ("p_mm",),
    "space": ("coordinate system",),
}

_Points = Iterator[tuple[str, np.ndarray]]


def landmark_format(path: Path) -> str:
    """The usual ending of the format that a file is taken to have."""
    return {_JSON: _MARKUPS, _FCSV: _FCSV}.get(path.suffix.lower(), _CSV)


def scan_name_of(path: Path) -> str:
    """The name of the scan that a file of landmarks, or any other, is named after."""
    ending = next((end for end in LANDMARK_ENDINGS if path.name.lower().endswith(end)), None)
    return portable(path.name[: -len(ending)]) if ending else name_of(path)


def read_landmarks(path: str | os.PathLike) -> dict[str, np.ndarray]:
    """Points in RAS mm, by name and in the file's order."""
    path = Path(path)
    reader = {_MARKUPS: _from_markups, _FCSV: _from_fcsv, _CSV: _from_table}[landmark_format(path)]
    points: dict[str, np.ndarray] = {}
    with reading(path, "a list of landmarks"):
        for number, (name, point) in enumerate(reader(path), 1):
            name = name.strip() or str(number)
            if name in points:
                raise Refusal(path, f"has two landmarks named {name!r}", "Give each its own name")
            if point.shape != (3,) or not np.isfinite(point).all():
                raise Refusal(path, f"landmark {name!r} has no position", "Place or remove it")
            points[name] = point + 0.0
    if not points:
        raise Refusal(path, "holds no landmarks", "Add points to it")
    return points


def write_landmarks(path: str | os.PathLike, points_mm: Mapping[str, ArrayLike]) -> None:
    """Write RAS mm points as `.mrk.json`, `.fcsv` or otherwise CSV."""
    path = Path(path)
    ras = {name: np.asarray(point, float) for name, point in points_mm.items()}
    lps = {name: (point * _SIGNS["LPS"]).tolist() for name, point in ras.items()}
    if landmark_format(path) == _CSV:
        rows = ([name, *point.tolist(), "RAS"] for name, point in ras.items())
        return write_csv(path, ["name", "x", "y", "z", "space"], rows)
    with published(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        if landmark_format(path) == _MARKUPS:
            points = [{"label": name, "position": point} for name, point in lps.items()]
            markup = {"type": "Fiducial", "coordinateSystem": "LPS", "controlPoints": points}
            json.dump({"@schema": _SCHEMA, "markups": [markup]}, file, indent=1)
        else:
            file.write("# Markups fiducial file version = 4.11\n# CoordinateSystem = LPS\n")
            file.write(f"# columns = {_FCSV_COLUMNS}\n")
            csv.writer(file, lineterminator="\n").writerows(
                [n, *point, 0, 0, 0, 1, 1, 1, 0, one_line(name), "", ""]
                for n, (name, point) in enumerate(lps.items(), 1)
            )


def _signs(path: Path, space: str) -> np.ndarray:
    if space.upper() not in _SIGNS:
        raise Refusal(path, f"has the coordinate system {space!r}", "Save it in RAS or LPS")
    return np.array(_SIGNS[space.upper()], float)


def _from_markups(path: Path) -> _Points:
    for markup in read_json(path)["markups"]:
        units = markup.get("coordinateUnits", "mm")
        scale = _MM_PER_UNIT[units if isinstance(units, str) else units[0]]
        scales = scale * _signs(path, markup.get("coordinateSystem", "LPS"))
        for point in markup.get("controlPoints", ()):
            if point.get("positionStatus", "defined") == "defined":
                position = np.array(point.get("position") or math.nan, float)
                yield str(point.get("label") or ""), position * scales


def _from_fcsv(path: Path) -> _Points:
    text = path.read_text(encoding="utf-8-sig")
    settings = dict(re.findall(r"^#\s*(\w+)\s*=\s*(\w.*?)[\s,]*$", text, re.MULTILINE))
    space = settings.get("CoordinateSystem", "RAS")
    signs = _signs(path, {"0": "RAS", "1": "LPS"}.get(space, space))
    lines = (line for line in text.splitlines() if line.strip(" ,") and not line.startswith("#"))
    for row in csv.DictReader(lines, settings.get("columns", _FCSV_COLUMNS).split(",")):
        yield row.get("label") or "", signs * [float(row[axis]) for axis in "xyz"]


def _from_table(path: Path) -> _Points:
    for row in read_csv(path, _COLUMNS, required=("x", "y", "z")):
        if row.is_summary:
            continue
        headed = (-1 if "l" in row.cells else 1, -1 if "p" in row.cells else 1, 1)
        signs = _signs(path, row.cells["space"]) if "space" in row.cells else np.array(headed)
        yield row.cells.get("name", ""), signs * [row.number(axis) for axis in "xyz"]
