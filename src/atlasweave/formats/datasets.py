"""Labelled scans, paired up from a folder or a CSV."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from atlasweave.formats.files import (
    Refusal,
    ending_of,
    entries,
    folded,
    is_dicom,
    name_of,
    volume_files,
)
from atlasweave.formats.labels import LoadedLabels, label_ids, named_structures, read_labels
from atlasweave.formats.scans import (
    DEFAULTS,
    LoadedScan,
    ReadOptions,
    ScanSource,
    Source,
    named_apart,
    read_scan,
    series_below,
    split_channel,
)
from atlasweave.formats.structures import merged_by_name, read_dataset_labels, read_itksnap_labels
from atlasweave.formats.tables import read_csv
from atlasweave.image.volumes import LabelMap, Scan, Structure
from atlasweave.runtime.errors import InputError

_LAYOUTS = (("imagestr", "labelstr"), ("images", "labels"), ("images", "masks"))
_LABEL_SUFFIX = re.compile(r"[_.-](seg|segmentation|labels?|mask|gt)$")
_COLUMNS = {
    "image": ("images", "image path", "image file", "scan", "scans"),
    "labels": ("label", "label path", "labels path", "label file", "segmentation", "seg", "mask"),
    "name": ("case", "case id", "case name"),
    "subject": ("subject id", "patient", "patient id"),
}


@dataclass(frozen=True)
class Case:
    name: str
    image: Path
    labels: Path
    """A file, or a folder with one mask per structure."""
    subject: str | None = None


@dataclass(frozen=True)
class Dataset:
    path: Path
    cases: tuple[Case, ...]
    structures: tuple[Structure, ...] = ()
    """Those that are named somewhere. The label maps may hold further ids, or lack some."""


@dataclass(frozen=True, eq=False)
class LoadedCase:
    scan: Scan
    labels: LabelMap
    """The data set's ids, on the scan's grid."""
    notes: tuple[str, ...] = ()
    structures: tuple[Structure, ...] = ()
    """Those that the label file names."""


def open_dataset(path: str | os.PathLike, options: ReadOptions = DEFAULTS) -> Dataset:
    """Pair the scans with their labels. No voxels are read."""
    dataset, refusals = survey_dataset(Path(path), options)
    if refusals:
        raise InputError("\n".join(map(str, refusals)))
    return dataset


def survey_dataset(path: Path, options: ReadOptions) -> tuple[Dataset, list[Refusal]]:
    """The cases that can be paired, and a refusal for each file that cannot."""
    refusals: list[Refusal] = []
    if not path.exists():
        raise Refusal(path, "no such file or folder", "Check the path")
    if path.name.lower() == "dataset.json":
        path = path.parent
    folder = path if path.is_dir() else path.parent
    cases = _from_folder(path, options, refusals) if path.is_dir() else _from_table(path, refusals)
    if not (cases or refusals):
        raise Refusal(path, "holds no labelled scans", "Add scans and their label maps")
    declared: tuple[Structure, ...] = ()
    try:
        declared = declared_structures(folder)
    except Refusal as refusal:
        refusals.append(refusal)
    named = []
    for case in cases:
        if case.labels.is_dir() or not ending_of(case.labels).startswith(".nii"):
            with suppress(Refusal):  # reported when the case is read
                named += named_structures(case.labels)
    return Dataset(path, tuple(cases), merged_by_name(declared, named)), refusals


def declared_structures(folder: Path) -> tuple[Structure, ...]:
    """Names from a folder's `dataset.json`; colours, and further names, from an ITK-SNAP file."""
    files = [path for path in entries(folder) if path.is_file()]
    texts = [p for p in files if p.suffix.lower() in (".txt", ".label") and p.stat().st_size < 1e7]
    found = {s.id: s for path in texts for s in read_itksnap_labels(path)}
    for path in files:
        if path.name.lower() == "dataset.json":
            for named in read_dataset_labels(path):
                found[named.id] = replace(found.get(named.id, named), name=named.name)
    return tuple(found[label] for label in sorted(found))


def load_case(dataset: Dataset, case: Case, options: ReadOptions = DEFAULTS) -> LoadedCase:
    return load_pair(case.image, case.labels, options, known=dataset.structures)


def load_pair(
    image: Source,
    labels: Source,
    options: ReadOptions = DEFAULTS,
    *,
    known: tuple[Structure, ...] = (),
) -> LoadedCase:
    """Read an atlas. Structures that its label file names get the ids of `known` namesakes."""
    scan = read_scan(image, options)
    return paired(scan, read_labels(labels, options, on=scan, known=known))


def paired(scan: LoadedScan, loaded: LoadedLabels) -> LoadedCase:
    """Refuse labels that cannot serve as this scan's."""
    ids = label_ids(loaded.labels.voxels)
    if not ids.size:
        raise Refusal(loaded.name, "has no labelled voxels", "Label it, or leave this case out")
    values, labels = (
        v[:, :, :: len(v.T) // 16 + 1] for v in (scan.scan.voxels, loaded.labels.voxels)
    )
    if _changes(labels) > _changes(values) and len(ids) > len(label_ids(scan.scan.voxels)):
        problem = f"looks like a scan, and {scan.name} like its labels"
        raise Refusal(loaded.name, problem, "Image and labels are swapped: exchange them")
    if len(ids) > 32 and np.array_equal(values, labels):
        raise Refusal(loaded.name, f"is a copy of the scan {scan.name}", "Give its label map")
    return LoadedCase(scan.scan, loaded.labels, scan.notes + loaded.notes, loaded.structures)


def _changes(voxels: np.ndarray) -> int:
    return int(np.count_nonzero(voxels[1:] != voxels[:-1]))


def _from_folder(folder: Path, options: ReadOptions, refusals: list[Refusal]) -> list[Case]:
    inside = {path.name.lower(): path for path in entries(folder) if path.is_dir()}
    layout = next((names for names in _LAYOUTS if all(name in inside for name in names)), None)
    if layout is None:
        fix = (
            "Give a folder with images/ and labels/ (or imagesTr/ and labelsTr/), or a CSV of pairs"
        )
        raise Refusal(folder, "is not a data set", fix)
    image_folder, label_folder = (inside[name] for name in layout)
    images = [ScanSource(name_of(file), file) for file in volume_files(image_folder)]
    images += series_below(image_folder)
    sources = volume_files(label_folder)
    sources += [path for path in entries(label_folder) if path.is_dir() or is_dicom(path)]
    labels = _by_case(sources, {folded(image.name) for image in images})
    groups: dict[str, list[tuple[int | None, ScanSource]]] = defaultdict(list)
    for image in images:
        case, channel = split_channel(image.name)
        patient = image.path.relative_to(image_folder).parts[:1]
        if folded(image.name) in labels:
            case, channel = image.name, None
        elif image.path.is_dir() and patient and folded(patient[0]) in labels:
            case, channel = patient[0], None
        groups[folded(case)].append((channel, ScanSource(case, image.path)))
    cases = []
    for key, group in groups.items():
        try:
            if key in labels:
                image = _only_image(group, options)
                cases.append(Case(image.name, image.path, _only(labels[key], "label maps")))
            else:
                fix = f"Add one of the same name to {label_folder}, or remove the scan"
                refusals += [Refusal(image.path, "has no label map", fix) for _, image in group]
        except Refusal as refusal:
            refusals.append(refusal)
    fix = f"Add one of the same name to {image_folder}, or remove the label map"
    unpaired = [path for key, paths in labels.items() if key not in groups for path in paths]
    refusals += [Refusal(path, "has no scan", fix) for path in unpaired]
    return sorted(cases, key=lambda case: case.name)


def _by_case(labels: list[Path], scans: set[str]) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for path in labels:
        key = folded(name_of(path))
        plain = key in scans or any(split_channel(scan)[0] == key for scan in scans)
        found[key if plain else _LABEL_SUFFIX.sub("", key)].append(path)
    return dict(found)


def _only_image(group: list[tuple[int | None, ScanSource]], options: ReadOptions) -> ScanSource:
    channels = sorted({channel for channel, _ in group if channel is not None})
    if len(channels) > 1:
        if options.channel not in channels:
            fix = f"Pick one with --channel {channels[0]} to {channels[-1]}"
            raise Refusal(group[0][1].path, f"is one of {len(channels)} channels", fix)
        group = [entry for entry in group if entry[0] == options.channel]
    _only([image.path for _, image in group], "scans")
    return group[0][1]


def _only(paths: list[Path], kind: str) -> Path:
    if len(paths) > 1:
        problem = f"it and {paths[1]} are {kind} of one case"
        raise Refusal(paths[0], problem, "Keep one, or list the pairs in a CSV")
    return paths[0]


def _from_table(table: Path, refusals: list[Refusal]) -> list[Case]:
    if ending_of(table) or table.suffix.lower() in (".xlsx", ".xls", ".ods", ".zip"):
        fix = "Give a folder with images/ and labels/, or a CSV of pairs"
        raise Refusal(table, "is not a data set", fix)
    cases = []
    for row in read_csv(table, _COLUMNS, required=("image", "labels")):
        paths = []
        for column in ("image", "labels"):
            cell = row.cells[column]
            path = table.parent / Path(cell.replace("\\", "/")).expanduser()
            if cell and path.exists():
                paths.append(path)
            else:
                problem = f"names {path}, which does not exist" if cell else f"has no {column}"
                fix = "Give a path, absolute or from the table's folder"
                refusals.append(Refusal(table, f"line {row.line} {problem}", fix))
        if len(paths) == 2:
            name = re.sub(r"[\\/]|^\.", "_", row.cells.get("name") or name_of(paths[0]))
            cases.append(Case(name, paths[0], paths[1], row.cells.get("subject") or None))
    apart = named_apart([ScanSource(case.name, case.image) for case in cases])
    return [replace(case, name=scan.name) for case, scan in zip(cases, apart, strict=True)]
