"""How far `refine` spreads corrections, and how well the gaps between drawn slices are filled.

The drawing is simulated from the public labels.
"""

import shutil

import nibabel
import numpy as np
from common import built_library, print_parts, run, scans_in, segmented, write_sparse

from atlasweave.formats.labels.reading import label_ids, read_labels
from atlasweave.formats.labels.sparse import drawn_part
from atlasweave.formats.scans import read_scan
from atlasweave.fusion.propagation.corrections import spread_corrections
from atlasweave.fusion.propagation.gaps import fill_gaps
from atlasweave.image.target import Target
from atlasweave.image.volumes import LabelMap

CORRECTED_SLICES, SLICES_APART, FEWEST_SLICES = 3, 5, 40


def on_grid(scan, *files):
    """A scan and its label maps, in canonical orientation."""
    loaded = read_scan(scan)
    target = Target.of(loaded.scan)
    maps = (read_labels(file, on=loaded).labels.voxels for file in files)
    return target.scan, *(np.ascontiguousarray(target.orientation.turn(each)) for each in maps)


def with_worst_slices_corrected(found, truth, label, axis):
    wrong = (found == label) != (truth == label)
    errors = wrong.sum(axis=tuple({0, 1, 2} - {axis}))
    edited = found.copy()
    for _ in range(CORRECTED_SLICES):
        worst = int(errors.argmax())
        if errors[worst]:
            plane = (slice(None),) * axis + (worst,)
            edited[plane][wrong[plane]] = truth[plane][wrong[plane]]
        errors[max(worst - SLICES_APART + 1, 0) : worst + SLICES_APART] = 0
    return edited


def errors_around_refining(scan_file, result, truth_file):
    """For each structure in turn, after the edit and after refining: its wrong voxels.

    Then comes the largest share of its true volume by which any other structure got worse.
    """
    scan, found, truth = on_grid(scan_file, result, truth_file)
    axis = next(axis for axis in range(3) if truth.shape[axis] >= FEWEST_SLICES)
    rows, sizes = [], np.bincount(truth.ravel())
    for label in label_ids(truth).tolist():
        edited = with_worst_slices_corrected(found, truth, label, axis)
        refined = spread_corrections(scan, found, edited).labels
        errors = [int(((each == label) != (truth == label)).sum()) for each in (edited, refined)]
        changed = refined != edited
        old, new, true = edited[changed], refined[changed], truth[changed]
        harms = [
            (((new == n) != (true == n)).sum() - ((old == n) != (true == n)).sum()) / sizes[n]
            for n in np.flatnonzero(sizes)
            if n not in (0, label)
        ]
        rows.append([*errors, max(harms, default=0)])
    return rows


def refining(given, name):
    _, results = segmented(given, name)
    scans = [
        errors_around_refining(
            scan, results / scan.name, given.data / name / "labelsTs" / scan.name
        )
        for scan in scans_in(given.data / name / "imagesTs")
    ]
    every = np.array([row for rows in scans for row in rows if row[0]])
    worst = np.array([max(rows) for rows in scans])
    shares = 1 - every[:, 1] / every[:, 0]
    pooled = 1 - every[:, 1].sum() / every[:, 0].sum()
    gains = pooled, np.median(shares), np.mean(1 - worst[:, 1] / worst[:, 0])
    return [*gains, np.mean(shares < 0), max(-shares.min(), 0), max(every[:, 2].max(), 0)]


def command_times(given, name):
    """CPU seconds of `segment` and `refine` on one scan, with its largest structure corrected."""
    library, _ = built_library(given, name)
    scan = scans_in(given.data / name / "imagesTs")[0]
    folder = given.cache / "hand_work" / name / "timed"
    truth = np.asarray(nibabel.load(given.data / name / "labelsTs" / scan.name).dataobj, int)
    for _ in range(2):  # the first run compiles
        shutil.rmtree(folder, ignore_errors=True)
        words = library, scan, "-o", folder, "-q", "--threads", 1
        segment = run("segment", *words)
        image = nibabel.load(folder / scan.name)
        label = np.bincount(truth[truth > 0]).argmax()
        edited = with_worst_slices_corrected(np.asarray(image.dataobj), truth, label, 2)
        nibabel.Nifti1Image(edited, None, image.header).to_filename(folder / scan.name)
        refine = run("refine", *words)
    return [segment["cpu_s"], refine["cpu_s"]]


def filling(given, name):
    data = given.data / name
    sparse, rows = write_sparse(data, given.cache / "hand_work" / name / "sparse"), []
    for file in scans_in(data / "imagesTr"):
        maps = (folder / "labelsTr" / file.name for folder in (sparse, data))
        scan, drawn, truth = on_grid(file, *maps)
        annotated = drawn_part(LabelMap(drawn, scan.grid), ()).annotated
        filled = fill_gaps(scan, drawn, annotated)
        for label in label_ids(truth):
            found, true = filled == label, truth == label
            sizes = np.count_nonzero(found), np.count_nonzero(true)
            rows.append([2 * np.count_nonzero(found & true) / sum(sizes), sizes[0] / sizes[1]])
    return np.mean(rows, axis=0).tolist()


PARTS = {
    "refine": (
        "Share of a structure's remaining error that `refine` removes",
        [
            *("All voxels", "Median structure", "Each scan's worst structure"),
            *("Structures made worse", "By at most", "Most harm to another"),
        ],
        refining,
        ["abdomen", "headneck", "hippocampus"],
    ),
    "time": ("CPU seconds for one scan", ["`segment`", "`refine`"], command_times, ["abdomen"]),
    "fill": (
        "Filled atlases against their full labels",
        ["Dice", "Share of the volume"],
        filling,
        ["abdomen", "hippocampus"],
    ),
}

if __name__ == "__main__":
    print_parts(__doc__, PARTS)
