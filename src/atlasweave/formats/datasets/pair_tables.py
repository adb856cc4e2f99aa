"""A data set as a CSV, with a row for each scan and its labels."""

import re
from dataclasses import replace
from pathlib import Path

from atlasweave.formats.archives import located
from atlasweave.formats.bids.images import kinds_in
from atlasweave.formats.bids.names import BidsFile
from atlasweave.formats.channels import numbered_files
from atlasweave.formats.datasets.layouts import Case, ChannelFiles, case_of
from atlasweave.formats.datasets.problems import Problem, collecting, error
from atlasweave.formats.files import (
    Refusal,
    ending_of,
    name_of,
    portable,
)
from atlasweave.formats.finding import ScanSource, named_apart, split_channel
from atlasweave.formats.scans import MAX_CHANNELS, ReadOptions
from atlasweave.formats.tables import Row, read_csv

_COLUMNS = {
    "image": ("images", "image path", "image file", "scan", "scans"),
    "labels": ("label", "label path", "labels path", "label file", "segmentation", "seg", "mask"),
    "name": ("case", "case id", "case name"),
    "subject": ("subject id", "patient", "patient id"),
}


def cases_in_table(table: Path, options: ReadOptions, problems: list[Problem]) -> list[Case]:
    """The rows whose files exist. Each other row adds to `problems`."""
    if ending_of(table) or table.suffix.lower() in (".xlsx", ".xls", ".ods"):
        fix = "Give a folder with images/ and labels/, or a CSV of pairs"
        raise Refusal(table, "is not a data set", fix)
    rows = [
        (row, paths[0], paths[1])
        for row in read_csv(table, _COLUMNS, required=("image", "labels"))
        if not row.is_summary or (row.cells["image"] and row.cells["labels"].strip("0123456789"))
        if len(paths := _paths_in(row, problems)) == 2
    ]
    groups = _channel_files([image for _, image, _ in rows])
    numbers = {number for group in groups for number, _ in group}
    cases = []
    for (row, image, labels), group in zip(rows, groups, strict=True):
        with collecting(problems):
            case = case_of(group, labels, options, numbers)
            name = portable(re.sub(r"[\\/\x00-\x1f]|^\.", "_", row.cells.get("name") or case.name))
            case = replace(case, name=name, subject=row.cells.get("subject") or case.subject)
            if len(kinds := kinds_in(options.series)) > 1 and BidsFile.of(image):
                case = replace(case, channels=kinds)
            cases.append(case)
    apart = named_apart([ScanSource(case.name, case.image) for case in cases])
    return [replace(case, name=scan.name) for case, scan in zip(cases, apart, strict=True)]


def _paths_in(row: Row, problems: list[Problem]) -> list[Path]:
    paths = []
    for column in ("image", "labels"):
        cell = row.cells[column]
        path = located(row.path.parent / Path(cell.replace("\\", "/")).expanduser())
        if cell and path.exists():
            paths.append(path)
        else:
            problem = f"names {path}, which does not exist" if cell else f"has no {column}"
            fix = "Give a path, absolute or from the table's folder"
            problems.append(error(row.path, f"line {row.line} {problem}", fix))
    return paths


def _channel_files(images: list[Path]) -> list[ChannelFiles]:
    """If every row names an `x_0000`, the files `x_0001` and so on beside it are its channels."""
    names = [split_channel(name_of(image)) for image in images]
    groups = list(map(numbered_files, images)) if all(n == 0 for _, n in names) else []
    if not any(1 < len(files) <= MAX_CHANNELS for files in groups):
        return [[(None, ScanSource(name_of(image), image))] for image in images]
    return [
        [(number, ScanSource(name, file)) for number, file in enumerate(files)]
        for (name, _), files in zip(names, groups, strict=True)
    ]
