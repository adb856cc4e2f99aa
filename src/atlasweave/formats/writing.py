"""Volumes out, on the geometry of the scan that they belong to."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from isal.igzip import IGzipFile

from atlasweave.formats.files import Refusal, ending_of, folded, portable
from atlasweave.formats.labels.reading import structures_in
from atlasweave.formats.readers.nrrd import nrrd_header
from atlasweave.formats.readers.stored import slab_spans
from atlasweave.formats.readers.units import SpaceUnits
from atlasweave.formats.scans import LoadedScan
from atlasweave.formats.structures.label_tables import slicer_tags
from atlasweave.formats.structures.overlaps import in_layers
from atlasweave.image.volumes import LabelMap, Structure
from atlasweave.runtime.atomic import published
lazy from atlasweave.formats.readers.nifti import write_nifti

ENDINGS = (".nii.gz", ".nii", ".nrrd", ".seg.nrrd")
_LONGEST_STEM = 180
"""In bytes. File systems allow 255, and a draft has a longer name."""


def write_labels(
    path: str | os.PathLike,
    labels: LabelMap,
    like: LoadedScan,
    structures: Sequence[Structure] = (),
) -> None:
    """Write the user's ids in the format that the ending names; `.seg.nrrd` holds their names."""
    path, tags = Path(path), {}
    voxels = labels.voxels.astype(np.min_scalar_type(int(labels.voxels.max())), copy=False)
    if ending_of(path) == ".seg.nrrd":
        structures = structures_in(voxels, structures)
        layers = in_layers(structures)
        tags = slicer_tags(layers, voxels.shape)
        kind = np.min_scalar_type(max((structure.id for structure in structures), default=0))
        if any(structure.overlap_values for structure in structures):
            voxels = _layered(voxels, layers, kind)
        voxels = voxels.astype(kind, copy=False)
    _write(path, voxels, like, tags, "label")


def write_masks(
    folder: Path, labels: LabelMap, like: LoadedScan, structures: Sequence[Structure]
) -> None:
    """Write a NIfTI of 0 and 1 for each structure, named after it."""
    for structure, name in zip(structures, mask_names(structures), strict=True):
        _write(folder / name, structure.mask_in(labels.voxels).view(np.uint8), like, {}, "label")


def mask_names(structures: Sequence[Structure]) -> list[str]:
    """A file name for each structure's mask. Names that would be equal or hidden get the id."""
    stems = [
        portable(structure.name).encode()[:_LONGEST_STEM].decode(errors="ignore")
        for structure in structures
    ]
    uses = Counter(map(folded, stems))
    return [
        f"{stem}.nii.gz"
        if uses[folded(stem)] == 1 and stem[:1].strip(".")
        else f"{s.id}#{stem}.nii.gz"
        for s, stem in zip(structures, stems, strict=True)
    ]


def _layered(
    voxels: np.ndarray, layers: Sequence[Sequence[Structure]], kind: np.dtype
) -> np.ndarray:
    """Each structure's id, whole, in its layer along a fourth axis."""
    result = np.zeros((*voxels.shape, len(layers)), kind, "F")
    for layer, structures in enumerate(layers):
        for structure in structures:
            np.copyto(result[..., layer], structure.id, where=structure.mask_in(voxels))
    return result if len(layers) > 1 else result[..., 0]


def write_scan(path: str | os.PathLike, voxels: np.ndarray, like: LoadedScan) -> None:
    """Write intensities, confidences or probabilities as float32; bytes stay bytes.

    A fourth axis holds channels.
    """
    kept = voxels if voxels.dtype == np.uint8 else voxels.astype(np.float32, copy=False)
    _write(Path(path), kept, like, {}, "none")


def _write(
    path: Path, voxels: np.ndarray, like: LoadedScan, tags: dict[str, str], intent: str
) -> None:
    grid, ending = like.scan.grid, ending_of(path)
    if ending not in ENDINGS:
        raise Refusal(path, "cannot be written in that format", f"End it in {', '.join(ENDINGS)}")
    if voxels.shape[:3] != grid.shape:
        raise ValueError(f"voxels of shape {voxels.shape} are not on a grid of shape {grid.shape}")
    with published(path) as draft:
        if ending.endswith(".nrrd"):
            _write_nrrd(draft, voxels, like, tags)
        else:
            write_nifti(draft, voxels, grid, like.header, intent=intent)


def _write_nrrd(path: Path, voxels: np.ndarray, like: LoadedScan, tags: dict[str, str]) -> None:
    """Not through ITK, which drops units, ignores a full disk and aborts on some names."""
    units = like.header if isinstance(like.header, SpaceUnits) else None
    grid = units.from_mm(like.scan.grid) if units else like.scan.grid
    with path.open("wb") as file:
        file.write(nrrd_header(voxels, grid, tags, units))
        with IGzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as packed:
            for span in slab_spans(grid.shape):
                slab = voxels[:, :, span].astype(voxels.dtype.newbyteorder("<"), copy=False)
                packed.write(slab.swapaxes(0, 2).tobytes())
