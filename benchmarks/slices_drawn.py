"""Dice on the hippocampal test scans against the slices drawn, simulated from the public labels.

It also plots the table, in `slices-drawn.svg` of the cache.
"""

from functools import partial

import matplotlib.pyplot as plt
import nibabel
import numpy as np
from common import arguments, cached, print_table, scans_in, write_sparse
from hand_work import dice_of, subset

import atlasweave

WAYS = {
    "Every slice": (False, False, (1, 3, 20)),
    "Every fifth slice": (True, False, (1, 3, 20)),
    "Every fifth slice, and unlabelled scans": (True, True, (1, 3)),
}


def slices_in(file):
    image = nibabel.load(file)
    axis = int(np.abs(image.affine[2, :3]).argmax())
    return len(np.unique(np.nonzero(np.rint(image.dataobj))[axis]))


def point(data, folder, count, is_sparse, has_unlabelled):
    scans = scans_in(data / "imagesTr")
    dataset = subset(data, scans[:count], folder / "full")
    dataset = write_sparse(dataset, folder / "sparse") if is_sparse else dataset
    unlabelled = scans[count:] if has_unlabelled else None
    library = atlasweave.build(dataset, folder / "library", unlabelled=unlabelled)
    drawn = sum(map(slices_in, scans_in(dataset / "labelsTr")))
    return drawn, dice_of(library, data, folder / "results")


if __name__ == "__main__":
    given, rows = arguments(__doc__, parts=["hippocampus"]), []
    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    for number, (title, (*way, counts)) in enumerate(WAYS.items()):
        points = []
        for count in counts:
            folder = given.cache / "slices_drawn" / f"{number}-{count}"
            measure = partial(point, given.data / "hippocampus", folder, count, *way)
            points.append(cached(folder / "point.json", measure))
            rows.append([title, count, points[-1][0], f"{points[-1][1]:.3f}"])
        axes.plot(*zip(*points, strict=True), marker="os^"[number], label=title)
    axes.set(xscale="log", xlabel="Slices drawn", ylabel="Dice on the test scans")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend(frameon=False)
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(given.cache / "slices-drawn.svg", metadata={"Date": None})
    print_table("Dice against slices drawn", ["Drawing", "Atlases", "Slices", "Dice"], rows)
