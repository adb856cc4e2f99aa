"""Finding what a person has made of a scan's label maps."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from atlasweave.formats.files import Refusal, ending_of, name_of
from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.scans import LoadedScan
from atlasweave.image.grid import Grid
from atlasweave.image.volumes import LabelMap, Structure
from atlasweave.results.checksums import CHECKSUMS, FileGroup
from atlasweave.results.origin import labels_fingerprint
from atlasweave.results.records import ScanRecord
from atlasweave.results.scan_files import LABELS_ENDING, label_files, label_maps_in, read_on_grid
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.hashes import file_hash

SUPERSEDED = "superseded"

_EDITORS_ENDINGS = ".nii", ".nrrd", ".seg.nrrd"


@dataclass(frozen=True, eq=False)
class EditedLabels:
    file: str
    """The label map that was edited last."""
    checksum: str
    """Its hash. That is taken before it is read, so that a save in between counts as a new edit."""
    labels: LabelMap
    superseded: Sequence[str] = ()
    """Earlier corrections, in other formats, that differ from it."""

    @classmethod
    def of(cls, folder: Path, file: str, read: Callable[[], LabelMap]) -> EditedLabels:
        return cls(file, file_hash(folder / file) or "", read())

    @property
    def note(self) -> str:
        return f"{self.file} was corrected, and is kept (--overwrite replaces it)"


def unedited_name(name: str) -> str:
    """Where a copy of the model's labels lies. `refine` finds a person's edits by it."""
    return f"{CHECKSUMS}/unedited/{name}{LABELS_ENDING}"


def keep_unedited(draft: Path, name: str) -> None:
    """Add that copy to a scan's new files."""
    copy = draft / unedited_name(name)
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(draft / (name + LABELS_ENDING), copy)


def edited_files(group: FileGroup) -> list[str]:
    return [file for file in label_maps_in(group) if group.is_foreign(file)]


def with_resaved(group: FileGroup, record: ScanRecord | None) -> FileGroup:
    """The group, with its label maps counted as ours if they were only saved again."""
    if record is None or (grid := group.origin.grid) is None:
        return group
    known = [measurement.structure for measurement in record.structures]
    models = None if group.origin.correction else group.origin.labels
    resaved = {}
    for file in edited_files(group):
        if written := group.contents.get(file, models):
            path = group.folder / file
            checksum = file_hash(path)  # first, as an editor may save meanwhile
            if checksum and content_of(path, grid, known, len(record.frames)) == written:
                resaved[file] = checksum
    return replace(group, files=group.files | resaved)


def content_of(
    path: Path, grid: Grid, known: Sequence[Structure], frame_count: int = 1
) -> str | None:
    """A hash of a file's labels. None if it cannot be read, which `find_correction` reports."""
    with suppress(InputError):
        return labels_fingerprint(read_on_grid(path, grid, known, frame_count).voxels)
    return None


def find_correction(
    group: FileGroup, scan: LoadedScan, known: Sequence[Structure]
) -> EditedLabels | None:
    """The latest edit. File times do not survive copying, so "latest" means new to the record."""
    edits = {
        file: EditedLabels.of(group.folder, file, partial(_read, group.folder / file, scan, known))
        for file in edited_files(group)
    }
    if not edits:
        return None
    contents = {file: labels_fingerprint(edit.labels.voxels) for file, edit in edits.items()}
    recorded = [file for file in edits if edits[file].checksum == group.origin.correction]
    new = [file for file in edits if file not in recorded and contents[file] != group.origin.labels]
    latest = (new or recorded or list(edits))[0]
    if rivals := [file for file in new if contents[file] != contents[latest]]:
        problem = f"was edited since the last run, and so was {rivals[0]}, in another way"
        fix = "Move the one that should not count out of the folder"
        raise Refusal(group.folder / latest, problem, fix)
    superseded = [file for file in edits if contents[file] != contents[latest]]
    return replace(edits[latest], superseded=superseded)


def set_aside(folder: Path, file: str) -> str:
    """Move a person's work out of the way of a newer result. Returns a note that says where to."""
    path = folder / file
    kept = f"{SUPERSEDED}/{name_of(path)}-{file_hash(path):.8}{ending_of(path)}"
    (folder / SUPERSEDED).mkdir(exist_ok=True)
    path.replace(folder / kept)
    return f"the earlier correction in {file} was moved to {kept}"


def stray_label_maps(group: FileGroup, name: str) -> list[Path]:
    """Files that look like a scan's labels, saved where `segment` has written none."""
    places = [*label_files(name).values(), *(name + ending for ending in _EDITORS_ENDINGS)]
    paths = [group.folder / place for place in places if place not in group.files]
    return [path for path in paths if path.exists()]


def _read(path: Path, scan: LoadedScan, known: Sequence[Structure]) -> LabelMap:
    try:
        return read_labels(path, on=scan, known=known).labels
    except InputError:
        problem = "was changed after atlasweave wrote it, and does not read as this scan's labels"
        raise Refusal(path, problem, "Delete it, or pass --overwrite") from None
