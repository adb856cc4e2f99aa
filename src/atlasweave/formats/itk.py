"""NRRD and MetaImage, through SimpleITK."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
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
        reader.ReadImageInformation()
        return _stored(str(path), reader, reader.GetNumberOfComponents(), image)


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
    tags = {key: facts.GetMetaData(key) for key in facts.GetMetaDataKeys()}
    return Stored(name, Grid(shape, LPS_TO_RAS @ affine), frames * components, slabs, tags=tags)


def write_nrrd(path: Path, voxels: np.ndarray, grid: Grid, tags: Mapping[str, str]) -> None:
    image = sitk.GetImageFromArray(voxels.T)
    affine = LPS_TO_RAS @ grid.affine
    image.SetSpacing(grid.spacing_mm.tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    image.SetDirection((affine[:3, :3] / grid.spacing_mm).ravel().tolist())
    for key, value in tags.items():
        image.SetMetaData(key, value)
    sitk.WriteImage(image, str(path), True, 1, imageIO="NrrdImageIO")
