"""Volumes out, on the geometry of the scan that they belong to."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from isal.igzip import IGzipFile

from atlasweave.formats.files import Refusal, ending_of
from atlasweave.formats.headers.nrrd import nrrd_header
from atlasweave.formats.headers.units import SpaceUnits
from atlasweave.formats.labels import structures_in
from atlasweave.formats.scans import LoadedScan
from atlasweave.formats.stored import slab_spans
from atlasweave.formats.structures import slicer_tags
from atlasweave.image.volumes import LabelMap, Structure
from atlasweave.runtime.atomic import published
lazy from atlasweave.formats.nifti import write_nifti

ENDINGS = (".nii.gz", ".nii", ".nrrd", ".seg.nrrd")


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
        highest = max((structure.id for structure in structures), default=0)
        voxels = voxels.astype(np.min_scalar_type(highest), copy=False)
        tags = slicer_tags(structures, voxels.shape)
    _write(path, voxels, like, tags, "label")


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
