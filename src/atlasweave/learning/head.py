"""Where the U-Net meets labels: the vote going in, probabilities coming out, and the loss.

Arrays have a row for each voxel. Logits have a column for each label that is considered, then
unused ones, and last one that tells how far to trust the vote at that voxel.
"""

import numpy as np

from atlasweave.learning.shares import WHOLE, insert
from atlasweave.runtime.kernels import inlined, kernel
from atlasweave.runtime.lanes import (
    LANES,
    Lanes,
    largest,
    load,
    multiply_add,
    repeated,
    store,
    total,
)

EVIDENCE = np.log1p(np.arange(WHOLE + 1) / WHOLE / 0.02).astype(np.float32) / 2
"""What each share of the vote adds to a logit, at the usual trust."""
DICE_SLACK_VOXELS = 100
_SHARE = np.float32(1 / WHOLE)
_NEGLIGIBLE = 0.02
_LEAST_LOGIT = np.float32(-20)


@kernel
def embed(values: np.ndarray, labels: np.ndarray, amounts: np.ndarray, table: np.ndarray) -> None:
    """Add the table's rows of 16, weighted by the vote, and rectify."""
    for voxel in range(len(values)):
        sums = load(values, voxel * LANES)
        for rank in range(labels.shape[1]):
            share = repeated(amounts[voxel, rank] * _SHARE)
            sums = multiply_add(share, load(table, labels[voxel, rank] * LANES), sums)
        store(values, voxel * LANES, max(sums, repeated(np.float32(0))))


@kernel
def embedding_gradient(
    upstream: np.ndarray, labels: np.ndarray, amounts: np.ndarray, table: np.ndarray
) -> None:
    """Add it to the table."""
    for voxel in range(len(upstream)):
        for rank in range(labels.shape[1]):
            if not amounts[voxel, rank]:
                break
            share, at = repeated(amounts[voxel, rank] * _SHARE), labels[voxel, rank] * LANES
            store(table, at, multiply_add(share, load(upstream, voxel * LANES), load(table, at)))


@inlined
def _exponential(values: Lanes) -> Lanes:
    """Of values from -20 to 0: a Taylor series of a 32nd of them, squared five times."""
    small, one = values * repeated(np.float32(1 / 32)), repeated(np.float32(1))
    result = multiply_add(small, repeated(np.float32(1 / 6)), repeated(np.float32(0.5)))
    result = multiply_add(small, multiply_add(small, result, one), one)
    for _ in range(5):
        result = result * result
    return result


@kernel
def softmax(
    logits: np.ndarray,
    offsets: np.ndarray,
    labels: np.ndarray,
    amounts: np.ndarray,
    columns: np.ndarray,
) -> None:
    """In place, with the vote's evidence. `columns` gives each label's."""
    width = logits.shape[1]
    for voxel in range(len(logits)):
        trust = np.float32(1) + logits[voxel, width - 1]
        for rank in range(labels.shape[1]):
            logits[voxel, columns[labels[voxel, rank]]] += trust * EVIDENCE[amounts[voxel, rank]]
    for row in range(0, logits.size, width):
        peaks = repeated(np.float32(-np.inf))
        for at in range(0, width, LANES):
            peaks = max(peaks, load(logits, row + at) + load(offsets, at))
        peaks = repeated(largest(peaks))
        for at in range(0, width, LANES):
            relative = load(logits, row + at) + load(offsets, at) - peaks
            store(logits, row + at, max(relative, repeated(_LEAST_LOGIT)))
    for at in range(0, logits.size, LANES):
        store(logits, at, _exponential(load(logits, at)))
    for row in range(0, logits.size, width):
        sums = repeated(np.float32(0))
        for at in range(row, row + width, LANES):
            sums = sums + load(logits, at)
        scale = repeated(np.float32(1) / total(sums))
        for at in range(row, row + width, LANES):
            store(logits, at, load(logits, at) * scale)


@kernel
def trust_gradient(
    upstream: np.ndarray, labels: np.ndarray, amounts: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Fill the last column of a gradient by the logits. Gives the gradient by the offsets."""
    width = upstream.shape[1]
    sums = np.zeros(width, np.float32)
    for voxel in range(len(upstream)):
        for at in range(0, width, LANES):
            store(sums, at, load(sums, at) + load(upstream, voxel * width + at))
        slope = np.float32(0)
        for rank in range(labels.shape[1]):
            slope += upstream[voxel, columns[labels[voxel, rank]]] * EVIDENCE[amounts[voxel, rank]]
        upstream[voxel, width - 1] = slope
    return sums


@kernel
def keep_likeliest(
    probabilities: np.ndarray,
    indices: np.ndarray,
    vote_amounts: np.ndarray,
    labels: np.ndarray,
    amounts: np.ndarray,
) -> None:
    """Fill empty shares, except outside the scan, where the vote has none either."""
    for voxel in range(len(probabilities)):
        if not vote_amounts[voxel, 0]:
            continue
        if probabilities[voxel, 0] > 1 - _NEGLIGIBLE:
            amounts[voxel, 0] = WHOLE
            continue
        for column in range(len(indices)):
            if probabilities[voxel, column] > _NEGLIGIBLE:
                insert(labels[voxel], amounts[voxel], indices[column], probabilities[voxel, column])


@kernel
def loss_gradient(
    probabilities: np.ndarray,
    labels: np.ndarray,
    amounts: np.ndarray,
    columns: np.ndarray,
    unlabelled: np.ndarray,
    dice_weight: float,
) -> None:
    """In place, by the logits, of the mean cross-entropy less each structure's soft Dice.

    A voxel counts by the sum of its true shares. `unlabelled` is 1 in the columns that the truth's
    background does not tell apart: its own, and those of structures that were never labelled.
    """
    count, width = probabilities.shape
    weights, backgrounds = np.zeros(count, np.float32), np.zeros(count, np.float32)
    sizes, overlaps = np.zeros(width, np.float32), np.zeros(width, np.float32)
    true_sizes = np.full(width, DICE_SLACK_VOXELS, np.float32)
    for voxel in range(count):
        for rank in range(labels.shape[1]):
            if not amounts[voxel, rank]:
                break
            column, share = columns[labels[voxel, rank]], amounts[voxel, rank] * _SHARE
            weights[voxel] += share
            if column:
                true_sizes[column] += share
                overlaps[column] += share * probabilities[voxel, column]
            else:
                backgrounds[voxel] = share
        for at in range(0, width, LANES):
            given = load(probabilities, voxel * width + at)
            store(sizes, at, multiply_add(repeated(weights[voxel]), given, load(sizes, at)))
    rewards, penalties = np.empty(width, np.float32), np.empty(width, np.float32)
    for column in range(width):
        size = sizes[column] + true_sizes[column]
        rewards[column] = 2 * dice_weight * (1 - unlabelled[column]) / size
        penalties[column] = rewards[column] * overlaps[column] / size
    each, pulls = np.float32(1 / count), np.empty(labels.shape[1], np.float32)
    for voxel in range(count):
        row, weight = voxel * width, weights[voxel]
        costs = lumped = repeated(np.float32(0))
        for at in range(0, width, LANES):
            costs = multiply_add(load(probabilities, row + at), load(penalties, at), costs)
            lumped = multiply_add(load(probabilities, row + at), load(unlabelled, at), lumped)
        common = weight * (each - total(costs))
        for rank in range(labels.shape[1]):
            column, share = columns[labels[voxel, rank]], amounts[voxel, rank] * _SHARE
            reward = share * rewards[column] * probabilities[voxel, column]
            pulls[rank] = reward + share * each * (column > 0)
            common += reward
        to_background = repeated(-backgrounds[voxel] * each / total(lumped))
        for at in range(0, width, LANES):
            slopes = multiply_add(repeated(weight), load(penalties, at), repeated(common))
            slopes = multiply_add(to_background, load(unlabelled, at), slopes)
            store(probabilities, row + at, slopes * load(probabilities, row + at))
        for rank in range(labels.shape[1]):
            probabilities[voxel, columns[labels[voxel, rank]]] -= pulls[rank]
