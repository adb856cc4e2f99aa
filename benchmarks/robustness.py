"""What a turned header, a mirrored one, or strong shading costs `auto` on each set's test scans.

`scans` alters the test scans, and labels them with the library of the unaltered atlases.
`atlases` builds a library from atlases whose headers are each turned at random.
`oblique` labels double-oblique scans of another hospital with the cardiac library.
"""

import numpy as np
from common import arguments, built_library, cached, print_table
from scipy.spatial.transform import Rotation

import atlasweave
from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.scans import read_scan
from atlasweave.image.grid import affine_of

SETS = "hippocampus", "cardiac", "headneck", "abdomen", "wholebrain"
MR_SETS = "hippocampus", "cardiac", "wholebrain"
LEFT_VENTRICLE = 3


def as_given(voxels, affine, rng):
    return voxels, affine


def turned(voxels, affine, rng):
    return voxels, affine_of(Rotation.random(rng=rng).as_matrix(), 0) @ affine


def mirrored(voxels, affine, rng):
    return voxels, np.diag([-1, 1, 1, 1]) @ affine


def shaded(voxels, affine, field):
    """Times a field that is stretched to run from e^-1.5 to e^1.5."""
    return voxels * np.exp(3 * (field - field.min()) / np.ptp(field) - 1.5), affine


def random_slope(shape, rng):
    axes = np.ix_(*(np.linspace(-1, 1, size, dtype=np.float32) for size in shape))
    return sum(float(rng.normal()) * axis for axis in axes)


def with_ramp(voxels, affine, rng):
    return shaded(voxels, affine, random_slope(voxels.shape, rng))


def with_waves(voxels, affine, rng):
    waves = (np.cos(1.3 * random_slope(voxels.shape, rng) + rng.uniform(0, 7)) for _ in range(3))
    return shaded(voxels, affine, sum(waves))


CHANGES = {
    "As given": as_given,
    "Turned header": turned,
    "Mirrored header": mirrored,
    "Shading, a ramp": with_ramp,
    "Shading, waves": with_waves,
}


def cases(dataset, split, change):
    """Yields each name, with its altered image and its labels."""
    rng = np.random.default_rng(0)
    for path in sorted(dataset.glob(f"images{split}/*.gz")):
        loaded = read_scan(path)
        labels = read_labels(dataset / f"labels{split}" / path.name, on=loaded).labels
        voxels, affine = change(loaded.scan.voxels, loaded.scan.grid.affine, rng)
        yield path.name.split(".")[0], ((voxels, affine), (labels.voxels, affine))


def mean_dice(library, dataset, change):
    dice, reported = [], 0
    for _, (image, truth) in cases(dataset, "Ts", change):
        result = atlasweave.segment(library, image)[0]
        scores = atlasweave.evaluate((result.labels, image[1]), truth).scans[0].scores
        dice += [(score.id, score.dice) for score in scores if score.true_ml]
        reported += any("mirror image" in doubt for doubt in result.record.doubts)
    ids, values = np.array(dice).T
    mean = np.mean([values[ids == label].mean() for label in np.unique(ids)])
    return f"{mean:.3f}" + f" ({reported})" * bool(reported)


def scan_figures(given, dataset):
    for title, change in CHANGES.items():
        if title.startswith("Shading") and dataset.name not in MR_SETS:
            yield ""
            continue
        yield cached(
            given.cache / "robustness" / dataset.name / f"{change.__name__}.json",
            lambda change=change: mean_dice(built_library(given, dataset.name)[0], dataset, change),
        )


def atlas_figure(dataset, cache):
    """The test scans' headers are turned too."""
    folder = cache / "robustness" / dataset.name

    def measure():
        library = atlasweave.build(dict(cases(dataset, "Tr", turned)), folder / "turned-library")
        return mean_dice(library.path, dataset, turned)

    return cached(folder / "atlases.json", measure)


def oblique_rows(given):
    """Only the slices that are labelled count."""
    data, library = given.data, built_library(given, "cardiac")[0]
    usual = read_scan(min((data / "cardiac").glob("imagesTr/*.gz"))).scan.grid
    for path in sorted(data.glob("oblique/images/*.gz")):
        scan = read_scan(path).scan
        truth = read_labels(data / "oblique" / "labels" / path.name).labels.voxels
        row = [path.name.split(".")[0]]
        for affine in (
            scan.grid.affine,
            usual.affine * [*scan.grid.spacing_mm / usual.spacing_mm, 1],
        ):
            labels = atlasweave.segment(library, (scan.voxels, affine))[0].labels
            found = (labels == LEFT_VENTRICLE) & truth.any(axis=(0, 1))
            row.append(
                f"{2 * np.sum(found & (truth == 1)) / (found.sum() + np.sum(truth == 1)):.3f}"
            )
        yield row


if __name__ == "__main__":
    given = arguments(__doc__, parts=["scans", "atlases", "oblique"])
    datasets = [given.data / name for name in SETS if (given.data / name).is_dir()]
    header = ["", *(dataset.name for dataset in datasets)]
    if "scans" in given.parts:
        columns = [list(scan_figures(given, dataset)) for dataset in datasets]
        title = "Mean Dice, and in brackets the scans reported as mirrored"
        print_table(title, header, zip(CHANGES, *columns, strict=True))
    if "atlases" in given.parts:
        row = ["Turned atlases and scans", *(atlas_figure(d, given.cache) for d in datasets)]
        print_table("Mean Dice", header, [row])
    if "oblique" in given.parts:
        header = ["Scan", "The scanner's header", "The atlases' header"]
        print_table("Dice of the left ventricle", header, oblique_rows(given))
