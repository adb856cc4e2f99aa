"""Labelled scans, paired up from a folder or a CSV."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from atlasweave.formats.archives import located
from atlasweave.formats.bids.label_names import described_structures
from atlasweave.formats.channels import read_channels
from atlasweave.formats.datasets.descriptions import modality_named, stated_channels
from atlasweave.formats.datasets.layouts import Case, cases_in_folder
from atlasweave.formats.datasets.pair_tables import cases_in_table
from atlasweave.formats.datasets.problems import Problem, collecting, error, warnings_among
from atlasweave.formats.datasets.structure_lists import Declaration, declaration_in
from atlasweave.formats.files import Refusal, ending_of, require_existing
from atlasweave.formats.labels.reading import LoadedLabels, label_ids, named_structures, read_labels
from atlasweave.formats.labels.sparse import drawn_part
from atlasweave.formats.readers.stored import slabs_of
from atlasweave.formats.scans import (
    DEFAULTS,
    LoadedScan,
    ReadOptions,
    Source,
    count_channels,
    read_geometry,
)
from atlasweave.formats.structures.choice import as_choice, require_chosen
from atlasweave.formats.structures.lists import require_shared_structure, structures_having
from atlasweave.formats.structures.names import namesakes_among
from atlasweave.formats.structures.overlaps import (
    Combination,
    absent_values,
    combinations_of,
    with_combinations,
)
from atlasweave.image.volumes import LabelMap, Scan, Structure
from atlasweave.runtime.progress import tracked_map


@dataclass(frozen=True)
class Dataset:
    path: Path
    cases: tuple[Case, ...]
    structures: tuple[Structure, ...] = ()
    """Those that are named somewhere. The label maps may hold further ids, or lack some."""
    declared_ids: frozenset[int] = frozenset()
    """The ids that `dataset.json` or an ITK-SNAP file names."""
    channel_names: tuple[str, ...] = ()
    """What `dataset.json` calls the channels that are read."""
    left_out: tuple[Structure, ...] = ()
    """Further named ones, which were not chosen."""
    is_chosen: bool = False
    """Whether ids without a name are left out too."""
    names_by_case: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """The structures of each case whose label file names them."""
    problems: tuple[Problem, ...] = ()
    """Those that were found in pairing its files."""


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
    annotated: np.ndarray | None = None
    """The voxels that were drawn. None stands for all."""


def open_dataset(path: str | os.PathLike, options: ReadOptions = DEFAULTS) -> Dataset:
    """Pair the scans with their labels. Only labels that may overlap are read."""
    dataset = survey_dataset(Path(path), options)
    warnings_among(dataset.problems)
    return _with_overlaps(dataset, options)


def survey_dataset(path: Path, options: ReadOptions) -> Dataset:
    """The cases that can be paired, and an error for each file that cannot."""
    problems: list[Problem] = []
    path = require_existing(located(path))
    if path.name.lower() == "dataset.json":
        path = path.parent
    folder = path if path.is_dir() else path.parent
    cases = (cases_in_folder if path.is_dir() else cases_in_table)(path, options, problems)
    if not (cases or any(problem.severity == "error" for problem in problems)):
        problems.append(error(path, "holds no labelled scans", "Add scans and their label maps"))
    declaration, names = Declaration(), tuple[str, ...]()
    with collecting(problems):
        declaration = declaration_in(folder, described_structures(case.labels for case in cases))
        names = stated_channels(folder, options.channel)
    dataset = _with_structures(Dataset(path, tuple(cases), channel_names=names), declaration)
    with collecting(problems):
        dataset = _with_choice(dataset, declaration, options.structures)
    return replace(dataset, problems=tuple(problems))


def _with_structures(dataset: Dataset, declaration: Declaration) -> Dataset:
    files = {}
    for case in dataset.cases:
        if case.labels.is_dir() or not ending_of(case.labels).startswith(".nii"):
            with suppress(Refusal):  # reported when the case is read
                files[case.name] = declaration.resolved(named_structures(case.labels))
    structures = declaration.merged(files.values())
    keys, by_key = namesakes_among(structures, *files.values())
    names = {
        case: frozenset(by_key[keys[s.name]].name for s in file if keys[s.name] in by_key)
        for case, file in files.items()
        if file
    }
    ids = frozenset(structure.id for structure in declaration.structures)
    return replace(dataset, structures=structures, declared_ids=ids, names_by_case=names)


def _with_choice(dataset: Dataset, declaration: Declaration, choice: Sequence[str]) -> Dataset:
    choice, known = choice or declaration.choice, dataset.structures
    if choice:
        chosen = require_chosen(dataset.path, known, choice)
    elif declaration.is_complete:
        chosen = tuple(structure for structure in known if structure.id in dataset.declared_ids)
    else:
        if len(dataset.names_by_case) == len(dataset.cases):
            require_shared_structure(dataset.path, list(dataset.names_by_case.values()))
        return dataset
    # A region that is left out may share its id with one that stays.
    taken, free = combinations_of(chosen), count(max(combinations_of(known), default=0) + 1)
    left_out = tuple(
        replace(s, id=next(free) if s.id in taken else s.id, overlap_values=())
        for s in known
        if s not in chosen
    )
    return replace(dataset, structures=chosen, left_out=left_out, is_chosen=bool(choice))


def _with_overlaps(dataset: Dataset, options: ReadOptions) -> Dataset:
    """Cases are read apart from each other, so all must know the value of each overlap first."""
    if not (dataset.names_by_case or any(count_channels(c.labels) > 1 for c in dataset.cases)):
        return dataset
    counted = tracked_map("Finding overlaps", partial(_sizes, dataset, options), dataset.cases)
    sizes = sum(counted, Counter[Combination]())
    if all(len(combination) == 1 for combination in sizes):
        return dataset
    ids = {label for combination in sizes for label in combination}
    known = structures_having(ids, (), dataset.structures + dataset.left_out)
    members = combinations_of(known)
    plain = {s.id for s in known if not s.overlap_values and len(members[s.id]) == 1}
    structures = with_combinations(known, sizes, plain)
    return replace(dataset, structures=tuple(s for s in structures if s not in dataset.left_out))


def _sizes(dataset: Dataset, options: ReadOptions, case: Case) -> Counter[Combination]:
    """The voxels of each combination of structures. Problems are reported when the case is read."""
    sizes: Counter[Combination] = Counter()
    with suppress(Refusal):
        scan = read_geometry(case.image, _for_case(options, case))
        loaded = read_case_labels(dataset, case, options, scan)
        members = combinations_of(loaded.structures or dataset.structures)
        for slab in slabs_of(loaded.labels.voxels):
            values, counts = np.unique(slab.T[slab.T != 0], return_counts=True)
            for value, size in zip(values.tolist(), counts.tolist(), strict=True):
                sizes[members.get(value, frozenset([value]))] += size
    return sizes


def read_case_labels(
    dataset: Dataset, case: Case, options: ReadOptions, scan: LoadedScan | None
) -> LoadedLabels:
    """A case's labels, less the structures that the data set leaves out."""
    chooses = dataset.is_chosen or (dataset.left_out and case.name in dataset.names_by_case)
    options = replace(options, structures=as_choice(dataset.structures) if chooses else ())
    return read_labels(case.labels, options, on=scan, known=dataset.structures + dataset.left_out)


def read_case_scan(dataset: Dataset, case: Case, options: ReadOptions = DEFAULTS) -> LoadedScan:
    """A case's scan, with the modality that its file states, or else its data set."""
    loaded = read_channels(case.image, _for_case(options, case))
    scan, names = loaded.scan, loaded.scan.channel_names or dataset.channel_names
    modality = scan.modality or (modality_named(names[0]) if names else None)
    names = names if len(names) == len(scan.channels) else ()
    return replace(loaded, scan=replace(scan, modality=modality, channel_names=names))


def load_pair(
    image: Source,
    labels: Source,
    options: ReadOptions = DEFAULTS,
    *,
    known: tuple[Structure, ...] = (),
) -> LoadedCase:
    """Read an atlas. Structures that its label file names get the ids of `known` namesakes."""
    scan = read_channels(image, options)
    return paired(scan, read_labels(labels, options, on=scan, known=known), known)


def paired(scan: LoadedScan, loaded: LoadedLabels, known: tuple[Structure, ...]) -> LoadedCase:
    """Refuse labels that cannot serve as this scan's."""
    drawn = drawn_part(loaded.labels, (*loaded.structures, *known))
    ids = label_ids(drawn.labels.voxels)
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
    absent = absent_values(loaded.structures or known, ids.tolist())
    notes = scan.notes + loaded.notes + drawn.notes
    return LoadedCase(scan.scan, drawn.labels, notes, loaded.structures, absent, drawn.annotated)


def _for_case(options: ReadOptions, case: Case) -> ReadOptions:
    return replace(options, series=case.series or options.series, channels=case.channels)


def _changes(voxels: np.ndarray) -> int:
    return int(np.count_nonzero(voxels[1:] != voxels[:-1]))
