"""NRRD, MetaImage, MINC 2 and TIFF, through SimpleITK."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import SimpleITK as sitk

from atlasweave.formats.files import (
    META_ENDINGS,
    MINC_ENDINGS,
    NRRD_ENDINGS,
    TIFF_ENDINGS,
    Refusal,
    ending_of,
    is_utf8,
    printable,
    reading,
)
from atlasweave.formats.readers.nrrd import nrrd_fields
from atlasweave.formats.readers.stored import (
    LPS_TO_RAS,
    Stored,
    check_numbers,
    slabs_of,
    split_shape,
)
from atlasweave.formats.readers.tiff import stated_spacing_mm
from atlasweave.formats.readers.units import SpaceUnits
from atlasweave.image.grid import Grid

_DETACHED_ENDINGS = (".nhdr", ".mhd")


def open_itk_file(path: Path) -> Stored:
    formats = {
        NRRD_ENDINGS: ("an NRRD image", "NrrdImageIO", _as_nrrd),
        META_ENDINGS: ("a MetaImage", "MetaImageIO", lambda _, stored: stored),
        MINC_ENDINGS: ("a MINC image", "MINCImageIO", _as_minc),
        TIFF_ENDINGS: ("a TIFF stack", "TIFFImageIO", _as_tiff),
    }
    kind, image_io, amended = next(formats[key] for key in formats if ending_of(path) in key)
    reader = sitk.ImageFileReader()
    reader.SetImageIO(image_io)

    def run[T](step: Callable[[], T]) -> T:
        with reading(path, kind), itk_path(path) as name:
            reader.SetFileName(name)
            return step()

    with reading(path, kind):
        if ending_of(path) in META_ENDINGS:
            _check_meta_length(path)
        run(reader.ReadImageInformation)
        image = cache(lambda: run(reader.Execute))
        return amended(path, _stored(str(path), reader, reader.GetNumberOfComponents(), image))


@contextmanager
def itk_path(path: Path) -> Iterator[str]:
    """A name by which ITK can read a file: it aborts the process on one that is not UTF-8."""
    if is_utf8(str(path)):
        yield str(path)
        return
    with TemporaryDirectory() as folder:
        link = Path(folder, f"{Path(folder).name}{ending_of(path)}")
        if not is_utf8(str(link)):
            raise Refusal(path, "its name is not UTF-8, nor is TMPDIR's", "Rename one of them")
        link.symlink_to(path.absolute())
        if ending_of(path).endswith(_DETACHED_ENDINGS):
            for sibling in path.absolute().parent.iterdir():
                Path(folder, sibling.name).symlink_to(sibling)
        yield str(link)


def _check_meta_length(path: Path) -> None:
    """ITK prints lines of its own about a cut-off MetaImage, which cannot be switched off."""
    with path.open("rb") as file:
        header, data_field, _ = file.read(2**20).partition(b"ElementDataFile")
    packed = re.search(rb"CompressedDataSize *= *(\d+)", header)
    inside = packed and ending_of(path) == ".mha"
    if not data_field or (packed and inside and path.stat().st_size < len(header) + int(packed[1])):
        raise EOFError


def _as_nrrd(path: Path, stored: Stored) -> Stored:
    fields = nrrd_fields(path)
    stored = replace(stored, is_colour="rgb" in fields.get("kinds", "").lower())
    units = SpaceUnits.parse(fields.get("spaceunits") or fields.get("units", ""))
    if units is None or units.are_mm:
        return stored
    return replace(stored, grid=units.to_mm(stored.grid), header=units)


def _as_minc(path: Path, stored: Stored) -> Stored:
    """MINC counts in RAS, but ITK copies the numbers to and from its LPS unchanged.

    The MINC tools keep a history. A file without one was converted by ITK, and so holds LPS.
    """
    if stored.tags.get("history"):
        return replace(stored, grid=Grid(stored.grid.shape, LPS_TO_RAS @ stored.grid.affine))
    note = "no MINC tool has written it, so its axes are taken as ITK's left, posterior, superior"
    return replace(stored, notes=(note,))


def _as_tiff(path: Path, stored: Stored) -> Stored:
    stated_mm = stated_spacing_mm(path, stored.tags.get("ImageDescription", ""))
    spacing_mm = stored.grid.spacing_mm if stated_mm is None else stated_mm
    lacks = "no orientation and no slice spacing" if stated_mm is None else "no orientation"
    sizes = "x".join(f"{size:.3g}" for size in spacing_mm)
    note = (
        f"it states {lacks}, and is taken as voxels of {sizes} mm along left, posterior, superior"
    )
    grid = Grid(stored.grid.shape, LPS_TO_RAS @ np.diag([*spacing_mm, 1]))
    return replace(stored, grid=grid, notes=(note,), is_colour=stored.channels in (3, 4))


def open_itk_image(image: sitk.Image) -> Stored:
    return _stored(
        "the SimpleITK image", image, image.GetNumberOfComponentsPerPixel(), lambda: image
    )


def _stored(name: str, facts: Any, components: int, image: Callable[[], sitk.Image]) -> Stored:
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
    # Asking for a key that is not UTF-8 would abort the process too.
    keys = [key for key in facts.GetMetaDataKeys() if key == printable(key)]
    tags = {key: printable(facts.GetMetaData(key)) for key in keys}
    return Stored(name, Grid(shape, LPS_TO_RAS @ affine), frames * components, slabs, tags=tags)


def itk_image(voxels: np.ndarray, grid: Grid) -> sitk.Image:
    image = sitk.GetImageFromArray(voxels.swapaxes(0, 2), isVector=voxels.ndim == 4)
    affine = LPS_TO_RAS @ grid.affine
    image.SetSpacing(grid.spacing_mm.tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    image.SetDirection((affine[:3, :3] / grid.spacing_mm).ravel().tolist())
    return image
