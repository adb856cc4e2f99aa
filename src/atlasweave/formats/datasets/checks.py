"""Everything that is wrong with a data set, at once."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from atlasweave.formats.datasets.cases import (
    Case,
    Dataset,
    LoadedCase,
    paired,
    read_case_labels,
    read_case_scan,
    survey_dataset,
)
from atlasweave.formats.datasets.lookalikes import lookalikes
from atlasweave.formats.datasets.problems import Problem, collecting, error, warning
from atlasweave.formats.datasets.structure_lists import write_draft
from atlasweave.formats.files import Refusal, listed
from atlasweave.formats.labels.reading import MAX_IDS, label_ids
from atlasweave.formats.scans import DEFAULTS, ReadOptions
from atlasweave.formats.structures.lists import ignore_id, structures_for, structures_having
from atlasweave.image.orientation import Orientation
from atlasweave.image.volumes import Scan
from atlasweave.runtime.progress import tracked_map


@dataclass
class Findings:
    """What one case shows."""

    problems: list[Problem] = field(default_factory=list)
    fingerprint: str = ""
    ids: frozenset[int] = frozenset()
    by_name: bool = False
    channels: int = 0


def fingerprint(scan: Scan) -> str:
    """Equal for the same voxel values, whatever the name, format, axis order or origin."""
    voxels = Orientation.of(scan.grid).turn(scan.voxels)
    digest = hashlib.sha256(repr(voxels.shape).encode())
    for plane in voxels:
        digest.update(np.add(plane, 0, dtype=np.float32, order="C").data)  # -0 becomes 0
    return digest.hexdigest()


def check_dataset(
    path: str | os.PathLike, options: ReadOptions = DEFAULTS, draft: Path | None = None
) -> list[Problem]:
    """Read every case, and list the errors and then the warnings.

    `draft` becomes a `dataset.json` to edit, with all structures and the likely aliases.
    """
    if draft and draft.exists():
        raise Refusal(draft, "exists, and was left alone", "Name a new file with -o")
    problems: list[Problem] = []
    dataset = None
    with collecting(problems):
        dataset = survey_dataset(Path(path), options)
    if dataset is None:
        return problems
    findings = tracked_map("Checking", lambda c: examine(dataset, options, c)[0], dataset.cases)
    if draft:
        ids = {s.id for s in dataset.structures}.union(*(found.ids for found in findings))
        names = [structure.name for structure in structures_for(sorted(ids), dataset.structures)]
        folder = dataset.path if dataset.path.is_dir() else dataset.path.parent
        write_draft(draft, folder, names, _lookalikes(dataset))
    return problems_in(dataset, findings)


def problems_in(dataset: Dataset, findings: list[Findings]) -> list[Problem]:
    """Those of each case and those between cases, errors first."""
    problems = [*dataset.problems, *(problem for found in findings for problem in found.problems)]
    for check in (
        _duplicates,
        _odd_channels,
        _missing_structures,
        _doubtful_names,
        _unjoined_names,
    ):
        problems += check(dataset, findings)
    return sorted(problems, key=lambda problem: problem.severity)


def examine(
    dataset: Dataset, options: ReadOptions, case: Case
) -> tuple[Findings, LoadedCase | None]:
    """Read a case, and return it too unless it has an error."""
    found, scan, loaded = Findings(), None, None
    accept = "Check that this is as you meant it"
    with collecting(found.problems):
        scan = read_case_scan(dataset, case, options)
        found.fingerprint, found.channels = fingerprint(scan.scan), len(scan.scan.channels)
        found.problems += [warning(scan.name, note, accept) for note in scan.notes]
    with collecting(found.problems):
        labels = read_case_labels(dataset, case, options, scan)
        if scan:
            loaded = paired(scan, labels, dataset.structures)
        found.by_name = bool(labels.structures)
        values = label_ids((loaded or labels).labels.voxels).tolist()
        present = structures_having(values, labels.structures or dataset.structures)
        found.ids = frozenset(structure.id for structure in present)
        notes = loaded.notes[len(scan.notes) :] if loaded and scan else labels.notes
        found.problems += [warning(labels.name, note, accept) for note in notes]
    return found, loaded


def _duplicates(dataset: Dataset, findings: list[Findings]) -> list[Problem]:
    first: dict[str, Case] = {}
    problems = []
    for case, found in zip(dataset.cases, findings, strict=True):
        if found.fingerprint and (twin := first.setdefault(found.fingerprint, case)) is not case:
            fix = "Remove one, or it counts twice in every vote"
            problem = f"is the same scan as {twin.image}"
            problems.append(warning(case.image, problem, fix))
    return problems


def _odd_channels(dataset: Dataset, findings: list[Findings]) -> list[Problem]:
    most = max((found.channels for found in findings), default=0)
    fix = "Add those that it lacks, or pick one for all cases with --channel"
    problems = [
        error(case.image, f"has {found.channels} of the {most} channels", fix)
        for case, found in zip(dataset.cases, findings, strict=True)
        if 0 < found.channels < most
    ]
    if most and len(names := dataset.channel_names) not in (0, most):
        problem = f"dataset.json names the channels {listed(list(names))}, but scans have {most}"
        problems.append(warning(dataset.path, problem, "Add what is missing to either"))
    return problems


def _missing_structures(dataset: Dataset, findings: list[Findings]) -> list[Problem]:
    ids = frozenset().union(*(found.ids for found in findings))
    if len(ids) > MAX_IDS:
        problem = f"has {len(ids):,} different labels in all, over the limit of {MAX_IDS:,}"
        fix = "Give each structure one id in all cases"
        return [error(dataset.path, problem, fix)]
    problems = []
    for case, found in zip(dataset.cases, findings, strict=True):
        if found.ids and (lacking := structures_for(sorted(ids - found.ids), dataset.structures)):
            problem = f"has no {listed([s.name for s in lacking])}, unlike other cases"
            fix = "Label what is in view; otherwise this atlas abstains on it"
            problems.append(warning(case.labels, problem, fix))
    return problems


def _lookalikes(dataset: Dataset) -> list[list[str]]:
    """Groups that hold a chosen structure. One that was declared leads its group."""
    cases: dict[str, set[str]] = {s.name: set() for s in dataset.structures + dataset.left_out}
    for case, names in dataset.names_by_case.items():
        for name in names:
            cases[name].add(case)
    ranks = {s.name: 1 + (s.id in dataset.declared_ids) for s in dataset.structures}
    groups = lookalikes(cases) if dataset.names_by_case else []
    groups = [sorted(group, key=lambda name: -ranks.get(name, 0)) for group in groups]
    return [group for group in groups if group[0] in ranks and ranks.get(group[1]) != 2]


def _unjoined_names(dataset: Dataset, findings: list[Findings]) -> list[Problem]:
    fix = "If so, list them as aliases in dataset.json, which `check -o FILE` drafts"
    doubts = {f"{listed(group)} look like one structure": fix for group in _lookalikes(dataset)}
    if dataset.left_out and not dataset.is_chosen:
        names = listed([structure.name for structure in dataset.left_out], 40)
        doubts[f"left out, as dataset.json does not list them: {names}"] = "List any to be learned"
    return [warning(dataset.path, *doubt) for doubt in doubts.items()]


def _doubtful_names(dataset: Dataset, findings: list[Findings]) -> list[Problem]:
    ids = frozenset().union(*(found.ids for found in findings))
    names = {structure.id: structure.name for structure in dataset.structures}
    doubts = {}
    if names and (unnamed := [str(label) for label in sorted(ids - set(names))]):
        doubts[f"some labels have no name: {listed(unnamed)}"] = "Name them, or erase them if stray"
    expected = {*ids, ignore_id(dataset.structures)}
    unused = [name for label, name in names.items() if label not in expected]
    if unused and ids and all(found.ids for found in findings):
        doubts[f"no case has {listed(unused)}"] = "Add a case that does, or drop the name"
    plain = frozenset().union(*(found.ids for found in findings if not found.by_name))
    if plain and any(found.by_name for found in findings) and not plain <= dataset.declared_ids:
        problem = "some cases name their structures and others only number them"
        doubts[problem] = "Name the numbers in a dataset.json or an ITK-SNAP label file"
    return [warning(dataset.path, *doubt) for doubt in doubts.items()]
