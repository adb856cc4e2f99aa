"""The atlases that the patch methods use, affinely aligned on a grid around the target's region."""

from copy import replace
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from atlasweave.alignment.affine import Pairs, fit_affine
from atlasweave.alignment.intensity_affine import nearest_by_ssd
from atlasweave.formats.files import entries, folded, portable
from atlasweave.fusion.votes import abstaining
from atlasweave.image.grid import Box, Grid, affine_of, bounding_box, transform_points
from atlasweave.image.intensity import sample_of, to_bytes
from atlasweave.image.resample import Warp, rescale_scan, warp_labels, warp_scan
from atlasweave.image.target import Target
from atlasweave.image.volumes import OUTSIDE, ByteImage, LabelMap
from atlasweave.library.atlas import Arrays, Atlas
from atlasweave.library.library import Library
from atlasweave.library.settings import Settings
from atlasweave.localisation.atlas_region import crop_atlas
from atlasweave.localisation.locate import locate
from atlasweave.methods.patches.options import PatchOptions
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.hashes import digest
from atlasweave.runtime.progress import tracked_map
from atlasweave.runtime.threads import thread_map
lazy from atlasweave.formats.landmarks import LANDMARK_ENDINGS, read_landmarks, scan_name_of

_MOST_VOXELS = 2**26
_MARGIN = 0.15
"""Around the labels, as a share of the labelled region's size."""


@dataclass(frozen=True, eq=False)
class AlignedAtlases:
    """Bytes and labels, all on one grid. The atlases come nearest first."""

    target: ByteImage
    names: tuple[str, ...]
    scans: list[ByteImage]
    labels: list[LabelMap]


@dataclass(frozen=True, eq=False)
class _StoredCrop:
    """An atlas around its labels, as bytes at the settings' fine voxel size."""

    scan: ByteImage
    labels: LabelMap
    corners_mm: np.ndarray
    """Of the labels' box."""

    @classmethod
    def of(cls, atlas: Atlas, settings: Settings) -> _StoredCrop:
        def crop() -> Arrays:
            cropped = crop_atlas(atlas, settings, 2 * _MARGIN * settings.region_mm)
            return {
                "voxels": cropped.image.voxels,
                "labels": cropped.labels.voxels,
                "affine": cropped.image.grid.affine,
                "corners_mm": cropped.corners_mm,
            }

        recipe = settings.hounsfield_window, settings.region_mm, settings.fine_mm
        stored = atlas.derived("patch-region", recipe, crop)
        grid = Grid(stored["voxels"].shape, stored["affine"].copy())
        corners_mm = stored["corners_mm"].copy()
        return cls(ByteImage(stored["voxels"], grid), LabelMap(stored["labels"], grid), corners_mm)


def align(library: Library, target: Target, options: PatchOptions) -> AlignedAtlases | None:
    """None if the atlases' labels fall outside the scan."""
    voxel_mm = options.voxel_mm or library.settings.fine_mm
    # Atlases are cropped at no coarser a voxel size than they are compared at.
    settings = replace(library.settings, fine_mm=min(library.settings.fine_mm, voxel_mm))
    affines = _affines(library, target, options)

    def corners_mm(n: int) -> np.ndarray:
        corners = _StoredCrop.of(library.atlases[n], settings).corners_mm
        return transform_points(np.linalg.inv(affines[n]), corners)

    box = _region(tracked_map("Reading atlases", corners_mm, range(len(affines))), target, settings)
    if box is None:
        return None
    crop = settings.windowed(target.scan.crop(box))
    grid = crop.grid.coarsened(voxel_mm)
    if np.prod(grid.shape, dtype=float) > _MOST_VOXELS:
        raise InputError(f"Voxels of {voxel_mm} mm are too many here. Set a larger voxel_mm.")
    scan = rescale_scan(crop, grid)
    chosen = nearest_by_ssd(
        rescale_scan(scan, grid.coarsened(settings.coarse_mm)),
        thread_map(lambda atlas: _thumbnail(atlas, settings), library.atlases),
        affines,
        options.atlases or len(affines),
    )

    def move(n: int) -> tuple[ByteImage, LabelMap]:
        stored, warp = _StoredCrop.of(library.atlases[n], settings), Warp(affines[n])
        image = rescale_scan(stored.scan, stored.scan.grid.coarsened(voxel_mm))
        moved, labels = warp_scan(image, grid, warp), warp_labels(stored.labels, grid, warp)
        return moved if settings.hounsfield_window else _stretched(moved, labels, scan), labels

    scans, labels = zip(*tracked_map("Aligning atlases", move, chosen), strict=True)
    atlases = [library.atlases[n] for n in chosen]
    voting = abstaining(labels, [atlas.known_indices for atlas in atlases])
    return AlignedAtlases(scan, tuple(atlas.name for atlas in atlases), list(scans), voting)


def landmarks_of(atlas: Atlas, folder: Path) -> dict[str, np.ndarray]:
    """An atlas's landmarks in its canonical orientation, from the file of its name."""
    files = [path for path in entries(folder) if path.name.lower().endswith(LANDMARK_ENDINGS)]
    found = [path for path in files if folded(scan_name_of(path)) == folded(portable(atlas.name))]
    if len(found) != 1:
        raise InputError(
            f"{folder} has {len(found)} landmark files for atlas {atlas.name}. It needs exactly "
            f"one of: {', '.join(atlas.name + ending for ending in LANDMARK_ENDINGS)}."
        )
    points = read_landmarks(found[0])
    return {name: transform_points(atlas.orientation.from_world, at) for name, at in points.items()}


def _region(corners_mm: list[np.ndarray], target: Target, settings: Settings) -> Box | None:
    """The box that most atlases' labels fall into, with the user's rough labels and a margin."""
    points = [
        np.quantile(np.min(corners_mm, axis=1), 0.15, axis=0),
        np.quantile(np.max(corners_mm, axis=1), 0.85, axis=0),
    ]
    if (rough := target.rough_labels) and (box := bounding_box(rough.voxels)):
        points.extend(rough.grid.crop(box).corners_mm)
    margin_mm = _MARGIN * settings.region_mm
    return target.scan.grid.box_around(
        [np.min(points, 0) - margin_mm, np.max(points, 0) + margin_mm]
    )


def _affines(library: Library, target: Target, options: PatchOptions) -> list[np.ndarray]:
    """From the target's mm to each atlas's."""
    folder = options.atlas_landmarks
    if bool(target.landmarks_mm) != (folder is not None):
        raise InputError(
            "Alignment by landmarks needs both the scan's landmarks and the option "
            "atlas_landmarks, a folder with a landmark file for each atlas. Give both or neither."
        )
    located = {} if folder else locate(library, target).affines

    def affine(atlas: Atlas) -> np.ndarray:
        found = _landmark_affine(atlas, target, folder) if folder else located[atlas.name]
        seed = int(digest(atlas.name, library.settings.seed), 16)
        direction = np.random.default_rng(seed).normal(size=3)
        shift_mm = options.misalignment_mm * direction / np.linalg.norm(direction)
        return found @ affine_of(np.eye(3), shift_mm)

    return [affine(atlas) for atlas in library.atlases]


def _landmark_affine(atlas: Atlas, target: Target, folder: Path) -> np.ndarray:
    atlas_mm = landmarks_of(atlas, folder)
    names = [name for name in atlas_mm if name in target.landmarks_mm]
    points = np.array([[target.landmarks_mm[name], atlas_mm[name]] for name in names]).reshape(
        -1, 2, 3
    )
    sides = points[:, 0], points[:, 1]
    if len(names) < 3 or any(np.linalg.matrix_rank(p - p[0], rtol=0.01) < 2 for p in sides):
        raise InputError(
            f"The landmarks of atlas {atlas.name} in {folder} share {len(names)} names with the "
            "scan's. At least 3 must have the same name, and not lie on one line."
        )
    pairs = Pairs(*sides, np.ones(len(names)))
    # Points that lie nearly in a plane leave the third axis to the similarity.
    spread_mm = float(np.linalg.norm(pairs.points_mm.std(axis=0)))
    prior = fit_affine(pairs, model="similarity")
    return fit_affine(pairs, prior=prior, regularisation_mm=0.05 * spread_mm)


def _thumbnail(atlas: Atlas, settings: Settings) -> ByteImage:
    """The crop, coarse: unlike the whole scan, it is windowed as the target's region is."""
    scan = _StoredCrop.of(atlas, settings).scan
    return rescale_scan(scan, scan.grid.coarsened(settings.coarse_mm))


def _stretched(scan: ByteImage, labels: LabelMap, target: ByteImage) -> ByteImage:
    """Stretch an atlas's intensities to the target's, over what both cover."""
    covered = sample_of(labels.voxels) != OUTSIDE
    if not covered.any():
        return scan
    (low, high), (new_low, new_high) = (
        np.percentile(sample_of(image.voxels)[covered], [5, 95]) for image in (scan, target)
    )
    step = max(high - low, 1) / max(new_high - new_low, 1)
    return to_bytes(scan, (low - step * new_low, low + step * (255 - new_low)))
