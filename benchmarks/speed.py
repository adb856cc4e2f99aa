"""CPU time per scan beside ANTs, and how time and memory grow.

A set's part labels its first test scan with ANTs on one thread: default SyN from every atlas,
then joint label fusion by correlation inside the warped labels. The abdomen is resampled to 3 mm
and searched with radius 2. In the same run, `atlasweave segment` labels all test scans as one batch
on one thread, start-up included.

`scaling` times two threads against one, a 512x512x1000 CT, and a phantom with 100 structures.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import ants
import nibabel
import numpy as np
from common import arguments, built_library, cached, print_table, run
from scipy import ndimage

import atlasweave
from atlasweave.alignment.smooth_shifts import smooth_shifts
from atlasweave.runtime.threads import thread_map, use_threads

ANTS_OPTIONS = {"hippocampus": {}, "cardiac": {}, "abdomen": {"voxel_mm": 3, "search_radius": 2}}
PHANTOM_ATLASES = 16


def against_ants(given, name, scratch):
    dataset, library = given.data / name, built_library(given, name)[0]
    scans = sorted((dataset / "imagesTs").glob("*.nii.gz"))
    run("segment", library, scans[0], "-o", scratch / "warm", "-q")
    ours = run("segment", library, *scans, "-o", scratch / "ours", "--threads", 1, "-q")
    images, peer = sorted((dataset / "imagesTr").glob("*.nii.gz")), scratch / "ants.nii.gz"
    atlases = [(image, dataset / "labelsTr" / image.name) for image in images]
    theirs_s = ants.joint_label_fusion(scans[0], atlases, peer, scratch, **ANTS_OPTIONS[name])
    ours_s = ours["cpu_s"] / len(scans)
    truth = dataset / "labelsTs" / scans[0].name
    dice = [
        atlasweave.evaluate(result, truth, same_grid=True).mean_dice
        for result in (peer, scratch / "ours" / scans[0].name)
    ]
    times = f"{theirs_s:.0f}", f"{ours_s:.2f}", f"{theirs_s / ours_s:.0f}"
    return [name, *times, *(f"{value:.3f}" for value in dice)]


def scaling(given, scratch):
    library, _ = built_library(given, "abdomen")
    scans = sorted((given.data / "abdomen" / "imagesTs").glob("*.nii.gz"))

    def segment(library, *scans, threads=1):
        words = "-o", scratch / "results", "--threads", threads, "--overwrite", "-q"
        return run("segment", library, *scans, *words)

    atlasweave.segment(library, scans[0])
    yield "Two threads against one, a kernel alone", f"{kernel_scaling():.2f} times as fast"
    alone = [atlasweave.segment(library, scans[0], threads=n)[0].record.seconds for n in (1, 2)]
    yield "The same, one abdominal scan", f"{alone[0] / alone[1]:.2f} times as fast"
    batch = [segment(library, *scans, threads=n) for n in (1, 2)]
    gain, peak = batch[0]["wall_s"] / batch[1]["wall_s"], batch[1]["peak_mb"]
    yield "The same, all its test scans as a batch", f"{gain:.2f} times as fast, {peak:.0f} MB"

    image, shape = nibabel.load(scans[0]), (512, 512, 1000)
    steps = np.divide(image.shape, shape)
    picks = np.ix_(
        *((np.arange(n) * step).astype(int) for n, step in zip(shape, steps, strict=True))
    )
    voxels = np.asfortranarray(np.asarray(image.dataobj).astype(np.int16)[picks])
    nibabel.Nifti1Image(voxels, image.affine * [*steps, 1]).to_filename(scratch / "large.nii.gz")
    usual, large = segment(library, scans[0]), segment(library, scratch / "large.nii.gz")
    ratio = large["cpu_s"] / usual["cpu_s"]
    yield (
        "That scan at 512x512x1000",
        f"{ratio:.1f} times its usual time, {large['peak_mb']:.0f} MB",
    )

    write_parcellations(scratch / "parcels", PHANTOM_ATLASES)
    build = run("build", scratch / "parcels", "-o", scratch / "library", "-q")
    one = segment(scratch / "library", scratch / "parcels" / "imagesTs")
    (truth,) = (scratch / "parcels" / "labelsTs").iterdir()
    dice = atlasweave.evaluate(scratch / "results" / truth.name, truth)
    yield (
        f"256x256x256 phantom, 100 structures, {PHANTOM_ATLASES} atlases",
        f"build {build['cpu_s']:.0f} CPU s, {build['peak_mb']:.0f} MB; "
        f"segment {one['cpu_s']:.0f} CPU s, {one['peak_mb']:.0f} MB; Dice {dice.mean_dice:.3f}",
    )


def kernel_scaling():
    """What the machine allows: two equal jobs that share nothing and need no interpreter."""

    def job(_):
        costs = np.ones((20, 20, 20, 5, 5, 5), np.float32)
        for _ in range(500):
            smooth_shifts(costs, np.ones((3, 3)))

    def wall_seconds(threads):
        started = time.perf_counter()
        with use_threads(threads):
            thread_map(job, range(2))
        return time.perf_counter() - started

    return wall_seconds(1) / wall_seconds(2)


def write_parcellations(folder, atlases):
    """Balls cut into 100 parcels, whose centres move from scan to scan."""
    random = np.random.default_rng(0)
    centres = random.normal(size=(100, 3))
    centres *= 70 * random.random((100, 1)) ** (1 / 3) / np.linalg.norm(centres, axis=1)[:, None]
    levels = np.append(0, random.uniform(60, 200, 100))
    for n in range(atlases + 1):
        middle = 128 + random.normal(0, 6, 3)
        seeds = np.zeros((256, 256, 256), np.uint8)
        seeds[*(middle + centres + random.normal(0, 2, (100, 3))).astype(int).T] = range(1, 101)
        nearest = ndimage.distance_transform_edt(
            seeds == 0, return_distances=False, return_indices=True
        )
        axes = np.ogrid[:256, :256, :256]
        labels = seeds[*nearest] * (
            sum((a - m) ** 2 for a, m in zip(axes, middle, strict=True)) < 80**2
        )
        scan = np.abs(levels[labels] + random.normal(0, 8, labels.shape)).astype(np.int16)
        for kind, voxels in (("images", scan), ("labels", labels)):
            path = folder / f"{kind}{'Tr' if n < atlases else 'Ts'}" / f"{n}.nii.gz"
            path.parent.mkdir(parents=True, exist_ok=True)
            nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(path)


def in_scratch(work):
    with tempfile.TemporaryDirectory() as scratch:
        return list(work(Path(scratch)))


if __name__ == "__main__":
    given = arguments(__doc__, parts=[*ANTS_OPTIONS, "scaling"])
    rows = [
        cached(
            given.cache / "speed" / f"{name}.json",
            lambda name=name: in_scratch(lambda scratch: against_ants(given, name, scratch)),
        )
        for name in given.parts
        if name in ANTS_OPTIONS
    ]
    header = ["Set", "ANTs, CPU s", "Ours, CPU s", "Ratio", "ANTs' Dice", "Our Dice, same scan"]
    print_table("Against ANTs", header, rows)
    if "scaling" in given.parts:
        rows = cached(
            given.cache / "speed" / "scaling.json", lambda: in_scratch(partial(scaling, given))
        )
        print_table("Scaling", ["Case", "Measured"], rows)
