"""NRRD headers. ITK neither reads nor writes their units."""

from collections.abc import Iterable, Mapping
from itertools import takewhile
from pathlib import Path

import numpy as np

from atlasweave.formats.readers.stored import LPS_TO_RAS
from atlasweave.formats.readers.units import SpaceUnits
from atlasweave.image.grid import Grid


def nrrd_fields(path: Path) -> dict[str, str]:
    """The header's fields, by name in lower case and without spaces."""
    with path.open(encoding="utf-8", errors="replace") as file:
        lines = [line.partition(": ") for line in takewhile(str.strip, file)]
    return {name.lower().replace(" ", ""): value.strip() for name, _, value in lines}


def nrrd_header(
    voxels: np.ndarray, grid: Grid, tags: Mapping[str, str], units: SpaceUnits | None
) -> bytes:
    """For gzipped little-endian voxels, with channels as the fastest axis. `grid` is in `units`.

    With `tags`, the channels are the layers of a segmentation, which Slicer wants as a list.
    """
    *axes, origin = (_vector(column) for column in (LPS_TO_RAS @ grid.affine)[:3].T)
    has_channels = voxels.ndim == 4
    fields = {
        "type": "float" if voxels.dtype == np.float32 else voxels.dtype.name,
        "dimension": voxels.ndim,
        "space": "left-posterior-superior",
        "sizes": " ".join(map(str, (*voxels.shape[3:], *grid.shape))),
        "space directions": "none " * has_channels + " ".join(axes),
        "kinds": ("list " if tags else "vector ") * has_channels + "domain domain domain",
        "endian": "little",
        "encoding": "gzip",
        "space origin": origin,
    } | ({"space units": units} if units else {})
    lines = ["NRRD0004", *(f"{name}: {value}" for name, value in fields.items())]
    escapes = str.maketrans({"\\": "\\\\", "\n": "\\n"})
    lines += [f"{key}:={value.translate(escapes)}" for key, value in sorted(tags.items())]
    return "\n".join([*lines, "\n"]).encode(errors="replace")


def _vector(numbers: Iterable[float]) -> str:
    return f"({','.join(repr(float(number)) for number in numbers)})"
