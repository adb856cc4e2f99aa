"""Where one scan's files lie in an output folder, and reading its label maps back."""

from collections.abc import Sequence
from pathlib import Path

from atlasweave.formats.files import folded
from atlasweave.formats.frames import read_label_frames
from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.scans import LoadedScan, blank_scan
from atlasweave.image.grid import Grid
from atlasweave.image.volumes import LabelMap, Structure
from atlasweave.results.checksums import FileGroup

NIFTI = "nifti"
LABELS_ENDING = ".nii.gz"
EXTRA_FORMATS = {"nrrd": ".nrrd", "seg.nrrd": ".seg.nrrd", "dicom-seg": ".dcm", "rtstruct": ".dcm"}
"""Each goes into a subfolder of its name, with this ending."""
MASKS = "masks"
"""The format that has a folder for each scan, with a file for each structure."""
FORMATS = *EXTRA_FORMATS, MASKS


def scan_group(folder: Path, name: str) -> FileGroup:
    return FileGroup.of(folder, f"scan {folded(name)}")


def label_files(name: str) -> dict[str, str]:
    """Where a scan's labels would lie, by format."""
    extras = {kind: f"{kind}/{name}{ending}" for kind, ending in EXTRA_FORMATS.items()}
    return {NIFTI: name + LABELS_ENDING} | extras


def label_maps_in(group: FileGroup) -> list[str]:
    """The label maps that were written for a scan and are still there, with NIfTI first."""
    folders = "", *EXTRA_FORMATS
    names = [name for each in folders for name in group.files if name.rpartition("/")[0] == each]
    return [name for name in names if (group.folder / name).exists()]


def masks_folder(name: str) -> str:
    # Windows would drop a final dot or space, and so join two scans' folders.
    return f"{MASKS}/{name}" + "_" * name.endswith((".", " "))


def probability_name(name: str, label: int) -> str:
    return f"probabilities/{name}/{label}{LABELS_ENDING}"


def read_on_grid(
    path: Path, grid: Grid, known: Sequence[Structure], frame_count: int = 1
) -> LabelMap:
    """A label map on its scan's grid, without the scan. An editor may have cropped or turned it."""
    if frame_count > 1:
        return read_label_frames(path, grid, frame_count)
    return read_labels(path, on=LoadedScan(blank_scan(grid)), known=known).labels
