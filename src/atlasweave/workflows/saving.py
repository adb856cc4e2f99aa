"""One scan's files in an output folder: written, skipped as up to date, or kept as corrected."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from pathlib import Path

import numpy as np

from atlasweave.formats.files import Refusal
from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.scans import open_volume
from atlasweave.formats.writing import write_labels, write_masks, write_scan
from atlasweave.image.volumes import LabelMap, Structure
from atlasweave.results.checksums import FileGroup
from atlasweave.results.corrections import (
    EditedLabels,
    content_of,
    edited_files,
    find_correction,
    keep_unedited,
    set_aside,
    with_resaved,
)
from atlasweave.results.origin import Origin, labels_fingerprint, location_of
from atlasweave.results.records import (
    RECORDS,
    ScanRecord,
    picked,
    picture_name,
    read_record,
    write_record,
)
from atlasweave.results.scan_files import (
    MASKS,
    NIFTI,
    label_files,
    label_maps_in,
    masks_folder,
    probability_name,
    read_on_grid,
    scan_group,
)
from atlasweave.results.verdicts import review_of
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.hashes import digest
from atlasweave.workflows.job import Job, Outcome, Result, Status, failure_message
from atlasweave.workflows.segment import Inputs, Labelled, measure_correction
lazy from atlasweave.formats.dicom.writing import write_dicom_seg, write_rtstruct


class NameTaken(Refusal):
    """The folder holds a sound result of this name, from another scan or another library."""


class ScanOutput:
    """A scan's place in the output folder, as this run finds it."""

    def __init__(self, job: Job, folder: Path, inputs: Inputs) -> None:
        self.job, self.folder, self.inputs = job, folder, inputs
        self.name = inputs.request.name
        self.files = label_files(self.name)
        self.origin = _origin(job, inputs)
        self._read_folder()

    def _read_folder(self) -> None:
        self.earlier = read_record(self.folder, self.name)
        self.group = with_resaved(scan_group(self.folder, self.name), self.earlier)

    def reuse(self) -> Outcome | None:
        """The earlier result if it stands; None if the scan is to be labelled."""
        if self.job.overwrite:
            return None
        if correction := self.correction():
            return self.keep(correction)
        return self._if_up_to_date() or self._if_accepted()

    def reuse_again(self) -> Outcome | None:
        """The same after labelling, during which a person may have corrected or accepted it."""
        self._read_folder()
        return self.reuse()

    def _wanted_files(self) -> list[str]:
        return self.job.files_of(self.name)

    def _if_up_to_date(self) -> Outcome | None:
        wanted = self._wanted_files()
        if self.earlier and set(wanted) <= set(self._up_to_date()):
            record = replace(self.earlier, failure=None)
            origin = replace(self.origin, labels=self.group.origin.labels)
            if (record, origin) != (self.earlier, self.group.origin):
                _update(self.group, record, origin)
            return self._outcome(record, "up to date")
        self.group.refuse_foreign(wanted)
        return None

    def _if_accepted(self) -> Outcome | None:
        """Accepted labels outlast a change of library or method. Missing formats are added."""
        job, group, earlier = self.job, self.group, self.earlier
        is_outdated = group.origin.recipe not in ("", self.origin.recipe)
        if not (earlier and is_outdated and group.origin.scan == self.origin.scan):
            return None
        if review_of(self.folder, earlier).standing != "accepted":
            return None
        if self.files[NIFTI] not in (intact := group.intact()):
            return None
        record, scan, errors = replace(earlier, failure=None), self.inputs.loaded, []
        colours = {each.id: each.colour for each in job.library.structures}
        structures = [replace(s.structure, colour=colours.get(s.id)) for s in record.structures]
        kinds = [kind for kind in job.label_formats if self.files[kind] not in intact]
        masks = [file for file in intact if file.startswith(f"{MASKS}/")]
        needs_masks = MASKS in job.formats and len(masks) < len(structures)
        if kinds or needs_masks or record != earlier:
            path, frame_count = self.folder / self.files[NIFTI], len(record.frames)
            labels = read_on_grid(path, scan.scan.grid, (), frame_count)
            read_back = partial(self._read_back, structures)
            with group.replacing(
                group.origin, overwrite=False, keep=intact, read_back=read_back
            ) as draft:
                errors = self._write_labels(draft, kinds, labels, structures)
                if needs_masks:
                    write_masks(draft / masks_folder(self.name), labels, scan, structures)
                write_record(draft, record)
        return self._outcome(record, "accepted", errors)

    def correction(self) -> EditedLabels | None:
        """A person's edit, if there is one. A result of another scan or library is refused."""
        self._refuse_others_result()
        self._refuse_correction_of_replaced_scan()
        return find_correction(self.group, self.inputs.loaded, self.job.library.structures)

    def save(self, labelled: Labelled) -> Outcome:
        job, record, labels = self.job, labelled.record, labelled.labels
        scan, structures = self.inputs.loaded, list(job.library.labelled.values())
        origin = replace(self.origin, labels=labels_fingerprint(labels.voxels))
        keep = [] if job.overwrite else self._up_to_date()
        read_back = partial(self._read_back, structures)
        with self.group.replacing(
            origin, overwrite=job.overwrite, keep=keep, read_back=read_back
        ) as draft:
            errors = self._write_labels(draft, job.label_formats, labels, structures)
            if MASKS in job.formats:
                write_masks(draft / masks_folder(self.name), labels, scan, structures)
            keep_unedited(draft, self.name)
            for structure in structures if job.probabilities else ():
                path = draft / probability_name(self.name, structure.id)
                write_scan(path, labelled.probability(structure.id), scan)
            picture = self.inputs.picture(labels, structures)
            if self._has_last_copy_of_correction() and not job.overwrite:
                note = set_aside(self.folder, self.files[NIFTI])
                record = replace(record, notes=(*record.notes, note))
            write_record(draft, record, picture)
        return self._outcome(record, "labelled", errors)

    def keep(self, correction: EditedLabels) -> Outcome:
        """Leave a person's work alone, and let the other formats, table and report show it."""
        job, group, labels = self.job, self.group, correction.labels
        scan, named = self.inputs.loaded, self._structures_of(correction)
        record, structures = measure_correction(self.inputs, job.library, job.method, labels, named)
        if self.earlier and _figures(self.earlier) == _figures(record):
            record = replace(record, doubts=self.earlier.doubts)  # nothing was mended
        origin = self._origin_of(correction)
        current = set(group.intact() if origin == group.origin else ())
        current |= set(edited_files(group)) - set(correction.superseded)
        wanted = [self.files[kind] for kind in job.label_formats]
        ours = {*group.files, *filterfalse(group.is_foreign, wanted)}
        kinds = [kind for kind, file in self.files.items() if file in ours - current]
        masks = {file for file in group.files if file.startswith(f"{MASKS}/")}
        outdated = {*label_maps_in(group), *masks} - current
        needs_masks = masks - current if masks else MASKS in job.formats
        keep = [
            file for file in group.files if not (file in outdated or file.startswith(f"{RECORDS}/"))
        ]
        notes = [correction.note]
        read_back = partial(self._read_back, structures)
        with group.replacing(origin, overwrite=False, keep=keep, read_back=read_back) as draft:
            errors = self._write_labels(draft, kinds, labels, structures)
            if needs_masks:
                write_masks(draft / masks_folder(self.name), labels, scan, structures)
            picture = self.inputs.picture(labels, structures)
            notes += [set_aside(self.folder, file) for file in correction.superseded]
            record = replace(record, labels_file=correction.file, notes=tuple(notes))
            write_record(draft, record, picture)
        return self._outcome(record, "corrected", errors)

    def _origin_of(self, correction: EditedLabels) -> Origin:
        checksum, content = correction.checksum, labels_fingerprint(correction.labels.voxels)
        return replace(self.origin, recipe="", correction=checksum, labels=content)

    def _structures_of(self, correction: EditedLabels) -> Sequence[Structure]:
        """An edit may have made structures overlap in a way that no atlas's do."""
        if correction.file not in (self.files[NIFTI], self.files["nrrd"]):
            path, known = self.folder / correction.file, self.job.library.structures
            return read_labels(path, on=self.inputs.loaded, known=known).structures
        return [each.structure for each in self.earlier.structures] if self.earlier else ()

    def _refuse_others_result(self) -> None:
        if not (files := label_maps_in(self.group)):
            return
        earlier, now, path = self.group.origin, self.origin, self.folder / files[0]
        if earlier.scan != now.scan and not (now.source and earlier.source == now.source):
            problem = "holds the labels of another scan of this name"
            if self.earlier and picked(self.earlier) != picked(self.job.options):
                problem = f"holds the labels of {picked(self.earlier) or 'another scan'}"
            fix = "Give the scan another name, choose another folder, or pass --overwrite"
            raise NameTaken(path, problem, fix)
        if not self.job.has_library_of(self.group, self.earlier):
            fix = "Choose another folder, or pass --overwrite"
            raise NameTaken(path, "holds labels from another library", fix)

    def _refuse_correction_of_replaced_scan(self) -> None:
        if (files := edited_files(self.group)) and not self._is_same_scan():
            raise self._replaced_scan(files[0])

    def _replaced_scan(self, file: str) -> Refusal:
        problem = "was corrected on a scan whose voxels or geometry have changed since"
        fix = "Restore the scan, or move this file away to have the new scan labelled"
        return Refusal(self.folder / file, problem, fix)

    def _is_same_scan(self) -> bool:
        if self.group.origin.library or self.group.origin.scan == self.origin.scan:
            return self.group.origin.scan == self.origin.scan
        # Release 0.2.0 read some files otherwise, padded CT among them, so its hash may differ.
        # A structure that still measures the same to six digits shows that the scan does not.
        job, correction = self.job, None
        with suppress(InputError):
            correction = find_correction(self.group, self.inputs.loaded, job.library.structures)
        if not (correction and self.earlier):
            return False
        record, _ = measure_correction(self.inputs, job.library, job.method, correction.labels)
        return not _figures(record).isdisjoint(_figures(self.earlier))

    def _up_to_date(self) -> list[str]:
        earlier, now = self.group.origin, self.origin
        is_same = (earlier.scan, earlier.recipe) == (now.scan, now.recipe)
        return self.group.intact() if is_same else []

    def _has_last_copy_of_correction(self) -> bool:
        """Whether the NIfTI was made from a correction in another format, which is gone."""
        nifti, earlier = self.files[NIFTI], self.earlier
        return bool(earlier and earlier.labels_file != nifti and (self.folder / nifti).exists())

    def _write_labels(
        self, draft: Path, kinds: Collection[str], labels: LabelMap, structures: Sequence[Structure]
    ) -> list[str]:
        """Returns why any further format is missing. Only NIfTI's failure is raised."""
        errors = []
        for kind in kinds:
            try:
                _writer(kind)(draft / self.files[kind], labels, self.inputs.loaded, structures)
            except Exception as error:
                if kind == NIFTI:
                    raise
                message = failure_message(self.inputs.request, error, f"written as {kind}")
                errors.append(f"{message} Its labels are in {self.files[NIFTI]}.")
        return errors

    def _read_back(self, structures: Sequence[Structure], path: Path) -> str | None:
        """SEG and RTSTRUCT lie on a tilted or uneven series' own slices, and so lose detail."""
        scan = self.inputs.loaded
        if path.suffix == ".dcm" and scan.header.resampled:
            return content_of(path, scan.scan.grid, structures)
        return None

    def _outcome(self, record: ScanRecord, status: Status, errors: Sequence[str] = ()) -> Outcome:
        grid = self.inputs.loaded.scan.grid
        labels = partial(read_on_grid, self.folder / self.files[NIFTI], grid, ())
        probability = partial(_read_probability, self.folder, self.name)
        path = self.folder / record.labels_file
        result = Result(
            record,
            status,
            path,
            labels,
            probability if self.job.probabilities else None,
            self.folder / picture_name(self.name),
        )
        return Outcome(self.name, result, "\n".join(errors))


def mark_failed(job: Job, folder: Path, name: str, message: str) -> None:
    """Say in a scan's earlier record, if it has one, that the figures are out of date."""
    group, record = scan_group(folder, name), read_record(folder, name)
    if record and picked(record) in ("", picked(job.options)) and job.has_library_of(group, record):
        with suppress(InputError):  # somebody else's record
            _update(group, replace(record, failure=message), group.origin)


def _update(group: FileGroup, record: ScanRecord, origin: Origin) -> None:
    with group.replacing(origin, overwrite=False, keep=group.files) as draft:
        write_record(draft, record)


def _origin(job: Job, inputs: Inputs) -> Origin:
    source, grid = inputs.request.source, inputs.loaded.scan.grid
    picks = filter(None, [picked(job.options)])
    return Origin(
        source=location_of(source, *picks) if isinstance(source, Path) else "",
        scan=inputs.fingerprint,
        recipe=digest(job.recipe, inputs.help_fingerprint),
        shape=tuple(map(int, grid.shape)),
        affine=tuple(grid.affine.ravel().tolist()),
        library=job.library_identity,
    )


def _figures(record: ScanRecord) -> set[tuple[int, float, float | None]]:
    found = [structure for structure in record.structures if structure.volume_ml]
    return {(structure.id, structure.volume_ml, structure.mean_intensity) for structure in found}


def _writer(kind: str) -> Callable[..., object]:
    if kind == "dicom-seg":
        return write_dicom_seg
    return write_rtstruct if kind == "rtstruct" else write_labels


def _read_probability(folder: Path, name: str, label: int) -> np.ndarray:
    stored = open_volume(folder / probability_name(name, label))
    return np.concatenate(list(stored.slabs(0)), axis=2, dtype=np.float32)
