"""One scan's files in an output folder: written, skipped as up to date, or kept as corrected."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from atlasweave.formats.files import Refusal, folded
from atlasweave.formats.labels import label_ids, read_labels
from atlasweave.formats.scans import DEFAULTS, LoadedScan, ReadOptions
from atlasweave.formats.structures import structures_for
from atlasweave.formats.writing import write_labels, write_scan
from atlasweave.image.volumes import LabelMap, Scan, Structure
from atlasweave.library.atlas import to_indices
from atlasweave.library.library import Library
from atlasweave.methods.registry import Method
from atlasweave.results.checksums import FileGroup
from atlasweave.results.origin import Origin
from atlasweave.results.records import (
    ScanRecord,
    measure,
    picture_name,
    read_record,
    record_name,
    write_record,
)
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.hashes import digest, file_hash
from atlasweave.workflows.segment import LABELS_ENDING, Inputs, Request, label_scan, read_inputs
lazy from atlasweave.formats.dicom.writing import require_dicom, write_dicom_seg, write_rtstruct

EXTRA_FORMATS = {"nrrd": ".nrrd", "seg.nrrd": ".seg.nrrd", "dicom-seg": ".dcm", "rtstruct": ".dcm"}
"""Each goes into a subfolder of its name, with this ending."""


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["labelled", "up to date", "corrected", "failed"]
    record: ScanRecord | None = None
    error: str = ""


@dataclass(frozen=True, eq=False)
class Delivery:
    """What the scans of one run share. It is sent once to each worker of a cluster."""

    library: Library
    method: Method
    folder: Path
    draw: Callable[[Scan, LabelMap, Sequence[Structure]], bytes]
    """Makes a scan's picture for the report."""
    options: ReadOptions = DEFAULTS
    formats: tuple[str, ...] = ()
    probabilities: bool = False
    overwrite: bool = False

    def __call__(self, request: Request) -> Outcome:
        inputs = read_inputs(request, self.library, self.options)
        receipt = FileGroup.of(self.folder, f"scan {folded(request.name)}")
        facts = {
            "source": digest(request.source.resolve()) if isinstance(request.source, Path) else "",
            "scan": inputs.fingerprint,
            "recipe": digest(self._recipe, inputs.help_fingerprint),
        }
        current = []
        if not self.overwrite:
            if all(
                (getattr(receipt.origin, key) or facts[key]) != facts[key]
                for key in ("source", "scan")
            ):
                self._refuse_namesake(request.name)
            if corrected := self._corrected_file(receipt, request.name):
                return self._keep(receipt, inputs, corrected)
            if all(getattr(receipt.origin, key) == facts[key] for key in ("scan", "recipe")):
                current = receipt.intact()
            if set(self.files_of(request.name)) <= set(current):
                record = read_record(self.folder, request.name)
                return Outcome(request.name, "up to date", record)
            receipt.refuse_foreign(self.files_of(request.name))
        return self._write(receipt, inputs, facts, current)

    def files_of(self, name: str) -> list[str]:
        """All that this run writes for a scan."""
        ids = [own.id for own in self.library.labelled.values()] if self.probabilities else []
        return [
            name + LABELS_ENDING,
            *(_extra_name(kind, name) for kind in self.formats),
            *(probability_name(name, label) for label in ids),
            record_name(name),
            picture_name(name),
        ]

    @cached_property
    def _recipe(self) -> str:
        return digest(self.library.fingerprint, self.method.fingerprint)

    def _write(
        self, receipt: FileGroup, inputs: Inputs, facts: dict[str, str], keep: list[str]
    ) -> Outcome:
        name, like, structures = inputs.name, inputs.loaded, list(self.library.labelled.values())
        writers = {kind: _writer(kind, like) for kind in self.formats}
        labelled = label_scan(inputs, self.library, self.method)
        with receipt.replacing(
            Origin(facts["source"], facts["scan"], facts["recipe"]),
            overwrite=self.overwrite,
            keep=keep,
        ) as draft:
            write_labels(draft / labelled.record.labels_file, labelled.labels, like, structures)
            for kind, write in writers.items():
                write(draft / _extra_name(kind, name), labelled.labels, like, structures)
            if self.probabilities:
                for index, structure in self.library.labelled.items():
                    path = draft / probability_name(name, structure.id)
                    write_scan(path, labelled.probability(index), like)
            write_record(draft, labelled.record, self.draw(like.scan, labelled.labels, structures))
        return Outcome(name, "labelled", labelled.record)

    def _refuse_namesake(self, name: str) -> None:
        if (path := self.folder / (name + LABELS_ENDING)).exists():
            fix = "Rename the scan, choose another folder, or pass --overwrite"
            raise Refusal(path, "holds the labels of another scan of this name", fix)

    def _corrected_file(self, receipt: FileGroup, name: str) -> str | None:
        names = _label_files(name).values()
        return next((n for n in names if n in receipt.files and receipt.is_foreign(n)), None)

    def _keep(self, receipt: FileGroup, inputs: Inputs, corrected: str) -> Outcome:
        """Leave a person's work alone, and let the other formats, table and report show it."""
        path, scan, known = self.folder / corrected, inputs.loaded.scan, self.library.structures
        try:
            labels = read_labels(path, on=inputs.loaded, known=known).labels
        except InputError:
            problem = (
                "was changed after atlasweave wrote it, and does not read as this scan's labels"
            )
            raise Refusal(path, problem, "Delete it, or pass --overwrite") from None
        ids = {own.id for own in self.library.labelled.values()}
        structures = structures_for(sorted(ids | set(label_ids(labels.voxels).tolist())), known)
        indices = to_indices(
            inputs.target.orientation.turn(labels.voxels), [s.id for s in structures]
        )
        by_index = dict(enumerate(structures, 1))
        measurements = measure(inputs.target.scan, indices, by_index, {}, scan.grid.voxel_ml)
        note = f"{corrected} was corrected, and is kept (--overwrite replaces it)"
        record = ScanRecord(inputs.name, corrected, self.method.name, (), (), (), 0, measurements)
        record = replace(record, notes=(note,), corrected=True)
        origin = replace(receipt.origin, recipe="", correction=file_hash(path) or "")
        current = receipt.intact() if origin == receipt.origin else []
        with receipt.replacing(origin, overwrite=False, keep=receipt.files) as draft:
            for kind, name in _label_files(inputs.name).items():
                is_wanted = kind in self.formats or name in receipt.files
                if is_wanted and name not in current and not receipt.is_foreign(name):
                    _writer(kind, inputs.loaded)(draft / name, labels, inputs.loaded, structures)
            write_record(draft, record, self.draw(scan, labels, structures))
        return Outcome(inputs.name, "corrected", record)


def probability_name(name: str, label: int) -> str:
    return f"probabilities/{name}/{label}{LABELS_ENDING}"


def _label_files(name: str) -> dict[str, str]:
    """Where a scan's labels would lie, by format."""
    extras = {kind: _extra_name(kind, name) for kind in EXTRA_FORMATS}
    return {"nifti": name + LABELS_ENDING} | extras


def _extra_name(kind: str, name: str) -> str:
    return f"{kind}/{name}{EXTRA_FORMATS[kind]}"


def _writer(kind: str, like: LoadedScan) -> Callable[..., object]:
    """A format's writer. A format that this scan cannot have is refused before the long work."""
    if EXTRA_FORMATS.get(kind) != ".dcm":
        return write_labels
    require_dicom(like, "seg" if kind == "dicom-seg" else "rtstruct")
    return write_dicom_seg if kind == "dicom-seg" else write_rtstruct
