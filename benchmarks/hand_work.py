"""What little hand work achieves: atlases drawn on every fifth slice, one atlas, and `add`.

The drawing is simulated from the public labels.
"""

import shutil
from functools import partial

import numpy as np
from common import cached, print_parts, run, scans_in, segmented, write_sparse

import atlasweave

ATLAS_CHOICES = 3
ADDED = 5


def dice_of(library, data, folder):
    atlasweave.segment(library, data / "imagesTs", folder)
    return atlasweave.evaluate(folder, data / "labelsTs").mean_dice


def subset(data, scans, folder, split="Tr"):
    """A data set with some more of the scans."""
    for kind in "images", "labels":
        (folder / f"{kind}Tr").mkdir(parents=True, exist_ok=True)
        for scan in scans:
            shutil.copyfile(data / f"{kind}{split}" / scan.name, folder / f"{kind}Tr" / scan.name)
    shutil.copyfile(data / "dataset.json", folder / "dataset.json")
    return folder


def sparse_library(given, name):
    data, folder = given.data / name, given.cache / "hand_work" / name
    library = atlasweave.build(write_sparse(data, folder / "sparse"), folder / "library")
    full = atlasweave.evaluate(segmented(given, name)[1], data / "labelsTs").mean_dice
    return [full, dice_of(library, data, folder / "from-sparse")]


def one_atlas(given, name, choice):
    """Dice from one atlas: alone, and with the other atlases' scans as unlabelled ones."""
    data, folder = given.data / name, given.cache / "hand_work" / name / f"one-atlas-{choice}"
    scans = scans_in(data / "imagesTr")
    dataset = subset(data, [scans.pop(choice * len(scans) // ATLAS_CHOICES)], folder / "dataset")
    return [
        dice_of(atlasweave.build(dataset, folder / "library", unlabelled=more), data, folder / kind)
        for kind, more in (("alone", None), ("unlabelled", scans))
    ]


def self_training(given, name):
    folder = given.cache / "hand_work" / name
    rows = [
        cached(folder / f"one-atlas-{choice}.json", partial(one_atlas, given, name, choice))
        for choice in range(ATLAS_CHOICES)
    ]
    return np.mean(rows, axis=0).tolist()


def adding(given, name):
    """Five more atlases, by `add` and by a fresh `build`."""
    data, folder = given.data / name, given.cache / "hand_work" / name / "add"
    shutil.rmtree(folder, ignore_errors=True)
    library, results = segmented(given, name)
    more = scans_in(data / "imagesExtra")[:ADDED]
    subset(data, more, folder / "more", "Extra")
    subset(data, more, subset(data, scans_in(data / "imagesTr"), folder / "all"), "Extra")
    shutil.copytree(library, folder / "added")
    added = run("add", folder / "added", folder / "more/imagesTr", folder / "more/labelsTr", "-q")
    fresh = run("build", folder / "all", "-o", folder / "fresh", "-q")
    dice = (dice_of(folder / kind, data, folder / f"from-{kind}") for kind in ("added", "fresh"))
    before = atlasweave.evaluate(results, data / "labelsTs").mean_dice
    return [before, *dice, added["cpu_s"], fresh["cpu_s"]]


PARTS = {
    "sparse": (
        "Dice on the test scans",
        ["All slices", "Every fifth slice"],
        sparse_library,
        ["abdomen", "hippocampus"],
    ),
    "unlabelled": (
        "Dice on the test scans from one atlas",
        ["Alone", "With unlabelled scans"],
        self_training,
        ["abdomen", "cardiac", "hippocampus"],
    ),
    "add": (
        f"{ADDED} more atlases",
        ["Dice before", "After `add`", "After `build`", "`add`, CPU s", "`build`, CPU s"],
        adding,
        ["hippocampus"],
    ),
}

if __name__ == "__main__":
    print_parts(__doc__, PARTS)
