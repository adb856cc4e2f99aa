"""NIfTI, Analyze, MGZ and MINC 1, through nibabel."""

import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal.igzip import IGzipFile
from nibabel.arrayproxy import ArrayProxy
from nibabel.openers import ImageOpener

from atlasweave.formats.files import MINC_ENDINGS, ending_of, reading
from atlasweave.formats.readers.stored import (
    LPS_TO_RAS,
    Stored,
    check_numbers,
    is_colour,
    open_array,
    slab_spans,
    split_shape,
)
from atlasweave.formats.readers.units import SpaceUnits
from atlasweave.image.grid import Grid, affine_of

_KIND = "a NIfTI, Analyze, MGZ or MINC image"
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}
_SCANNER = 1
_UNITS_PREFIX = "space units: "
"""Opens the description of a file whose numbers are in the units of its NRRD scan."""
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units"),
)

# nibabel prints what it mends in a header. Others' use of it in this process is left alone.
_loading = ContextVar("loading", default=False)
nib.imageglobals.logger.addFilter(lambda _: not _loading.get())


def open_nibabel(source: Any) -> Stored:
    """Open a path or a nibabel image."""
    name = str(source if isinstance(source, Path) else source.get_filename() or "the nibabel image")
    with reading(name, _KIND):
        image: Any = _load(source) if isinstance(source, Path) else source
        affine, header, notes = _geometry(image)
        proxy = image.dataobj
        # Subclasses scale in ways of their own.
        if (
            type(proxy) is ArrayProxy
            and isinstance(proxy.file_like, str)
            and not is_colour(proxy.dtype)
        ):
            stored = _streamed(name, proxy, affine)
        else:
            voxels = np.asarray(proxy)
            if isinstance(image, nib.Minc1Image) and voxels.ndim == 4:
                voxels = np.moveaxis(voxels, 0, -1)
            stored = open_array(voxels, affine, name)
        is_scaled = isinstance(proxy, ArrayProxy) and (proxy.slope, proxy.inter) != (1, 0)
        if is_scaled and proxy.dtype.kind in "iu":
            stored = replace(stored, value_step=abs(float(proxy.slope)))
        return _with_pending_scale(replace(stored, header=header, notes=notes), image.header)


def _streamed(name: str, proxy: Any, affine: np.ndarray) -> Stored:
    check_numbers(name, proxy.dtype)
    shape, channels = split_shape(proxy.shape)
    slabs = partial(_stream, name, proxy, shape)
    return Stored(name, Grid(shape, affine), channels, slabs, all_slabs=partial(slabs, 0, channels))


def _with_pending_scale(stored: Stored, header: Any) -> Stored:
    """Apply a slope that was set in memory. nibabel does so only once the image is saved."""
    slope, intercept = header.get_slope_inter() if isinstance(header, nib.AnalyzeHeader) else (1, 0)
    if slope is None or (slope, intercept or 0) == (1, 0):
        return stored

    def slabs(channel: int) -> Iterator[np.ndarray]:
        return (_scaled(slab, slope, intercept or 0) for slab in stored.slabs(channel))

    step = abs(slope) if header.get_data_dtype().kind in "iu" else 0
    return replace(stored, slabs=slabs, all_slabs=None, value_step=step)


def _scaled(values: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    if (slope, intercept) == (1, 0):
        return values
    return values * np.float64(slope) + np.float64(intercept)


def _load(path: Path) -> Any:
    token = _loading.set(True)
    try:
        if ending_of(path) in MINC_ENDINGS:
            return nib.Minc1Image.from_file_map({"image": nib.FileHolder(str(path))})
        if not ending_of(path).startswith(".nii"):
            return nib.load(path)
        # `nib.load` would look for an ending such as `.Nii` in lower case.
        with ImageOpener(str(path)) as file:
            second = nib.Nifti2Header.may_contain_header(file.read(540))
        kind = nib.Nifti2Image if second else nib.Nifti1Image
        return kind.from_file_map({"image": nib.FileHolder(str(path))})
    finally:
        _loading.reset(token)


def _stream(
    name: str, proxy: Any, shape: tuple[int, ...], channel: int, count: int = 1
) -> Iterator[np.ndarray]:
    """Unlike nibabel's own reading, this never holds the whole volume in a second type."""
    slice_bytes = math.prod(shape[:2]) * proxy.dtype.itemsize
    opener = IGzipFile if proxy.file_like.lower().endswith((".gz", ".mgz")) else ImageOpener
    with reading(name, _KIND), opener(proxy.file_like) as file:
        file.seek(proxy.offset + channel * shape[2] * slice_bytes)
        for span in slab_spans(shape) * count:
            depth = span.stop - span.start
            slab = np.frombuffer(file.read(depth * slice_bytes), proxy.dtype)
            slab = slab.reshape((*shape[:2], depth), order="F")
            yield _scaled(slab, proxy.slope, proxy.inter)
        file.read(2**16)  # gzip compares its checksum only at the end


def _geometry(image: Any) -> tuple[np.ndarray, Any, tuple[str, ...]]:
    header = image.header
    if isinstance(header, nib.Nifti1Header) and (
        image.affine is None or np.allclose(image.affine, header.get_best_affine(), equal_nan=True)
    ):
        affine, notes = _choose_affine(header)
        if units := _described_units(header):
            return np.diag([*units.mm, 1]) @ affine, units, notes
        affine[:3] *= _MM_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)
        return affine, _geometry_only(header), notes
    analyze = isinstance(header, nib.AnalyzeHeader) and not isinstance(header, nib.Nifti1Header)
    note = "Analyze files do not record left and right reliably; check the result"
    return np.array(image.affine, np.float64), None, (note,) * analyze


def _described_units(header: Any) -> SpaceUnits | None:
    """Other programs copy a description along, so it holds only while the units are unset."""
    before, _, units = header["descrip"].item().decode("latin-1").partition(_UNITS_PREFIX)
    return None if before or header["xyzt_units"] % 8 else SpaceUnits.parse(units)


def _choose_affine(header: Any) -> tuple[np.ndarray, tuple[str, ...]]:
    """ITK's choice between the two forms, with its spacing from `pixdim`, or else the sform."""
    pixdim = np.abs(header["pixdim"][1:4]).astype(np.float64)
    has_qform, has_sform = header["qform_code"] > 0, header["sform_code"] > 0
    if not (has_qform or has_sform):
        note = "the header has no orientation; its axes are taken as left, posterior, superior"
        return LPS_TO_RAS @ np.diag([*pixdim, 1]), (note,)
    sform = header.get_sform()
    square = has_sform and _has_square_axes(sform)
    if has_qform and not (square and header["sform_code"] == _SCANNER):
        qform = header.get_qform()
        if not (has_sform and np.allclose(qform, sform, atol=1e-4)):
            differ = has_sform and not np.allclose(qform, sform, atol=0.01)
            return qform, ("qform and sform differ; the qform is used, as in ITK",) * bool(differ)
    scales = np.linalg.norm(sform[:3, :3], axis=0)
    unit_scale = np.allclose(scales, 1, atol=1e-3)
    if np.allclose(scales, pixdim, rtol=1e-5, atol=0) or not (square or unit_scale):
        return sform, ()
    note = "sform and pixdim differ in voxel size; pixdim is used, as in ITK"
    surprising = not (unit_scale or np.allclose(scales, pixdim, rtol=1e-3))
    return affine_of(sform[:3, :3] * pixdim / scales, sform[:3, 3]), (note,) * surprising


def _has_square_axes(affine: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        axes = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
        return bool(np.abs(axes @ axes.T - np.eye(3)).max() <= 1e-4)


def _geometry_only(header: Any) -> Any:
    """A new header: descriptions and extensions may name the patient."""
    clean = nib.Nifti2Header() if isinstance(header, nib.Nifti2Header) else nib.Nifti1Header()
    for key in _GEOMETRY_FIELDS:
        clean[key] = header[key]
    return clean


def _header_for(grid: Grid, units: SpaceUnits | None) -> Any:
    """ITK would convert units that NIfTI's own field states, and so move it off its scan."""
    grid = units.from_mm(grid) if units else grid
    header = nib.Nifti1Header() if max(grid.shape) < 2**15 else nib.Nifti2Header()
    # A qform cannot hold shear, and would be preferred to the sform that does.
    header.set_qform(grid.affine, _SCANNER if _has_square_axes(grid.affine) else 0)
    header.set_sform(grid.affine, _SCANNER)
    if units:
        header["descrip"] = f"{_UNITS_PREFIX}{units}"
    else:
        header.set_xyzt_units("mm")
    return header


def write_nifti(
    path: Path, voxels: np.ndarray, grid: Grid, like: object = None, *, intent: str = "none"
) -> None:
    """Write a volume, or one for each entry of further axes, with the geometry of header `like`."""
    units = like if isinstance(like, SpaceUnits) else None
    header: Any = like.copy() if isinstance(like, nib.Nifti1Header) else _header_for(grid, units)
    pixdim = header["pixdim"].copy()
    header.set_data_shape(voxels.shape)
    header["pixdim"] = pixdim
    header.set_data_dtype(voxels.dtype)
    header.set_intent(intent)
    header.set_slope_inter(1, 0)
    zipped = path.name.lower().endswith(".gz")
    with IGzipFile(path, "wb", compresslevel=1, mtime=0) if zipped else path.open("wb") as file:
        header.write_to(file)
        file.write(bytes(header.get_data_offset() - file.tell()))
        for index in np.ndindex(voxels.shape[3:][::-1]):
            for span in slab_spans(voxels.shape):
                slab = voxels[(slice(None), slice(None), span, *index[::-1])]
                file.write(slab.astype(header.get_data_dtype(), copy=False).tobytes("F"))
