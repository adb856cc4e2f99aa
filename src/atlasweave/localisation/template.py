"""The papers' affine baseline: every scan is registered, by its intensities, to one template."""

import numpy as np

from atlasweave.alignment.intensity_affine import nearest_by_ssd, register_affine
from atlasweave.image.target import Target
from atlasweave.image.volumes import ByteImage
from atlasweave.library.atlas import Arrays, Atlas
from atlasweave.library.library import Library
from atlasweave.library.settings import Settings
from atlasweave.localisation.atlas_summary import histogram_of
from atlasweave.localisation.poses import likely_poses
from atlasweave.localisation.voting import coarse_scan
from atlasweave.runtime.progress import tracked_map
from atlasweave.runtime.threads import thread_map


def template_affines(library: Library, target: Target) -> dict[str, np.ndarray]:
    """From the target's canonical mm to each atlas's, through the most typical atlas."""
    atlases, settings = library.atlases, library.settings
    histograms = np.array(
        thread_map(lambda atlas: histogram_of(_thumbnail(atlas, settings)), atlases)
    )
    chosen = atlases[int(np.argmax(histograms @ histograms.mean(axis=0)))]
    template = _thumbnail(chosen, settings)

    def from_template(atlas: Atlas) -> np.ndarray:
        def register() -> Arrays:
            poses = likely_poses(atlas.orientation.tilt)
            return {"affine": register_affine(template, _thumbnail(atlas, settings), poses)}

        recipe = (
            chosen.fingerprint,
            chosen.axis_order,
            settings.coarse_mm,
            settings.hounsfield_window,
        )
        return np.array(atlas.derived("template", recipe, register)["affine"])

    scan = coarse_scan(target.scan, settings, settings.coarse_mm)
    to_template = np.linalg.inv(
        register_affine(template, scan, likely_poses(target.orientation.tilt))
    )
    affines = tracked_map("Registering atlases", from_template, atlases) @ to_template
    return {atlas.name: affine for atlas, affine in zip(atlases, affines, strict=True)}


def nearest_atlases(
    library: Library, target: Target, affines: dict[str, np.ndarray], count: int
) -> list[Atlas]:
    """The atlases whose aligned, down-sampled scans differ least from the target, nearest first."""
    atlases, settings = library.atlases, library.settings
    nearest = nearest_by_ssd(
        coarse_scan(target.scan, settings, settings.coarse_mm),
        thread_map(lambda atlas: _thumbnail(atlas, settings), atlases),
        [affines[atlas.name] for atlas in atlases],
        count,
    )
    return [atlases[n] for n in nearest]


def atlas_scan(atlas: Atlas, settings: Settings, voxel_mm: float) -> ByteImage:
    """An atlas's `coarse_scan`, which is stored once made."""

    def shrink() -> Arrays:
        return {"voxels": coarse_scan(atlas.scan(), settings, voxel_mm).voxels}

    stored = atlas.derived("coarse", (voxel_mm, settings.hounsfield_window), shrink)
    return ByteImage(stored["voxels"].copy(), atlas.orientation.grid.with_spacing(voxel_mm))


def _thumbnail(atlas: Atlas, settings: Settings) -> ByteImage:
    return atlas_scan(atlas, settings, settings.coarse_mm)
