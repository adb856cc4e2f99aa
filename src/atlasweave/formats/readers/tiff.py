"""A TIFF stack's voxel size, which ImageJ and OME keep in its description."""

import re
from pathlib import Path

import numpy as np
from PIL import TiffImagePlugin

from atlasweave.formats.files import Refusal
from atlasweave.formats.readers.units import SpaceUnits


def stated_spacing_mm(path: Path, description: str) -> np.ndarray | None:
    """The voxel size along the three axes, if the file states all of them."""
    if description.startswith("ImageJ="):
        fields = dict(re.findall(r"^(\w+)=(.*)$", description, re.MULTILINE))
        if "slices" in fields:  # ImageJ calls a plain stack's pages channels if nothing says more
            _refuse_interleaved(path, int(fields.get("images", 0)) > int(fields["slices"]))
        names = [fields.get(f"{axis}unit") or fields.get("unit", "") for axis in "xyz"]
        sizes = [*_pixel_size(path), abs(float(fields.get("spacing", 1)))]
    elif pixels := re.search(r"<(\w+:)?Pixels\s[^>]*>", description):
        fields = dict(re.findall(r'(\w+)="([^"]*)"', pixels[0]))
        channels = len(re.findall(r"<(\w+:)?Channel\s", description))
        several = channels > 1 or int(fields.get("SizeT", 1)) > 1
        _refuse_interleaved(path, several and int(fields["SizeZ"]) > 1)
        names = [fields.get(f"PhysicalSize{axis}Unit", "um") for axis in "XYZ"]
        sizes = [float(fields.get(f"PhysicalSize{axis}", 0)) for axis in "XYZ"]
    else:
        shape = re.match(r'\{"shape": \[([\d, ]+)\]', description)  # as tifffile writes it
        lengths = [int(n) for n in shape[1].split(",") if int(n) > 1] if shape else []
        _refuse_interleaved(path, len(lengths) > 3 and lengths[-1] > 4)
        return None
    units = SpaceUnits.parse(" ".join(names))
    return units.mm * sizes if units and all(sizes) else None


def _refuse_interleaved(path: Path, interleaved: bool) -> None:
    if interleaved:
        problem = "mixes slices with channels or time points in one stack"
        raise Refusal(path, problem, "Save each channel or time point as a stack of its own")


def _pixel_size(path: Path) -> list[float]:
    """ITK drops a resolution whose unit is not a TIFF's inch or cm."""
    with path.open("rb") as file:
        start = file.read(16)
        tags = TiffImagePlugin.ImageFileDirectory_v2(start if start[2] == 43 else start[:8])
        file.seek(tags.next)
        tags.load(file)
        resolutions = TiffImagePlugin.X_RESOLUTION, TiffImagePlugin.Y_RESOLUTION
        return [1 / float(tags.get(tag, 1)) for tag in resolutions]
