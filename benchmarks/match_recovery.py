"""How well `match` recovers a known motion, and carries organs between patients.

    python benchmarks/match_recovery.py [DATA] [--cache FOLDER] [--ants-python PYTHON]

The cache keeps the peers' results. Times are CPU seconds on one thread.
"""

import time
from dataclasses import replace

import numpy as np
import SimpleITK as sitk
from common import arguments, cached, print_table, timed
from forest_common import ants_run, dice_by_id, write_for_peer
from scipy.spatial.transform import Rotation

from atlasweave.formats.labels import read_labels
from atlasweave.formats.scans import read_scan
from atlasweave.formats.stored import LPS_TO_RAS
from atlasweave.image.grid import Grid, affine_of, transform_points
from atlasweave.image.resample import Warp, warp_labels, warp_scan
from atlasweave.image.volumes import LabelMap, Scan
from atlasweave.matching.match import MatchOptions
from atlasweave.runtime.threads import use_threads
from atlasweave.workflows.match import match

PATIENT_TARGETS = "btcv0001", "btcv0003", "btcv0008", "btcv0025"
PATIENT_SOURCES = "btcv0006", "btcv0023", "btcv0030", "btcv0039"
VARIANTS = {
    "One way, one scale": {},
    "Mutual": {"mutual": True},
    "Three scales": {"scales": 3},
    "Both": {"mutual": True, "scales": 3},
}


def moved_half(scan, seed):
    """Half of a scan, turned by 20 degrees, moved by 30 cm and noised by 20 HU.

    The voxels are resampled, so the header gives nothing away. Also returns the true affine,
    from the new scan to the old, and points of the body in the new one.
    """
    rng = np.random.default_rng(seed)
    axis, direction = (own / np.linalg.norm(own) for own in rng.normal(size=(2, 3)))
    turn = Rotation.from_rotvec(axis * 20, degrees=True).as_matrix()
    slices = scan.grid.shape[2]
    start = (0, slices // 4, slices // 2)[seed % 3]
    half = scan.grid.crop((*scan.grid.whole[:2], slice(start, start + slices // 2)))
    grid = Grid(half.shape, affine_of(np.eye(3), 300 * direction) @ half.affine)
    truth = affine_of(turn, half.centre_mm - turn @ grid.centre_mm)
    air = scan.voxels.min()
    voxels = warp_scan(scan, grid, Warp(truth)).voxels
    ones = LabelMap(np.ones(scan.grid.shape, np.uint8), scan.grid)
    voxels[warp_labels(ones, grid, Warp(truth), outside=0).voxels == 0] = air
    body = np.argwhere(voxels > air + 30)
    voxels += rng.normal(0, 20, voxels.shape).astype(np.float32)
    return Scan(voxels, grid), truth, grid.to_mm(rng.choice(body, 5000))


def simpleitk_affine(source, target):
    """Mattes information and gradient descent on three levels, from the centres of mass."""
    fixed, moving = (sitk.ReadImage(path, sitk.sitkFloat32) for path in (target, source))
    start = time.process_time()
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricSamplingStrategy(method.REGULAR)
    method.SetMetricSamplingPercentage(0.1, 1)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(4.0, 0.01, 200, 0.7, 1e-8)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetShrinkFactorsPerLevel([4, 2, 1])
    method.SetSmoothingSigmasPerLevel([6, 3, 0])
    affine = sitk.AffineTransform(
        sitk.CenteredTransformInitializer(fixed, moving, sitk.AffineTransform(3))
    )
    method.SetInitialTransform(affine, inPlace=True)
    method.Execute(fixed, moving)
    return {"affine": ras_matrix(affine).tolist(), "seconds": time.process_time() - start}


def ras_matrix(transform):
    origin, *axes = (np.array(transform.TransformPoint(point)) for point in [(0, 0, 0), *np.eye(3)])
    return LPS_TO_RAS @ affine_of((axes - origin).T, origin) @ LPS_TO_RAS


def peers_on(scan, target, folder, ants_python):
    """Each peer's affine and time."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = folder / "source.nii", folder / "target.nii"
    for path, own in zip(paths, (scan, target), strict=True):
        write_for_peer(path, own, scan.voxels.min())

    def ants_affine():
        seconds, (transform,) = ants_run(ants_python, *paths, "Affine", folder)
        return {"affine": ras_matrix(sitk.ReadTransform(transform)).tolist(), "seconds": seconds}

    return [
        cached(folder / "simpleitk.json", lambda: simpleitk_affine(*paths)),
        cached(folder / "ants.json", ants_affine),
    ]


def known_motion(data, cache, ants_python):
    rows = []
    for seed, path in enumerate(sorted((data / "imagesTs").glob("*.nii.gz"))):
        scan, name = read_scan(path).scan, path.name.split(".")[0]
        target, truth, points = moved_half(scan, seed)
        seconds, found = timed(match, *((own.voxels, own.grid.affine) for own in (scan, target)))
        peers = peers_on(scan, target, cache / "motion" / name, ants_python)
        places = [transform_points(found.affine, points), found.to_source(points)]
        places += [transform_points(np.array(peer["affine"]), points) for peer in peers]
        errors = np.linalg.norm(places - transform_points(truth, points), axis=2).mean(axis=1)
        times = " / ".join(f"{own:.0f}" for own in (seconds, *(peer["seconds"] for peer in peers)))
        rows.append([name, *(f"{error:.1f}" for error in errors), times])
    header = ["Scan", "`match`, affine", "`match`, field", "SimpleITK", "ANTs", "CPU s"]
    print_table("Mean error over the body, in mm", header, rows)


def patients(data, targets, sources, *, bounded=True, **options):
    """Yields each match, the source's labels and the target's."""
    for target, source in zip(targets, sources, strict=True):
        own = data / "labelsTr" / f"{source}.nii.gz"
        found = match(
            data / "imagesTr" / f"{source}.nii.gz",
            data / "imagesTs" / f"{target}.nii.gz",
            labels=own if bounded else None,
            options=MatchOptions(**options),
        )
        found = replace(found, source_labels=read_labels(own, on=found.source))
        yield found, read_labels(data / "labelsTs" / f"{target}.nii.gz", on=found.target).labels


def dice_of(found, truth):
    return dice_by_id(found.labels.voxels, truth.voxels)


def between_patients(data):
    rows = []
    every = np.repeat(PATIENT_TARGETS, 4), np.tile(PATIENT_SOURCES, 4)
    for name, bounded in ("Bounded by the source's labels", True), ("Whole scans", False):
        dice = np.array([dice_of(*own) for own in patients(data, *every, bounded=bounded)])
        liver, spleen, pancreas = np.nanmean(dice[:, [5, 0, 10]], axis=0)
        figures = liver, spleen, np.nanmean(dice[:, 1:3]), pancreas, np.nanmean(dice, axis=1).mean()
        rows.append([name, len(dice), *(f"{figure:.3f}" for figure in figures)])
    header = ["Region", "Pairs", "Liver", "Spleen", "Kidneys", "Pancreas", "All 13"]
    print_table("Dice of the carried organs", header, rows)


def future_work(data):
    """How often a supervoxel inside an organ is matched into the same organ."""
    rows = []
    for name, options in VARIANTS.items():
        figures = []
        for found, truth in patients(
            data, PATIENT_TARGETS, PATIENT_SOURCES, deformable=False, **options
        ):
            table = np.array(list(found.rows()))
            own, other = (
                labels.voxels[
                    tuple(
                        np.rint(labels.grid.to_index(points))
                        .astype(int)
                        .clip(0, np.array(labels.grid.shape) - 1)
                        .T
                    )
                ]
                for labels, points in (
                    (truth, table[:, 1:4]),
                    (found.source_labels.labels, table[:, 5:8]),
                )
            )
            either = (own > 0) | (other > 0)
            figures.append(
                [either.sum(), (own == other)[either].mean(), np.nanmean(dice_of(found, truth))]
            )
        count, right, dice = np.mean(figures, axis=0)
        rows.append([name, f"{count:.0f}", f"{right:.2f}", f"{dice:.3f}"])
    header = ["Matches", "That touch an organ", "Share in the same organ", "Dice of the affine"]
    print_table("Mutual matches and several scales", header, rows)


if __name__ == "__main__":
    given = arguments(__doc__, parts=("motion", "patients", "variants"))
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    abdomen = given.data / "abdomen"
    with use_threads(1):
        if "motion" in given.parts:
            known_motion(abdomen, given.cache, given.ants_python)
        if "patients" in given.parts:
            between_patients(abdomen)
        if "variants" in given.parts:
            future_work(abdomen)
