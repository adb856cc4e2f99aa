"""How well `match` recovers known motions, and carries labels between people, against ANTs.

The cache keeps the peers' results. Times are CPU seconds on one thread, reading included.
"""

import time
from dataclasses import replace

import ants
import numpy as np
import SimpleITK as sitk
from common import arguments, cached, print_table, timed
from forest_common import dice_by_id, write_for_peer
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.readers.stored import LPS_TO_RAS
from atlasweave.formats.scans import LoadedScan, read_scan
from atlasweave.formats.writing import write_scan
from atlasweave.image.grid import Grid, affine_of, transform_points
from atlasweave.image.resample import Warp, warp_labels, warp_scan
from atlasweave.image.target import Target
from atlasweave.image.volumes import LabelMap, Scan
from atlasweave.matching.options import MatchOptions
from atlasweave.runtime.threads import use_threads
from atlasweave.workflows.match import match

PATIENT_TARGETS = "btcv0001", "btcv0003", "btcv0008", "btcv0025"
PATIENT_SOURCES = "btcv0006", "btcv0023", "btcv0030", "btcv0039"
BRAIN_PAIRS = tuple(
    zip(
        (1000, 1001, 1002, 1006, 1007, 1008, 1009, 1010, 1011, 1012),
        (1003, 1018, 1101, 1113, 1122) * 2,
        strict=True,
    )
)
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
    axis, direction = (row / np.linalg.norm(row) for row in rng.normal(size=(2, 3)))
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


def peers_on(scan, target, folder):
    """Each peer's affine and time."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = folder / "source.nii", folder / "target.nii"
    for path, side in zip(paths, (scan, target), strict=True):
        write_for_peer(path, side, scan.voxels.min())

    def ants_affine():
        found = ants.register(*paths, folder, kind="Affine")
        affine = ras_matrix(sitk.ReadTransform(found.transforms[0]))
        return {"affine": affine.tolist(), "seconds": found.cpu_s}

    return [
        cached(folder / "simpleitk.json", lambda: simpleitk_affine(*paths)),
        cached(folder / "ants.json", ants_affine),
    ]


def known_motion(data, cache):
    rows = []
    for seed, path in enumerate(sorted((data / "imagesTs").glob("*.nii.gz"))):
        scan, name = read_scan(path).scan, path.name.split(".")[0]
        target, truth, points = moved_half(scan, seed)
        seconds, found = timed(match, *((s.voxels, s.grid.affine) for s in (scan, target)))
        peers = peers_on(scan, target, cache / "motion" / name)
        places = [transform_points(found.affine, points), found.to_source(points)]
        places += [transform_points(np.array(peer["affine"]), points) for peer in peers]
        errors = np.linalg.norm(places - transform_points(truth, points), axis=2).mean(axis=1)
        times = " / ".join(f"{s:.0f}" for s in (seconds, *(peer["seconds"] for peer in peers)))
        rows.append([name, *(f"{error:.1f}" for error in errors), times])
    header = ["Scan", "`match`, affine", "`match`, field", "SimpleITK", "ANTs", "CPU s"]
    print_table("Mean error over the body, in mm", header, rows)


def deformed(scan, seed):
    """A scan after a smooth deformation of up to 30 mm, with 20 HU of noise.

    Also returns points of the body in the new scan, and where they lie in the old.
    """
    rng, grid = np.random.default_rng(seed), scan.grid.with_spacing(8.0)
    shifts = gaussian_filter(rng.normal(size=(*grid.shape, 3)), (5, 5, 5, 0), mode="wrap")
    shifts *= 30 / np.linalg.norm(shifts, axis=3).max()
    warp = Warp(np.eye(4), shifts.astype(np.float32), grid)
    voxels = warp_scan(scan, scan.grid, warp).voxels
    points = scan.grid.to_mm(rng.choice(np.argwhere(voxels > voxels.min() + 30), 5000))
    indices = scan.grid.to_index(warp.apply(points))
    points = points[((indices > 0) & (indices < np.array(scan.grid.shape) - 1)).all(axis=1)]
    voxels += rng.normal(0, 20, voxels.shape).astype(np.float32)
    return Scan(voxels, scan.grid), points, warp.apply(points)


def deformation_case(path, seed, folder):
    """The files of a scan and its deformed copy, some true pairs of points, and ANTs' figures."""
    scan = Target.of(read_scan(path).scan).scan
    target, points, truth = deformed(scan, seed)
    paths = [folder / name for name in ("source.nii", "target.nii")]

    def by_ants():
        folder.mkdir(parents=True, exist_ok=True)
        for file, side in zip(paths, (scan, target), strict=True):
            write_scan(file, side.voxels, LoadedScan(side))
            # Centres of mass need air at zero.
            write_scan(
                file.with_stem(f"{file.stem}0"), side.voxels - scan.voxels.min(), LoadedScan(side)
            )
        found = ants.register(*(file.with_stem(f"{file.stem}0") for file in paths), folder)
        field = sitk.DisplacementFieldTransform(
            sitk.ReadImage(found.field(), sitk.sitkVectorFloat64)
        )
        moved = [field.TransformPoint(p) for p in transform_points(LPS_TO_RAS, points).tolist()]
        error = np.linalg.norm(transform_points(LPS_TO_RAS, moved) - truth, axis=1).mean()
        return {"error_mm": error, "seconds": found.cpu_s}

    return paths, points, truth, cached(folder / "ants.json", by_ants)


def known_deformation(data, cache):
    rows = []
    for seed, name in enumerate(PATIENT_TARGETS[:3]):
        path, folder = data / "imagesTs" / f"{name}.nii.gz", cache / "deformation" / name
        paths, points, truth, peer = deformation_case(path, seed, folder)
        seconds, found = timed(match, *paths)
        errors = [
            np.linalg.norm(at - truth, axis=1).mean() for at in (points, found.to_source(points))
        ]
        figures = [f"{error:.2f}" for error in (*errors, peer["error_mm"])]
        rows.append([name, *figures, *cost_cells(found, seconds, peer)])
    header = ["Scan", "Before", "`match`", "ANTs SyN", "Times faster", "Least Jacobian"]
    print_table("Mean error after a known deformation, in mm", header, rows)


def cost_cells(found, seconds, peer):
    return f"{peer['seconds'] / seconds:.0f}", f"{found.jacobian().voxels.min():.2f}"


def brain_case(data, source, target, folder):
    """The files of a pair and of the source's labels, the true labels, and ANTs' figures."""
    paths = data / "imagesTr" / f"{source}.nii.gz", data / "imagesTs" / f"{target}.nii.gz"
    labels = data / "labelsTr" / f"{source}.nii.gz"
    truth = read_labels(data / "labelsTs" / f"{target}.nii.gz").labels.voxels

    def by_ants():
        found = ants.register(*paths, folder)
        carried = read_labels(found.labels(labels)).labels.voxels
        return {"dice": brain_dice(carried, truth), "seconds": found.cpu_s}

    return paths, labels, truth, cached(folder / "ants.json", by_ants)


def brain_dice(found, truth):
    return float(np.nanmean(dice_by_id(found, truth, int(max(found.max(), truth.max())))))


def between_brains(data, cache):
    rows = []
    for source, target in BRAIN_PAIRS:
        folder = cache / "brains" / f"{source}-{target}"
        paths, labels, truth, peer = brain_case(data, source, target, folder)
        seconds, found = timed(match, *paths, labels=labels)
        figures = [f"{dice:.3f}" for dice in (brain_dice(found.labels.voxels, truth), peer["dice"])]
        rows.append([source, target, *figures, *cost_cells(found, seconds, peer)])
    header = ["Atlas", "Scan", "`match`", "ANTs SyN", "Times faster", "Least Jacobian"]
    print_table("Mean Dice of 134 brain structures", header, rows)


def patients(data, targets, sources, *, bounded=True, **options):
    """Yields each match, the source's labels and the target's."""
    for target, source in zip(targets, sources, strict=True):
        labels = data / "labelsTr" / f"{source}.nii.gz"
        found = match(
            data / "imagesTr" / f"{source}.nii.gz",
            data / "imagesTs" / f"{target}.nii.gz",
            labels=labels if bounded else None,
            options=MatchOptions(**options),
        )
        found = replace(found, source_labels=read_labels(labels, on=found.source))
        yield found, read_labels(data / "labelsTs" / f"{target}.nii.gz", on=found.target).labels


def dice_of(found, truth):
    return dice_by_id(found.labels.voxels, truth.voxels)


def between_patients(data):
    rows = []
    every = np.repeat(PATIENT_TARGETS, 4), np.tile(PATIENT_SOURCES, 4)
    for name, bounded in ("Bounded by the source's labels", True), ("Whole scans", False):
        dice = np.array([dice_of(*pair) for pair in patients(data, *every, bounded=bounded)])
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
            here, there = (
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
            either = (here > 0) | (there > 0)
            figures.append(
                [either.sum(), (here == there)[either].mean(), np.nanmean(dice_of(found, truth))]
            )
        count, right, dice = np.mean(figures, axis=0)
        rows.append([name, f"{count:.0f}", f"{right:.2f}", f"{dice:.3f}"])
    header = ["Matches", "That touch an organ", "Share in the same organ", "Dice of the affine"]
    print_table("Mutual matches and several scales", header, rows)


if __name__ == "__main__":
    given = arguments(__doc__, parts=("motion", "deformation", "brains", "patients", "variants"))
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    abdomen = given.data / "abdomen"
    with use_threads(1):
        if "motion" in given.parts:
            known_motion(abdomen, given.cache)
        if "deformation" in given.parts:
            known_deformation(abdomen, given.cache)
        if "brains" in given.parts:
            between_brains(given.data / "wholebrain", given.cache)
        if "patients" in given.parts:
            between_patients(abdomen)
        if "variants" in given.parts:
            future_work(abdomen)
