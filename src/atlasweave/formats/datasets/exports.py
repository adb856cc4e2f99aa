"""A planning system's export: DICOM slices with their structure sets, in folders or zip files."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from atlasweave.formats.datasets.layouts import Case
from atlasweave.formats.dicom.files import KIND, image_files
from atlasweave.formats.dicom.references import (
    frames_of_reference,
    label_files,
    series_uids,
)
from atlasweave.formats.files import Refusal, entries, reading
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


def cases_in_export(top: Path, refusals: list[Refusal]) -> list[Case]:
    """Each series that an RTSTRUCT or SEG was drawn on, named as `segment` would name it."""

    def survey(folder: Path) -> list[_Series | _StructureSet | Refusal]:
        try:
            return list(_contents(folder))
        except Refusal as refusal:
            return [refusal]

    surveys = tracked_map("Reading DICOM headers", survey, list(folders_below(top)))
    found = [each for contents in surveys for each in contents]
    refusals += [each for each in found if isinstance(each, Refusal)]
    all_series = [each for each in found if isinstance(each, _Series)]
    drawings = defaultdict(list)
    for drawn in (each for each in found if isinstance(each, _StructureSet)):
        if series := _drawn_on(drawn, all_series):
            drawings[series].append(drawn.path)
        else:
            fix = "Export that series beside it, remove it, or list the pairs in a CSV"
            refusals.append(Refusal(drawn.path, "was drawn on a series that is not here", fix))
    for first, second, *_ in (paths for paths in drawings.values() if len(paths) > 1):
        problem = f"it and {second} were drawn on one series"
        refusals.append(Refusal(first, problem, "Keep one, or list the pairs in a CSV"))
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


def _drawn_on(drawn: _StructureSet, all_series: list[_Series]) -> _Series | None:
    """The series that it names or, as anonymisers break that link, the only one in its space."""
    named = [series for series in all_series if series.uid in drawn.series_uids]
    candidates = named or [
        series for series in all_series if series.frame_of_reference in drawn.frames_of_reference
    ]
    beside = [series for series in candidates if series.folder == drawn.path.parent]
    return next((each[0] for each in (candidates, beside) if len(each) == 1), None)


def _subjects(labelled: list[_Series], names: list[str]) -> list[str | None]:
    """Cases of one patient id, by the first one's name. Anonymisers may give all the same id."""
    if len({series.patient for series in labelled}) == 1:
        return [None] * len(labelled)
    first: dict[str, str] = {}
    return [
        first.setdefault(series.patient, name) if series.patient else None
        for series, name in zip(labelled, names, strict=True)
    ]
