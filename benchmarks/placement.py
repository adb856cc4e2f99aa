"""How often `auto` misplaces a scan in hard cases, with and without its multi-start selection.

It uses the atlases alone: each is cut to one half of its labels, or labelled from very few others.
A scan is misplaced if the vote of three atlases has a pooled Dice under 0.5.
"""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
from common import arguments, print_table

from atlasweave.image.grid import bounding_box
from atlasweave.image.target import Target
from atlasweave.localisation import locate
from atlasweave.methods.auto import AutoOptions
from atlasweave.methods.auto.voting import vote_on
from atlasweave.runtime.threads import thread_map, use_threads
from atlasweave.workflows.build import assemble, opened_dataset, store_cases

CASES = ["Whole scans", "First half of the slices", "Second half", "Libraries of 1 and 3"]
"""Slices are in the canonical order: from the feet for CT, and from the base for these hearts."""


def is_misplaced(library, atlas, half):
    scan, truth = atlas.scan(), atlas.labels()
    if half is not None:
        span = bounding_box(truth.voxels)[0]
        ends = 0, (span.start + span.stop) // 2, scan.grid.shape[0]
        box = slice(*ends[half : half + 2]), *scan.grid.whole[1:]
        scan, truth = scan.crop(box), truth.crop(box)
    labelling = vote_on(
        library, Target(scan, atlas.orientation), AutoOptions(atlases=3, patches=False)
    )
    if labelling is None:
        return True
    probabilities = labelling.vote.turned(labelling.order.inverse)
    found, true = probabilities.resampled(truth.grid).labels().voxels, truth.voxels
    return 4 * np.sum((found == true) & (true > 0)) < np.sum(found > 0) + np.sum(true > 0)


def figures(dataset, folder):
    library = assemble(*store_cases(opened_dataset(dataset), folder), learned=False)
    atlases = library.atlases

    def among(atlas, places):
        return replace(library, atlases=tuple(atlases[n % len(atlases)] for n in places)), atlas

    whole = [among(atlas, range(n + 1, n + len(atlases))) for n, atlas in enumerate(atlases)]
    few = [
        among(atlas, np.add(n, by)) for n, atlas in enumerate(atlases) for by in ([7], [3, 9, 14])
    ]
    for pairs, half in (whole, None), (whole, 0), (whole, 1), (few, None):
        tasks = [(*pair, half) for pair in pairs]
        with patch.object(locate, "_MOST_CONTENDERS", 1):
            without = sum(thread_map(lambda task: is_misplaced(*task), tasks))
        misplaced = sum(thread_map(lambda task: is_misplaced(*task), tasks))
        yield f"{misplaced} of {len(tasks)} ({without})"


if __name__ == "__main__":
    given = arguments(__doc__, parts=["hippocampus", "cardiac", "abdomen"])
    with use_threads(None):
        columns = [list(figures(given.data / n, given.cache / "ablation" / n)) for n in given.parts]
    title = "Misplaced scans (and without multi-start selection)"
    print_table(title, ["", *given.parts], zip(CASES, *columns, strict=True))
