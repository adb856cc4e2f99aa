"""Whether a scan is of the kind that a library can label: its values, voxel size and extent."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from atlasweave.formats.files import Refusal
from atlasweave.formats.scans import LoadedScan
from atlasweave.image.grid import Grid
from atlasweave.image.intensity import Window, sample_of
from atlasweave.image.modality import is_hounsfield
from atlasweave.image.volumes import Scan
from atlasweave.library.library import Library
from atlasweave.library.settings import Settings

_LEAST_SHARE_OF_REGION = 1 / 20
_MOST_COARSE_VOXELS = 2**28
_LEAST_SHARE_OF_WINDOW = 0.05
"""Values that span less of a CT library's window leave about a dozen grey levels."""
_LEAST_TISSUE_IN_WINDOW = 0.1
"""The share of a scan's brighter voxels below which the window shows only their outline."""
_STORED_OFFSET_HU = 1024
"""What scanners add to store CT unsigned, and what a careless export leaves in."""

# Each of these is a `_misfit` to the atlases.
_FAR = 3.5
"""A view may be three times as wide as the atlases' along every axis."""
_WRONG_SCALE = 1.6
"""Protocols for one anatomy differ by less, and a doubled or halved voxel size by more."""
_LOST_SPACING = 1.15
"""Voxels of exactly 1 mm are suspect already, so it takes less."""


def check_scan(scan: LoadedScan, library: Library) -> tuple[str, ...]:
    """Refuse a scan that cannot be labelled. Returns doubts about one that can be tried."""
    _check_size(scan, library.settings)
    return *_value_doubts(scan, library), *geometry_doubts(scan.scan.grid, grids_of(library))


def grids_of(library: Library) -> list[Grid]:
    return [atlas.orientation.grid for atlas in library.atlases]


def geometry_doubts(grid: Grid, atlases: Sequence[Grid]) -> tuple[str, ...]:
    """A partial view changes only the extent, and another resolution only the voxel size.

    A wrong voxel size changes both, and leaves the count of voxels like the atlases'.
    """
    spacings_mm = [atlas.spacing_mm for atlas in atlases]
    extents_mm = [atlas.extent_mm for atlas in atlases]
    spacing, extent = _misfit(grid.spacing_mm, spacings_mm), _misfit(grid.extent_mm, extents_mm)
    misfit = min(spacing, extent)
    is_rescaled = _misfit(grid.shape, [atlas.shape for atlas in atlases]) < np.sqrt(misfit)
    if is_rescaled and misfit > _LOST_SPACING and np.allclose(grid.spacing_mm, 1, atol=1e-3):
        cause = "Its voxel size reads 1 mm, so the true spacing was probably lost."
    elif is_rescaled and misfit > _WRONG_SCALE:
        cause = "Its voxel size is far from the atlases', and may be wrong or in other units."
    elif extent > _FAR:
        cause = "Its extent is far from the atlases'."
    elif spacing > _FAR and grid.voxel_ml > max(atlas.voxel_ml for atlas in atlases):
        cause = "Its voxel size is far coarser than the atlases'."
    else:
        return ()
    return (
        f"{cause} It spans {_sizes([grid.extent_mm])} mm in voxels of {_sizes([grid.spacing_mm])} "
        f"mm, and the atlases about {_sizes(extents_mm)} mm in voxels of {_sizes(spacings_mm)} mm.",
    )


def _value_doubts(loaded: LoadedScan, library: Library) -> tuple[str, ...]:
    scan, window = loaded.scan, library.settings.hounsfield_window
    if window is None:
        if scan.modality == "CT" and library.atlases[0].modality == "MR":
            raise Refusal(
                loaded.name, "is CT, but the library is MR", "Use a library of CT atlases"
            )
        # The atlases may be CT on another scale, and then each scan's own window may do.
        is_ct = is_hounsfield(scan)
        doubt = "Its values are CT's Hounsfield units, but the library's atlases are not CT in HU."
        return (doubt,) if is_ct else ()
    if scan.modality == "MR":
        raise Refusal(loaded.name, "is MR, but the library is CT", "Use a library of MR atlases")
    if is_hounsfield(scan):
        return ()
    values = sample_of(scan.voxels)
    low, high = np.percentile(values, [0.5, 99.5])
    found = f"run from {low:.4g} to {high:.4g}"
    tissue = values[values >= values.mean()]
    if _is_flat_in(window, tissue, high - low) or _is_offset(scan, tissue):
        problem = f"its values {found}, so they are not the Hounsfield units (HU) of the CT library"
        fix = "Export CT in HU, with no offset or scaling; MR needs a library of MR atlases"
        raise Refusal(loaded.name, problem, fix)
    return (f"Its values {found}, and may not be the Hounsfield units (HU) of the CT library.",)


def _is_flat_in(window: Window, tissue: np.ndarray, spread: float) -> bool:
    """Whether the library's window would show next to nothing of the tissue."""
    low, high = window
    shown = np.mean((low < tissue) & (tissue < high))
    return bool(spread < _LEAST_SHARE_OF_WINDOW * (high - low) or shown < _LEAST_TISSUE_IN_WINDOW)


def _is_offset(scan: Scan, tissue: np.ndarray) -> bool:
    """Whether it is CT with water at 1024. A window for bone would show that, all as bone."""
    if np.median(tissue) < _STORED_OFFSET_HU / 2:
        return False
    return is_hounsfield(replace(scan, voxels=scan.voxels - np.float32(_STORED_OFFSET_HU)))


def _check_size(loaded: LoadedScan, settings: Settings) -> None:
    """With wrong units, a scan would lie inside one structure, or its working grid fill memory."""
    extent_mm = loaded.scan.grid.extent_mm
    is_tiny = extent_mm.max() < _LEAST_SHARE_OF_REGION * settings.region_mm
    if is_tiny or (extent_mm / settings.coarse_mm).prod() > _MOST_COARSE_VOXELS:
        problem = (
            f"at {extent_mm.max():.4g} mm across, it is too {'small' if is_tiny else 'large'} for "
            f"a library whose structures span about {settings.region_mm:.0f} mm"
        )
        fix = "Check its voxel size and units" + ("" if is_tiny else ", or crop it")
        raise Refusal(loaded.name, problem, fix)


def _misfit(sizes: ArrayLike, atlas_sizes: ArrayLike) -> float:
    """The mean factor between three sizes and the nearest atlas's. Sorting removes the pose."""
    log_ratios = np.log(np.sort(sizes)) - np.log(np.sort(atlas_sizes))
    return float(np.exp(np.abs(log_ratios).mean(axis=1).min()))


def _sizes(sizes_mm: Sequence[np.ndarray]) -> str:
    """The median of each of three sizes, from the smallest to the largest."""
    medians = np.median(np.sort(sizes_mm), axis=0)
    return "x".join(f"{float(f'{size:.3g}'):g}" for size in medians)
