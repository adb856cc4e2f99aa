"""What little hand work achieves: atlases drawn on every fifth slice, and one atlas.

The drawing is simulated from the public labels.
"""

import shutil
from functools import partial

import numpy as np
from common import cached, print_parts, scans_in, segmented, write_sparse

import atlasweave

ATLAS_CHOICES = 3


def sparse_library(given, name):
    data, folder = given.data / name, given.cache / "hand_work" / name
    library = atlasweave.build(write_sparse(data, folder / "sparse"), folder / "library")
    atlasweave.segment(library, data / "imagesTs", folder / "from-sparse")
    results = segmented(given, name)[1], folder / "from-sparse"
    return [atlasweave.evaluate(each, data / "labelsTs").mean_dice for each in results]


def one_atlas(given, name, choice):
    """Dice from one atlas: alone, and with the other atlases' scans as unlabelled ones."""
    data, folder = given.data / name, given.cache / "hand_work" / name / f"one-atlas-{choice}"
    scans = scans_in(data / "imagesTr")
    scan = scans.pop(choice * len(scans) // ATLAS_CHOICES)
    dataset = folder / "dataset"
    for file in scan, data / "labelsTr" / scan.name, data / "dataset.json":
        (dataset / file.relative_to(data)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, dataset / file.relative_to(data))
    dice = []
    for kind, unlabelled in ("alone", None), ("unlabelled", scans):
        library = atlasweave.build(dataset, folder / kind / "library", unlabelled=unlabelled)
        atlasweave.segment(library, data / "imagesTs", folder / kind / "results")
        dice.append(atlasweave.evaluate(folder / kind / "results", data / "labelsTs").mean_dice)
    return dice


def self_training(given, name):
    folder = given.cache / "hand_work" / name
    rows = [
        cached(folder / f"one-atlas-{choice}.json", partial(one_atlas, given, name, choice))
        for choice in range(ATLAS_CHOICES)
    ]
    return np.mean(rows, axis=0).tolist()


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
}

if __name__ == "__main__":
    print_parts(__doc__, PARTS)
