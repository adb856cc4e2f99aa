"""SLIC, the forest and `match` against their peers, in CPU seconds on one thread.

    python benchmarks/forest_kernels.py [DATA] [--parts PART...]

The part "paper" grows one tree with the paper's full settings, which takes minutes.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import ants
import numpy as np
import SimpleITK as sitk
from common import arguments, print_table, timed
from forest_common import mean_dice, write_for_peer
lazy from skimage.segmentation import slic as skimage_slic
lazy from sklearn.ensemble import RandomForestClassifier

from atlasweave.correspondence.forest import ForestSettings, train_forest
from atlasweave.correspondence.supervoxels import Supervoxels, slic
from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.scans import LoadedScan, read_scan
from atlasweave.formats.writing import write_labels, write_scan
from atlasweave.image.grid import Grid, bounding_box
from atlasweave.image.intensity import to_bytes
from atlasweave.image.resample import rescale_scan, warp_labels
from atlasweave.image.target import Target
from atlasweave.library.settings import Settings
from atlasweave.methods.forests.options import PRESETS
from atlasweave.runtime.threads import use_threads
from atlasweave.workflows.match import match

SOURCE, TARGET = "btcv0030.nii.gz", "btcv0021.nii.gz"
WINDOW = -150.0, 250.0


def load(data, voxel_mm):
    """A byte scan and its labels, in canonical orientation and on cubic voxels."""
    target = Target.of(read_scan(data / "imagesTr" / SOURCE).scan)
    labels = read_labels(data / "labelsTr" / SOURCE).labels
    labels = replace(labels, voxels=target.orientation.turn(labels.voxels), grid=target.scan.grid)
    scan = rescale_scan(to_bytes(target.scan, WINDOW), target.scan.grid.with_spacing(voxel_mm))
    return scan, warp_labels(labels, scan.grid, outside=0)


def slic_peers(data):
    scan, labels = load(data, 2)
    voxels, step, compactness, rounds = scan.voxels.astype(np.float32), 12, 0.2, 5

    def by_simpleitk():
        image = sitk.GetImageFromArray(voxels)
        return sitk.GetArrayFromImage(sitk.SLIC(image, [step] * 3, 255 * compactness, rounds))

    runs = {
        "atlasweave": lambda: slic(
            voxels, size_mm=step, compactness=compactness, iterations=rounds
        ),
        "scikit-image": lambda: skimage_slic(
            voxels, voxels.size // step**3, compactness, rounds, channel_axis=None
        ),
        "SimpleITK": by_simpleitk,
    }
    slic(voxels[:9, :9, :9], size_mm=3)
    results, rows = {name: timed(run) for name, run in runs.items()}, []
    for name, (seconds, indices) in results.items():
        supervoxels = Supervoxels(
            np.unique(indices, return_inverse=True)[1].astype(np.int32), scan.grid
        )
        means = np.bincount(supervoxels.indices.ravel(), voxels.ravel()) / supervoxels.sizes
        explained = means[supervoxels.indices].var() / voxels.var()
        ceiling = mean_dice(supervoxels.flattened(labels).voxels, labels.voxels)
        ratio = seconds / results["atlasweave"][0]
        rows.append(
            [
                name,
                len(supervoxels.sizes),
                f"{explained:.3f}",
                f"{ceiling:.3f}",
                f"{seconds:.2f}",
                f"{ratio:.1f}",
            ]
        )
    header = ["SLIC", "Supervoxels", "Variance explained", "Dice ceiling", "CPU s", "Ratio"]
    print_table(f"SLIC on {voxels.size / 1e6:.1f} million voxels, {rounds} rounds", header, rows)


def forest_peer(data):
    scan, labels = load(data, 4)
    tasks = {
        "500 supervoxels": slic(scan.voxels, size_mm=np.cbrt(scan.voxels.size / 500)),
        "13 organs": labels.voxels,
    }
    settings = ForestSettings(trees=3, examples=20_000, features=512, scored=1024, thresholds=31)
    train_forest(scan.voxels[:9, :9, :9], labels.voxels[:9, :9, :9], settings).vote(
        settings.box_means(scan.voxels[:9, :9, :9]), np.zeros((1, 1, 3), int)
    )
    rows = []
    for task, classes in tasks.items():
        rows.append([task, *race_forests(scan, classes, settings)])
    header = [
        "Classes",
        "Accuracy, ours / theirs",
        "Training, CPU s",
        "Ratio",
        "Prediction, CPU s",
        "Ratio",
    ]
    print_table("The forest against scikit-learn's, whose features come precomputed", header, rows)


def race_forests(scan, classes, settings):
    """Both learn from the same voxels and features, and are tested on 100,000 other voxels."""
    drawn = np.random.default_rng(0).permutation(classes.size)
    learn, test = np.sort(drawn[: settings.examples]), np.sort(drawn[-100_000:])
    importance = np.zeros(classes.shape)
    importance.flat[learn] = 1
    spacing_mm = scan.grid.spacing_mm
    image = settings.box_means(scan.voxels, spacing_mm)

    def points(flat):
        return np.column_stack(np.unravel_index(flat, classes.shape))

    trained, forest = timed(
        lambda: train_forest(
            scan.voxels, classes, settings, spacing_mm=spacing_mm, importance=importance
        )
    )
    asked = points(test)[:, None]
    predicted, ours = timed(lambda: forest.vote(image, asked)[0][:, 0])

    def responses(flat):
        means, at = image.means.ravel(), image.addresses(points(flat))
        steps = image.steps(forest.features, np.eye(3))
        return np.column_stack([means[at + a].astype(np.float32) - means[at + b] for a, b in steps])

    peer = RandomForestClassifier(
        settings.trees,
        criterion="entropy",
        max_depth=settings.depth,
        min_samples_leaf=settings.leaf_size,
        max_features=settings.candidates,
        bootstrap=False,
        random_state=0,
    )
    known, unknown = responses(learn), responses(test)
    peer_trained, _ = timed(lambda: peer.fit(known, classes.flat[learn]))
    peer_predicted, theirs = timed(lambda: peer.predict(unknown))
    return (
        " / ".join(f"{(found == classes.flat[test]).mean():.3f}" for found in (ours, theirs)),
        f"{trained:.2f} / {peer_trained:.2f}",
        f"{peer_trained / trained:.1f}",
        f"{predicted:.3f} / {peer_predicted:.3f}",
        f"{peer_predicted / predicted:.1f}",
    )


def paper_size(data):
    scan, labels = load(data, 2)
    centre_mm, shape = (
        labels.grid.crop(bounding_box(labels.voxels)).centre_mm,
        np.array([93, 160, 160]),
    )
    scan = rescale_scan(scan, Grid.regular(shape, 2, centre_mm - shape))
    library = Settings(WINDOW, region_mm=256, coarse_mm=2, medium_mm=2, fine_mm=2)
    every_voxel, rows = np.indices(shape).reshape(3, -1).T[:, None], []
    for preset in ("default", "paper"):
        scale = replace(PRESETS["svf"][preset], supervoxels=2000).scale(library, scan.grid)
        indices, one = scale.supervoxels(scan).indices, replace(scale.forest, trees=1)
        trained, tree = timed(train_forest, scan.voxels, indices, one, spacing_mm=2)
        prepared, image = timed(one.box_means, scan.voxels, 2)
        predicted, _ = timed(tree.vote, image, every_voxel)
        rows.append([preset, *(f"{seconds:.2f}" for seconds in (trained, prepared, predicted))])
    header = ["Preset", "Training", "Preparing a scan", "Predicting every voxel"]
    print_table("One tree on 160x160x93 voxels and 2,000 supervoxels, in CPU s", header, rows)


def match_peer(data, folder):
    """Both get the same pair at 3 mm, with no labels."""
    scans, labels = [], []
    for name in SOURCE, TARGET:
        scan = read_scan(data / "imagesTr" / name).scan
        small = write_for_peer(folder / f"peer-{name}", scan, scan.voxels.min())
        scans.append(folder / name)
        write_scan(scans[-1], small.voxels, LoadedScan(small))
        labels.append(
            warp_labels(read_labels(data / "labelsTr" / name).labels, small.grid, outside=0)
        )
        write_labels(folder / f"labels-{name}", labels[-1], LoadedScan(small))
    match(*scans, folder / "warm-up")
    ours, _ = timed(match, *scans, folder / "ours")
    syn = ants.register(folder / f"peer-{SOURCE}", folder / f"peer-{TARGET}", folder / "ants")
    source, truth = (sitk.ReadImage(folder / f"labels-{name}") for name in (SOURCE, TARGET))

    def dice(field):
        shifts = sitk.DisplacementFieldTransform(sitk.ReadImage(field, sitk.sitkVectorFloat64))
        carried = sitk.Resample(source, truth, shifts, sitk.sitkNearestNeighbor)
        return f"{mean_dice(*map(sitk.GetArrayFromImage, (carried, truth))):.3f}"

    rows = [
        [
            "`match`, with reading and writing",
            dice(folder / "ours" / "field.nii.gz"),
            f"{ours:.1f}",
            "1.0",
        ],
        ["ANTs SyN", dice(syn.field()), f"{syn.cpu_s:.1f}", f"{syn.cpu_s / ours:.1f}"],
    ]
    print_table("One abdominal pair at 3 mm", ["Method", "Dice", "CPU s", "Ratio"], rows)


if __name__ == "__main__":
    given = arguments(__doc__, parts=("slic", "forest", "match", "paper"))
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    abdomen = given.data / "abdomen"
    with use_threads(1), tempfile.TemporaryDirectory() as scratch:
        parts = {
            "slic": slic_peers,
            "forest": forest_peer,
            "match": lambda data: match_peer(data, Path(scratch)),
            "paper": paper_size,
        }
        for part in given.parts:
            parts[part](abdomen)
