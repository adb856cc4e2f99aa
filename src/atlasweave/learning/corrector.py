"""The corrector: it learns where label fusion goes wrong, and moves the boundaries."""

from collections.abc import Collection

import numpy as np

from atlasweave.image.soft_labels import Region, SoftLabels
from atlasweave.learning.features import Evidence, Scene
from atlasweave.learning.network import Examples, Network
from atlasweave.runtime.threads import chunks, thread_map

_VOXELS_AT_ONCE = 8192
_NEGLIGIBLE = 0.01


def correct(scene: Scene, network: Network) -> SoftLabels:
    """New probabilities for every structure that the scene believes in."""

    def revise(index: int) -> Region | None:
        evidence = Evidence(scene, index)
        values = (evidence.probability > 0.5).astype(np.float32)
        for rows in chunks(len(evidence.voxels), _VOXELS_AT_ONCE):
            answers = network.predict(evidence.features(rows), index)
            values[tuple(evidence.voxels[rows].T)] = np.where(answers > _NEGLIGIBLE, answers, 0)
        return Region(evidence.box, values).trimmed()

    largest_first = sorted(
        scene.current.regions, key=lambda n: -scene.current.regions[n].values.size
    )
    revised = dict(zip(largest_first, thread_map(revise, largest_first), strict=True))
    return centred(
        SoftLabels(scene.scan.grid, {n: own for n, own in sorted(revised.items()) if own})
    )


def centred(belief: SoftLabels) -> SoftLabels:
    """With each structure `centred_for_dice`."""
    shifted = thread_map(
        lambda own: Region(own.box, centred_for_dice(own.values)), belief.regions.values()
    )
    return SoftLabels(belief.grid, dict(zip(belief.regions, shifted, strict=True))).capped()


def centred_for_dice(probabilities: np.ndarray) -> np.ndarray:
    """Shift all odds, so that the voxels above one half give the best expected Dice.

    A voxel is worth including if its probability is over half of that Dice. A structure with no
    likely voxel is probably absent, and stays as it is.
    """
    ranked = np.sort(probabilities[probabilities > 0])[::-1]
    if ranked[0] <= 0.5:
        return probabilities
    overlaps = np.cumsum(ranked, dtype=float)
    threshold = float((overlaps / (np.arange(1, len(ranked) + 1) + overlaps[-1])).max())
    raised = probabilities * np.float32(1 / threshold - 1)
    return raised / (raised + (1 - probabilities))


def examples_from(
    scene: Scene, truth: SoftLabels, known: Collection[int], *, count: int, seed: int
) -> list[Examples]:
    """About `count` examples, of the structures that the truth's maker labelled."""
    indices = [index for index in scene.current.regions if index in known]
    # Large structures get more examples, but far from in proportion.
    shares = np.array([scene.current.regions[index].values.sum() for index in indices]) ** 0.25

    def draw(place: int) -> Examples:
        index = indices[place]
        evidence = Evidence(scene, index)
        total, random = len(evidence.voxels), np.random.default_rng([seed, index])
        wanted = min(int(count * shares[place] / shares.sum()) + 1, total)
        rows = np.sort(random.choice(total, wanted, replace=False))
        answers = np.zeros(wanted, np.float32)
        if region := truth.regions.get(index):
            answers = region.within(evidence.box)[tuple(evidence.voxels[rows].T)]
        return Examples(evidence.features(rows), np.full(wanted, index, np.uint16), answers)

    return thread_map(draw, range(len(indices)))
