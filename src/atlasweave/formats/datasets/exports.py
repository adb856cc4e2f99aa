"""A planning system's export: DICOM slices with their structure sets, in folders or zip files."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from atlasweave.formats.datasets.layouts import Case
from atlasweave.formats.datasets.problems import Problem, collecting, error, warning
from atlasweave.formats.dicom.files import KIND, image_files
from atlasweave.formats.dicom.references import (
    frames_of_reference,
    label_files,
    series_uids,
)
from atlasweave.formats.files import Refusal, entries, listed, reading
from atlasweave.formats.finding import ScanSource, folders_below, name_below, named_apart
from atlasweave.runtime.progress import tracked_map


@dataclass(frozen=True)
class _Series:
    folder: Path
    uid: str
    frame_of_reference: str
    patient: str = field(repr=False)
    """Only ever compared."""


@dataclass(frozen=True)
class _StructureSet:
    path: Path
    series_uids: frozenset[str]
    frames_of_reference: frozenset[str]


def cases_in_export(top: Path, problems: list[Problem]) -> list[Case]:
    """Each series that an RTSTRUCT or SEG was drawn on, named as `segment` would name it."""

    def survey(folder: Path) -> list[_Series | _StructureSet | Problem]:
        errors: list[Problem] = []
        with collecting(errors):
            return list(_contents(folder))
        return list(errors)

    surveys = tracked_map("Reading DICOM headers", survey, list(folders_below(top)))
    found = [each for contents in surveys for each in contents]
    problems += [each for each in found if isinstance(each, Problem)]
    all_series = [each for each in found if isinstance(each, _Series)]
    drawings: dict[_Series, list[Path]] = {series: [] for series in all_series}
    for drawn in (each for each in found if isinstance(each, _StructureSet)):
        with collecting(problems):
            drawings[_drawn_on(drawn, all_series)].append(drawn.path)
    for first, second, *_ in (paths for paths in drawings.values() if len(paths) > 1):
        problem = f"it and {second} were drawn on one series"
        problems.append(error(first, problem, "Keep one, or list the pairs in a CSV"))
    patients = {series.patient for series in all_series if drawings[series]}
    bare = sorted({name_below(top, s.folder) for s in all_series if s.patient not in patients})
    if patients and bare:
        problem = f"skipped {listed(bare)}, as their patients have no structure set"
        problems.append(warning(top, problem, "Export one for each that should be an atlas"))
    labelled = [series for series in all_series if len(drawings[series]) == 1]
    scans = named_apart([ScanSource(name_below(top, s.folder), s.folder) for s in labelled])
    subjects = _subjects(labelled, [scan.name for scan in scans])
    cases = [
        Case(scan.name, series.folder, drawings[series][0], subject, series.uid)
        for series, scan, subject in zip(labelled, scans, subjects, strict=True)
    ]
    return sorted(cases, key=lambda case: case.name)


def _contents(folder: Path) -> Iterator[_Series | _StructureSet]:
    files, series = set(), {}
    paths = entries(folder)
    for path, header in image_files(paths):
        files.add(path)
        tags = "SeriesInstanceUID", "FrameOfReferenceUID", "PatientID"
        uid, space, patient = (str(header.get(tag) or "") for tag in tags)
        series[uid] = _Series(folder, uid, space, patient)
    yield from series.values()
    for path, header in label_files(path for path in paths if path not in files):
        with reading(path, KIND):
            yield _StructureSet(path, series_uids(header), frames_of_reference(header))


def _drawn_on(drawn: _StructureSet, all_series: list[_Series]) -> _Series:
    """The series that it names or, as anonymisers break that link, the only one in its space."""
    named = [series for series in all_series if series.uid in drawn.series_uids]
    candidates = named or [
        series for series in all_series if series.frame_of_reference in drawn.frames_of_reference
    ]
    beside = [series for series in candidates if series.folder == drawn.path.parent]
    if not candidates:
        fix = "Export that series beside it, remove it, or list the pairs in a CSV"
        raise Refusal(drawn.path, "was drawn on a series that is not here", fix)
    first, *rivals = beside or candidates
    if rivals:
        problem = f"may belong to a series in {first.folder}, or to another in {rivals[0].folder}"
        raise Refusal(drawn.path, problem, "Keep one of them, or list the pairs in a CSV")
    return first


def _subjects(labelled: list[_Series], names: list[str]) -> list[str | None]:
    """Cases of one patient id, by the first one's name. Anonymisers may give all the same id."""
    if len({series.patient for series in labelled}) == 1:
        return [None] * len(labelled)
    first: dict[str, str] = {}
    return [
        first.setdefault(series.patient, name) if series.patient else None
        for series, name in zip(labelled, names, strict=True)
    ]
