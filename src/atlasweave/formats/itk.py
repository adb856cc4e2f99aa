"""NRRD and MetaImage, through SimpleITK."""

import errno
import gzip
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from atlasweave.formats.files import NRRD_ENDINGS, ending_of, reading
from atlasweave.formats.stored import LPS_TO_RAS, Stored, check_numbers, slabs_of, split_shape
from atlasweave.image.grid import Grid

_MM_PER_UNIT = {"m": 1000.0, "cm": 10.0, "um": 0.001, "µm": 0.001, "micron": 0.001}


def open_itk_file(path: Path) -> Stored:
    is_nrrd = ending_of(path) in NRRD_ENDINGS
    kind = "an NRRD image" if is_nrrd else "a MetaImage"
    reader = sitk.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if is_nrrd else "MetaImageIO")
    reader.SetFileName(str(path))

    @cache
    def image() -> sitk.Image:
        with reading(path, kind):
            return reader.Execute()

    with reading(path, kind):
        if not is_nrrd:
            _check_meta_length(path)
        reader.ReadImageInformation()
        unit_mm = _nrrd_unit_mm(path) if is_nrrd else 1
        return _stored(str(path), reader, reader.GetNumberOfComponents(), image, unit_mm)


def _check_meta_length(path: Path) -> None:
    """ITK prints lines of its own about a cut-off MetaImage, which cannot be switched off."""
    with path.open("rb") as file:
        header, data_field, _ = file.read(2**20).partition(b"ElementDataFile")
    packed = re.search(rb"CompressedDataSize *= *(\d+)", header)
    inside = packed and ending_of(path) == ".mha"
    if not data_field or (packed and inside and path.stat().st_size < len(header) + int(packed[1])):
        raise EOFError


def _nrrd_unit_mm(path: Path) -> float:
    """ITK does not read the units."""
    with path.open(encoding="utf-8", errors="replace") as file:
        for line in takewhile(str.strip, file):
            if match := re.match(r'space units: *"(\w+)"', line):
                return _MM_PER_UNIT.get(match[1], 1)
    return 1


def open_itk_image(image: sitk.Image) -> Stored:
    return _stored(
        "the SimpleITK image", image, image.GetNumberOfComponentsPerPixel(), lambda: image
    )


def _stored(
    name: str, facts: Any, components: int, image: Callable[[], sitk.Image], unit_mm: float = 1
) -> Stored:
    def slabs(channel: int) -> Iterator[np.ndarray]:
        view = sitk.GetArrayViewFromImage(image()).T
        check_numbers(name, view.dtype)
        yield from slabs_of(np.moveaxis(view, 0, -1) if components > 1 else view, channel)

    shape, frames = split_shape(facts.GetSize())
    rank = facts.GetDimension()
    kept = min(rank, 3)
    affine = np.eye(4)
    linear = np.reshape(facts.GetDirection(), (rank, rank)) * facts.GetSpacing()
    affine[:kept, :kept], affine[:kept, 3] = linear[:kept, :kept], facts.GetOrigin()[:kept]
    affine[:3] *= unit_mm
    tags = {key: facts.GetMetaData(key) for key in facts.GetMetaDataKeys()}
    return Stored(name, Grid(shape, LPS_TO_RAS @ affine), frames * components, slabs, tags=tags)


def itk_image(voxels: np.ndarray, grid: Grid) -> sitk.Image:
    image = sitk.GetImageFromArray(voxels.swapaxes(0, 2), isVector=voxels.ndim == 4)
    affine = LPS_TO_RAS @ grid.affine
    image.SetSpacing(grid.spacing_mm.tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    image.SetDirection((affine[:3, :3] / grid.spacing_mm).ravel().tolist())
    return image


def write_nrrd(path: Path, voxels: np.ndarray, grid: Grid, tags: Mapping[str, str]) -> None:
    image = itk_image(voxels, grid)
    for key, value in tags.items():
        image.SetMetaData(key, value)
    # ITK ignores a failure to write its last buffer, so the gzip stream is checked to its end.
    try:
        sitk.WriteImage(image, str(path), True, 1, imageIO="NrrdImageIO")
        whole = len(gzip.decompress(path.read_bytes().partition(b"\n\n")[2])) == voxels.nbytes
    except RuntimeError, EOFError, gzip.BadGzipFile:
        whole = False
    if not whole:
        raise OSError(errno.EIO, "Could not write the whole file; the disk may be full", str(path))
