"""A time series' way through `segment`: one 4D label map, and measurements by frame."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from atlasweave.formats.channels import TimeSeries
from atlasweave.formats.files import Refusal
from atlasweave.formats.frames import read_frames, read_label_frames
from atlasweave.formats.structures.lists import structures_having
from atlasweave.formats.writing import write_labels, write_masks
from atlasweave.image.target import Target
from atlasweave.image.volumes import LabelMap, Structure
from atlasweave.methods.time_series import label_frames
from atlasweave.report.curves import write_curves
from atlasweave.results.corrections import EditedLabels, edited_files, keep_unedited, unedited_name
from atlasweave.results.origin import labels_fingerprint
from atlasweave.results.records import Measurement, ScanRecord, picture_name, write_record
from atlasweave.results.scan_files import MASKS, NIFTI, masks_folder
from atlasweave.results.time_series import curves_name, volume_curves
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.hashes import digest
from atlasweave.workflows.job import Job, Outcome, Result, Status
from atlasweave.workflows.plausibility import check_scan
from atlasweave.workflows.saving import ScanOutput
from atlasweave.workflows.segment import (
    Inputs,
    Request,
    label_scan,
    measure_correction,
    read_inputs,
)


def read_series(job: Job, request: Request) -> list[Inputs]:
    started = time.perf_counter()
    scans = read_frames(request.source, job.options)
    return [Inputs(request, job.options, scan, Target.of(scan.scan), started) for scan in scans]


def read_scan_or_series(job: Job, request: Request) -> list[Inputs]:
    """The frames of a time series, or else one."""
    try:
        return [read_inputs(request, job.library, job.options)]
    except TimeSeries:
        return read_series(job, request)


def output_for(job: Job, folder: Path, frames: Sequence[Inputs]) -> ScanOutput:
    if len(frames) > 1:
        return SeriesOutput(job, folder, frames)
    return ScanOutput(job, folder, frames[0])


def fingerprint_of(frames: Sequence[Inputs]) -> str:
    """A name for a time series, or for a single scan."""
    return digest([each.fingerprint for each in frames]) if frames[1:] else frames[0].fingerprint


def segment_series(job: Job, request: Request) -> Outcome:
    frames = read_series(job, request)
    unsupported = [f"--format {kind}" for kind in job.formats if kind != MASKS]
    unsupported += ["--probabilities"] * job.probabilities
    unsupported += ["--start or --landmarks"] * any(s is not None for s in request.sources[1:])
    if unsupported:
        problem = f"is a time series, for which there is no {unsupported[0]}"
        raise Refusal(
            frames[0].loaded.name, problem, "Leave that out, or pick a frame with --channel"
        )
    output = SeriesOutput(job, job.folder, frames) if job.folder else None
    if output and (earlier := output.reuse()):
        return earlier
    record, labels = _label(job, frames)
    structures = list(job.library.labelled.values())
    if output:
        return output.reuse_again() or output.save_series(record, labels, structures)
    picture = _picture(frames[0], labels, structures)
    return Outcome(request.name, Result(record, "labelled", None, lambda: labels, None, picture))


def _label(job: Job, frames: Sequence[Inputs]) -> tuple[ScanRecord, LabelMap]:
    check_scan(frames[0].loaded, job.library)
    estimates = label_frames(job.library, job.method, [frame.target for frame in frames])
    labelled = [
        label_scan(frame, job.library, job.method, estimate)
        for frame, estimate in zip(frames, estimates, strict=True)
    ]
    voxels = np.stack([each.labels.voxels.T for each in labelled]).T
    return _joined([each.record for each in labelled]), replace(labelled[0].labels, voxels=voxels)


def _joined(records: Sequence[ScanRecord]) -> ScanRecord:
    """One record of the frames'. A doubt says which frames it concerns, unless it concerns all."""
    structures = {each.id: each for record in records for each in record.structures}
    lacking = {n: replace(s, volume_ml=0.0, mean_intensity=None) for n, s in structures.items()}
    frames: list[tuple[Measurement, ...]] = []
    concerned: dict[str, list[str]] = {}
    for number, record in enumerate(records):
        found = lacking | {each.id: each for each in record.structures}
        frames.append(tuple(found[label] for label in sorted(found)))
        for doubt in record.doubts:
            concerned.setdefault(doubt, []).append(str(number))
    doubts = [
        doubt if len(numbers) == len(records) else f"In frame {', '.join(numbers)}: {doubt}"
        for doubt, numbers in concerned.items()
    ]
    joined = replace(records[0], structures=frames[0], frames=tuple(frames))
    doubts += [
        f"{curve.name} is missing from some frames."
        for curve in volume_curves(joined)
        if curve.max_ml and not (curve.min_ml or joined.corrected)
    ]
    return replace(
        joined,
        doubts=tuple(doubts),
        notes=tuple(dict.fromkeys(note for record in records for note in record.notes)),
        seconds=records[-1].seconds,
        same_as_atlas=next(filter(None, (record.same_as_atlas for record in records)), None),
    )


def _picture(first: Inputs, labels: LabelMap, structures: Sequence[Structure]) -> bytes:
    shown = replace(labels, voxels=labels.voxels[..., 0])
    return first.picture(shown, structures)


class SeriesOutput(ScanOutput):
    def __init__(self, job: Job, folder: Path, frames: Sequence[Inputs]) -> None:
        super().__init__(job, folder, frames[0])
        self.frames, self.path = frames, folder / self.files[NIFTI]
        self.origin = replace(self.origin, scan=fingerprint_of(frames))
        self.read = partial(read_label_frames, self.path, frames[0].loaded.scan.grid, len(frames))

    def _wanted_files(self) -> list[str]:
        return [*super()._wanted_files(), curves_name(self.name)]

    def correction(self) -> EditedLabels | None:
        self._refuse_others_result()
        if not (edited := edited_files(self.group)):
            return None
        if self.group.origin.scan != self.origin.scan:
            raise self._replaced_scan(edited[0])
        try:
            return EditedLabels.of(self.folder, self.files[NIFTI], self.read)
        except InputError:
            problem = "was changed after atlasweave wrote it, and is not this series' 4D label map"
            raise Refusal(self.path, problem, "Delete it, or pass --overwrite") from None

    def save_series(
        self, record: ScanRecord, labels: LabelMap, structures: Sequence[Structure]
    ) -> Outcome:
        origin = replace(self.origin, labels=labels_fingerprint(labels.voxels))
        keep = [] if self.job.overwrite else self._up_to_date()
        with self.group.replacing(origin, overwrite=self.job.overwrite, keep=keep) as draft:
            write_labels(draft / self.files[NIFTI], labels, self.inputs.loaded)
            keep_unedited(draft, self.name)
            self._write_derived(draft, record, labels, structures, MASKS in self.job.formats)
        return self._outcome(record, "labelled")

    def keep(self, correction: EditedLabels) -> Outcome:
        job, labels = self.job, correction.labels
        named = self._structures_of(correction)
        measured = [
            measure_correction(
                frame, job.library, job.method, replace(labels, voxels=voxels), named
            )
            for frame, voxels in zip(self.frames, np.moveaxis(labels.voxels, 3, 0), strict=True)
        ]
        record = replace(_joined([record for record, _ in measured]), notes=(correction.note,))
        found = [structure for _, structures in measured for structure in structures]
        structures = structures_having({structure.id for structure in found}, found)
        origin = self._origin_of(correction)
        had_masks = any(file.startswith(f"{MASKS}/") for file in self.group.files)
        keep = self.group.files.keys() & {self.files[NIFTI], unedited_name(self.name)}
        with self.group.replacing(origin, overwrite=False, keep=keep) as draft:
            self._write_derived(
                draft, record, labels, structures, had_masks or MASKS in job.formats
            )
        return self._outcome(record, "corrected")

    def _write_derived(
        self,
        draft: Path,
        record: ScanRecord,
        labels: LabelMap,
        structures: Sequence[Structure],
        with_masks: bool,
    ) -> None:
        if with_masks:
            write_masks(draft / masks_folder(self.name), labels, self.inputs.loaded, structures)
        write_curves(draft / curves_name(self.name), record, structures)
        write_record(draft, record, _picture(self.inputs, labels, structures))

    def _outcome(self, record: ScanRecord, status: Status, errors: Sequence[str] = ()) -> Outcome:
        picture = self.folder / picture_name(self.name)
        return Outcome(self.name, Result(record, status, self.path, self.read, None, picture))
