"""Labelled scans, paired up from a folder or a CSV."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from atlasweave.formats.datasets.descriptions import description_in, stated_modality
from atlasweave.formats.datasets.layouts import Case, cases_in_folder, cases_in_table
from atlasweave.formats.files import Refusal, ending_of, entries
from atlasweave.formats.labels import LoadedLabels, label_ids, named_structures, read_labels
from atlasweave.formats.scans import (
    DEFAULTS,
    LoadedScan,
    ReadOptions,
    Source,
    read_scan,
)
from atlasweave.formats.structures import (
    ignore_id,
    merged_by_name,
    read_dataset_labels,
    read_itksnap_labels,
    require_shared_structure,
)
from atlasweave.image.volumes import LabelMap, Modality, Scan, Structure
from atlasweave.runtime.errors import InputError


@dataclass(frozen=True)
class Dataset:
    path: Path
    cases: tuple[Case, ...]
    structures: tuple[Structure, ...] = ()
    """Those that are named somewhere. The label maps may hold further ids, or lack some."""
    declared_ids: frozenset[int] = frozenset()
    """The ids that `dataset.json` or an ITK-SNAP file names."""
    modality: Modality | None = None
    """What `dataset.json` states for the channel that is read."""


@dataclass(frozen=True, eq=False)
class LoadedCase:
    scan: Scan
    labels: LabelMap
    """The data set's ids, on the scan's grid."""
    notes: tuple[str, ...] = ()
    structures: tuple[Structure, ...] = ()
    """Those that the label file names."""
    absent_ids: tuple[int, ...] = ()
    """The overlaps that its structures have in other cases, but not here."""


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
    cases = (
        cases_in_folder(path, options, refusals)
        if path.is_dir()
        else cases_in_table(path, refusals)
    )
    if not (cases or refusals):
        raise Refusal(path, "holds no labelled scans", "Add scans and their label maps")
    declared: tuple[Structure, ...] = ()
    modality = None
    try:
        declared = declared_structures(folder)
        modality = stated_modality(folder, options.channel)
    except Refusal as refusal:
        refusals.append(refusal)
    named = []
    for case in cases:
        if case.labels.is_dir() or not ending_of(case.labels).startswith(".nii"):
            with suppress(Refusal):  # reported when the case is read
                named.append(named_structures(case.labels))
    if len(named) == len(cases) and all(named):
        try:
            require_shared_structure(path, named)
        except Refusal as refusal:
            refusals.append(refusal)
    declared_ids = frozenset(structure.id for structure in declared)
    structures = merged_by_name(declared, *named)
    return Dataset(path, tuple(cases), structures, declared_ids, modality), refusals


def declared_structures(folder: Path) -> tuple[Structure, ...]:
    """Names from a folder's `dataset.json`; colours, and further names, from an ITK-SNAP file."""
    files = [path for path in entries(folder) if path.is_file()]
    texts = [p for p in files if p.suffix.lower() in (".txt", ".label") and p.stat().st_size < 1e7]
    found = {s.id: s for path in texts for s in read_itksnap_labels(path)}
    if description := description_in(folder):
        for named in read_dataset_labels(description):
            found[named.id] = replace(found.get(named.id, named), name=named.name)
    return tuple(found[label] for label in sorted(found))


def read_case_scan(dataset: Dataset, case: Case, options: ReadOptions = DEFAULTS) -> LoadedScan:
    """A case's scan, with the modality that its file states, or else its data set."""
    loaded = read_scan(case.image, options)
    modality = loaded.scan.modality or dataset.modality
    return replace(loaded, scan=replace(loaded.scan, modality=modality))


def load_case(dataset: Dataset, case: Case, options: ReadOptions = DEFAULTS) -> LoadedCase:
    scan, known = read_case_scan(dataset, case, options), dataset.structures
    return paired(scan, read_labels(case.labels, options, on=scan, known=known), known)


def load_pair(
    image: Source,
    labels: Source,
    options: ReadOptions = DEFAULTS,
    *,
    known: tuple[Structure, ...] = (),
) -> LoadedCase:
    """Read an atlas. Structures that its label file names get the ids of `known` namesakes."""
    scan = read_scan(image, options)
    return paired(scan, read_labels(labels, options, on=scan, known=known), known)


def paired(scan: LoadedScan, loaded: LoadedLabels, known: tuple[Structure, ...]) -> LoadedCase:
    """Refuse labels that cannot serve as this scan's."""
    ids = label_ids(loaded.labels.voxels)
    if not ids.size:
        raise Refusal(loaded.name, "has no labelled voxels", "Label it, or leave this case out")
    if (unlabelled := ignore_id(known)) in ids.tolist():
        problem = f"is only partly labelled: it has nnU-Net's ignore label ({unlabelled})"
        fix = "Label those voxels, set them to 0 if they are background, or leave this case out"
        raise Refusal(loaded.name, problem, fix)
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
