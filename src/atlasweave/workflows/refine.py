"""Spreading the edits that people have saved in an output folder."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from atlasweave.formats.files import Refusal, ending_of, listed
from atlasweave.formats.labels.reading import label_ids
from atlasweave.formats.writing import write_labels
from atlasweave.fusion.propagation.corrections import spread_corrections
from atlasweave.image.annotation import label_values
from atlasweave.image.volumes import LabelMap
from atlasweave.results.checksums import FileGroup
from atlasweave.results.corrections import (
    EditedLabels,
    edited_files,
    set_aside,
    unedited_name,
    with_resaved,
)
from atlasweave.results.folder import output_folder
from atlasweave.results.records import ScanRecord, picture_name, read_record
from atlasweave.results.scan_files import LABELS_ENDING, label_maps_in, read_on_grid, scan_group
from atlasweave.results.versions import Versions
from atlasweave.runtime.atomic import published, staging
from atlasweave.runtime.execution import require_shared, spread
from atlasweave.runtime.hashes import file_hash
from atlasweave.workflows.cohort import scans_at_once, unused_edits
from atlasweave.workflows.job import Job, Outcome, Result, failure_message
from atlasweave.workflows.overview import refuse_other_structures, write_overview
from atlasweave.workflows.segment import Inputs, Request
lazy from atlasweave.workflows.time_series import output_for, read_scan_or_series

UNDO = "before-refine"


def refine_cohort(
    job: Job, folder: Path, requests: Sequence[Request]
) -> tuple[list[Outcome], list[str]]:
    """The outcome of each scan that has a result in the folder, and warnings about the run."""
    present = [each for each in requests if label_maps_in(scan_group(folder, each.name))]
    if not present:
        names = listed([request.name for request in requests])
        fix = "Run `segment` with this folder first, then edit its label maps"
        raise Refusal(folder, f"holds no result for {names}", fix)
    refuse_other_structures(job, folder, present)
    with output_folder(folder):
        require_shared(folder)
        require_shared(job.library.atlases[0].folder)
        outcomes = spread(
            "Refining",
            partial(_refine_scan, job, folder),
            present,
            at_once=scans_at_once(job.library.atlases),
            recover=lambda request, error: Outcome(
                request.name, error=failure_message(request, error, "refined")
            ),
        )
        notes = write_overview(job, folder) + unused_edits(folder, present, outcomes)
    if lacking := sorted({each.name for each in requests} - {each.name for each in present}):
        notes.append(f"{folder} holds no result for {listed(lacking)}. Run `segment` for those.")
    if all(outcome.result and outcome.result.status != "refined" for outcome in outcomes):
        notes.append("There was no new edit to spread. Edit a label map, and save it in place.")
    return outcomes, notes


def _refine_scan(job: Job, folder: Path, request: Request) -> Outcome:
    record = read_record(folder, request.name)
    group = with_resaved(scan_group(folder, request.name), record)
    checksums = _checksums(group)  # by which a save during the run is noticed
    if not edited_files(group):
        return _stored_outcome(group, request.name, record)
    frames = read_scan_or_series(job, request)
    output = partial(output_for, job, folder, frames)
    correction = output().correction()
    if correction and _has_new_values(correction, request.name, job):
        # Only that file says what they stand for, so the record must take it down first.
        output().reuse()
        group = with_resaved(scan_group(folder, request.name), read_record(folder, request.name))
        saved = checksums[correction.file]
        checksums = _checksums(group) | {correction.file: saved}
    note = correction and _refine(frames, group, correction, checksums)
    # To `segment`, and so from here on, the refined file is a correction like any other.
    outcome = output().reuse()
    if not (outcome and outcome.result):
        raise _saved_meanwhile(folder / next(iter(checksums)))
    if not note:
        return outcome
    noted = replace(outcome.result.record, notes=(note,))
    return replace(outcome, result=replace(outcome.result, record=noted, status="refined"))


def _stored_outcome(group: FileGroup, name: str, record: ScanRecord | None) -> Outcome:
    """Of a result that nobody has edited, without reading its scan."""
    folder = group.folder
    if not (record and (grid := group.origin.grid)):
        raise Refusal(
            folder / next(iter(label_maps_in(group))), "is out of date", "Run `segment` again"
        )
    path, picture = folder / record.labels_file, folder / picture_name(name)
    labels = partial(read_on_grid, folder / (name + LABELS_ENDING), grid, (), len(record.frames))
    return Outcome(name, Result(record, "up to date", path, labels, None, picture))


def _checksums(group: FileGroup) -> dict[str, str | None]:
    return {file: file_hash(group.folder / file) for file in label_maps_in(group)}


def _has_new_values(correction: EditedLabels, name: str, job: Job) -> bool:
    """Whether a file with names brings a structure or an overlap that the library lacks."""
    values, known = label_ids(correction.labels.voxels), label_values(job.library.structures)
    return correction.file != name + LABELS_ENDING and not np.isin(values, known).all()


def _refine(
    frames: Sequence[Inputs],
    group: FileGroup,
    correction: EditedLabels,
    checksums: dict[str, str | None],
) -> str | None:
    """Replace a person's labels by refined ones. Returns a note, unless no edit was new."""
    first = frames[0]
    folder, name, grid = group.folder, first.request.name, first.loaded.scan.grid
    if unedited_name(name) not in group.intact():
        problem = "cannot be refined, as the folder has no copy of the labels before the edit"
        fix = "Move it out of the folder, run `segment`, and edit the new result"
        raise Refusal(folder / correction.file, problem, fix)
    # In canonical orientation, the result does not depend on the file's axis order.
    orientation = first.target.orientation

    def by_frame(labels: LabelMap) -> np.ndarray:
        volumes = np.moveaxis(labels.voxels.reshape(*grid.shape, -1), 3, 0)
        return np.ascontiguousarray([orientation.turn(volume) for volume in volumes])

    unedited = by_frame(read_on_grid(folder / unedited_name(name), grid, (), len(frames)))
    edited, versions = by_frame(correction.labels), Versions.of(folder, name, unedited)
    start = versions.start_of(edited)
    if not (edit_count := np.count_nonzero(edited != start.labels)):
        return None
    refined, known = edited.copy(), start.known.copy()
    for number, frame in enumerate(frames):
        if not np.array_equal(before := start.labels[number], edited[number]):
            found = spread_corrections(frame.target.scan, before, edited[number], known[number])
            refined[number], known[number] = found.labels, found.known
    voxels = np.stack([orientation.turn_back(volume) for volume in refined], axis=3)
    nifti, changed_count = name + LABELS_ENDING, np.count_nonzero(refined != edited)
    with staging(folder) as draft:
        labels = LabelMap(voxels.reshape(correction.labels.voxels.shape), grid)
        write_labels(draft / nifti, labels, first.loaded)
        with group.locked():
            for file, checksum in checksums.items():
                if file_hash(folder / file) != checksum:
                    raise _saved_meanwhile(folder / file)
            kept = _copy_for_undo(folder, name, correction.file)
            versions.add(start, edited, refined, known)
            others = [file for file in edited_files(group) if file != correction.file]
            for file in others:
                set_aside(folder, file)
            if changed_count:
                (draft / nifti).replace(folder / nifti)
                if correction.file != nifti:
                    (folder / correction.file).unlink()
    return (
        f"{edit_count:,} edited voxels were kept, and {changed_count:,} more changed. "
        f"To undo that, copy {kept} over {correction.file}"
    )


def _copy_for_undo(folder: Path, name: str, file: str) -> str:
    names = (f"{UNDO}/{name}-{number}{ending_of(folder / file) or '.dcm'}" for number in count(1))
    kept = next(each for each in names if not (folder / each).exists())
    with published(folder / kept) as draft:
        shutil.copyfile(folder / file, draft)
    return kept


def _saved_meanwhile(path: Path) -> Refusal:
    return Refusal(path, "was changed while it was being refined", "Run `refine` again")
