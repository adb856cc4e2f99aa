"""Growing one tree, for classes or for coordinates."""

from typing import NamedTuple

import numpy as np

from atlasweave.runtime.kernels import inlined, kernel

FEATURE, THRESHOLD, LEFT = range(3)
"""A node's columns. The right child follows the left one, and a leaf is its own left child."""

POSE, FIRST, LAST, GAIN, VIEW_SIZE = 0, 9, 12, 15, 16
"""A view's columns: a matrix from offsets in mm to voxels, the box in sight, and a contrast."""

_POINT = VIEW_SIZE
_RUN = 8
_ABOVE_ANY_RESPONSE = 2**15


class TrainingVoxels(NamedTuple):
    """Training voxels in order of class. Example `n` is seen through view `n % len(views)`.

    A lone view is the image as it is, without noise.
    """

    means: np.ndarray
    features: np.ndarray
    views: np.ndarray
    noise: np.ndarray
    points: np.ndarray
    classes: np.ndarray
    coordinates: np.ndarray
    """What a regression tree predicts. Empty for classification."""


class Limits(NamedTuple):
    """The fields of `ForestSettings` that bound one tree."""

    depth: int
    leaf_size: int
    candidates: int
    thresholds: int
    scored: int


@kernel
def grow_tree(examples: TrainingVoxels, limits: Limits, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the nodes, and the leaf of each example."""
    total = len(examples.points)
    regression = len(examples.coordinates) > 0
    capacity = min(limits.scored, total)
    order, spare = np.arange(total), np.empty(total, np.int64)
    leaves = np.empty(total, np.int32)
    nodes = np.empty((2 * total, 3), np.int32)
    pending = np.empty((limits.depth + 2, 4), np.int64)
    chosen, classes = np.empty(capacity, np.int64), np.empty(capacity, np.uint32)
    batch = np.empty((VIEW_SIZE + 3, capacity), np.float32)
    addresses, responses = np.empty((2, capacity), np.uint32), np.empty(capacity, np.int32)
    bins, by_bin = np.empty(capacity, np.uint32), np.empty(capacity, np.uint32)
    sizes, moved = np.empty(capacity, np.uint32), np.empty(capacity, np.uint32)
    ends, merits = np.empty(limits.thresholds + 1, np.uint32), np.empty(capacity + 1)
    sums = np.empty((limits.thresholds + 1, 3))
    n_log_n = np.zeros(capacity + 2)
    for n in range(1, capacity + 2):
        n_log_n[n] = n * np.log(n)
    growth = np.empty(capacity + 1)
    for n in range(capacity + 1):
        growth[n] = n_log_n[n + 1] - n_log_n[n]
    state, node_count, waiting = np.uint64(seed), 1, 1
    pending[0, 0], pending[0, 1], pending[0, 2], pending[0, 3] = 0, 0, total, 0

    while waiting:
        waiting -= 1
        node, start, stop = pending[waiting, 0], pending[waiting, 1], pending[waiting, 2]
        depth, size = pending[waiting, 3], stop - start
        mixed = regression or examples.classes[order[start]] != examples.classes[order[stop - 1]]
        best_gain, best_feature, best_threshold, best_noise = 1e-6, -1, 0, 0
        if mixed and depth < limits.depth and size >= 2 * limits.leaf_size:
            # Runs of neighbours share a class. Single draws from thousands of classes would not,
            # and then every balanced split scores alike.
            count, class_count, first = min(size, capacity), 0, 0
            for n in range(count):
                if n % _RUN == 0:
                    first, slack = n * size // count, min(_RUN, count - n) * (size - count) // count
                    state, shift = _draw(state, slack + 1)
                    first += start + shift
                chosen[n] = order[first + n % _RUN]
                if n == 0 or examples.classes[chosen[n]] != examples.classes[chosen[n - 1]]:
                    sizes[class_count] = 0
                    class_count += 1
                classes[n] = class_count - 1
                sizes[class_count - 1] += 1
            _load(examples, chosen, count, batch)
            least = (limits.leaf_size * count + size - 1) // size
            for _ in range(limits.candidates):
                state, feature = _draw(state, len(examples.features))
                state, noise = _draw(state, len(examples.noise) - capacity)
                _respond(examples, feature, noise, batch, count, addresses, responses)
                low, width = _bin(responses, count, bins, ends)
                if regression:
                    _squared_errors(examples.coordinates, chosen, count, bins, ends, sums, merits)
                else:
                    moved[:class_count] = 0
                    _entropies(classes, sizes, count, bins, ends, growth, moved, by_bin, merits)
                for cut in range(limits.thresholds):
                    left = np.int64(ends[cut])
                    if left < least or count - left < least:
                        continue
                    gain = merits[left]
                    if not regression:
                        gain += n_log_n[count] - n_log_n[left] - n_log_n[count - left]
                    if gain > best_gain:
                        best_gain, best_feature, best_noise = gain, feature, noise
                        best_threshold = low + ((cut + 1) * width + len(ends) - 1) // len(ends)

        middle, right = start, 0
        if best_feature >= 0:
            for first in range(start, stop, capacity):
                count = min(capacity, stop - first)
                if size > capacity:
                    for n in range(count):
                        chosen[n] = order[first + n]
                    _load(examples, chosen, count, batch)
                _respond(examples, best_feature, best_noise, batch, count, addresses, responses)
                for n in range(count):
                    order[middle] = spare[right] = chosen[n]
                    middle += responses[n] < best_threshold
                    right += responses[n] >= best_threshold
            for n in range(right):
                order[middle + n] = spare[n]
        if not start < middle < stop:
            nodes[node, FEATURE], nodes[node, THRESHOLD] = 0, _ABOVE_ANY_RESPONSE
            nodes[node, LEFT] = node
            for n in range(start, stop):
                leaves[order[n]] = node
            continue
        nodes[node, FEATURE], nodes[node, THRESHOLD] = best_feature, best_threshold
        nodes[node, LEFT] = node_count
        for side in range(2):
            pending[waiting, 0], pending[waiting, 3] = node_count + side, depth + 1
            pending[waiting, 1], pending[waiting, 2] = (middle, stop) if side else (start, middle)
            waiting += 1
        node_count += 2
    return nodes[:node_count].copy(), leaves


@inlined
def _draw(state: np.uint64, bound: int) -> tuple[np.uint64, np.int64]:
    """Knuth's 64-bit congruential generator: its next state, and a number below `bound`."""
    state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return state, np.int64(((state >> np.uint64(32)) * np.uint64(bound)) >> np.uint64(32))


@kernel
def _load(examples: TrainingVoxels, chosen: np.ndarray, count: int, batch: np.ndarray) -> None:
    """Lay examples side by side, each with its position and, if they differ, its view."""
    views, points = examples.views, examples.points
    for n in range(count):
        example = np.uint32(chosen[n])
        for axis in range(3):
            batch[_POINT + axis, n] = np.float32(points[example, axis]) + np.float32(0.5)
        if len(views) == 1:
            continue
        view = example % np.uint32(len(views))
        for column in range(VIEW_SIZE):
            batch[column, n] = views[view, column]
        for axis in range(3):
            at = np.float32(points[example, axis])
            batch[FIRST + axis, n] = min(batch[FIRST + axis, n], at)
            batch[LAST + axis, n] = max(batch[LAST + axis, n], at)


@inlined
def _clamped(at: float, first: float, last: float) -> np.int32:
    above = np.float32(at) if at > np.float32(first) else np.float32(first)
    return np.int32(above if above < np.float32(last) else np.float32(last))


@inlined
def _probe(batch: np.ndarray, axis: int, n: int, a: float, b: float, c: float) -> np.int32:
    row = POSE + 3 * axis
    at = batch[_POINT + axis, n] + batch[row, n] * a + batch[row + 1, n] * b + batch[row + 2, n] * c
    return _clamped(at, batch[FIRST + axis, n], batch[LAST + axis, n])


@kernel
def _respond(
    examples: TrainingVoxels,
    feature: int,
    noise_at: int,
    batch: np.ndarray,
    count: int,
    addresses: np.ndarray,
    responses: np.ndarray,
) -> None:
    means, features, noise = examples.means, examples.features, examples.noise
    _, depth, height, width = means.shape
    plain = len(examples.views) == 1
    for side in range(2):
        box = np.int32(features[feature, side, 0])
        a, b, c = features[feature, side, 1], features[feature, side, 2], features[feature, side, 3]
        if plain:
            view = examples.views[0]
            a, b, c = a * view[POSE], b * view[POSE + 4], c * view[POSE + 8]
            for n in range(count):
                plane = box * depth + _clamped(batch[_POINT, n] + a, 0, depth - 1)
                row = plane * height + _clamped(batch[_POINT + 1, n] + b, 0, height - 1)
                addresses[side, n] = row * width + _clamped(batch[_POINT + 2, n] + c, 0, width - 1)
            continue
        for n in range(count):
            plane = box * depth + _probe(batch, 0, n, a, b, c)
            row = plane * height + _probe(batch, 1, n, a, b, c)
            addresses[side, n] = row * width + _probe(batch, 2, n, a, b, c)
    flat = means.reshape(-1)
    for n in range(count):
        responses[n] = np.int32(flat[addresses[0, n]]) - np.int32(flat[addresses[1, n]])
    for n in range(0 if plain else count):
        seen = np.float32(responses[n]) * batch[GAIN, n] + noise[np.uint64(noise_at + n)]
        responses[n] = np.int32(np.rint(seen))


@inlined
def _bin(responses: np.ndarray, count: int, bins: np.ndarray, ends: np.ndarray) -> tuple[int, int]:
    """Cut the responses' range evenly, and count each bin. Returns the range's start and width."""
    low = high = responses[0]
    for n in range(count):
        low, high = min(low, responses[n]), max(high, responses[n])
    width = high - low + 1
    scale = np.float32(len(ends)) / np.float32(width)
    for n in range(count):  # the small term keeps rounding from moving a response down a bin
        bins[n] = np.int32(np.float32(np.int32(responses[n] - low)) * scale + np.float32(1e-4))
    ends[:] = 0
    for n in range(count):
        ends[bins[n]] += 1
    return low, width


@inlined
def _entropies(
    classes: np.ndarray,
    sizes: np.ndarray,
    count: int,
    bins: np.ndarray,
    ends: np.ndarray,
    growth: np.ndarray,
    moved: np.ndarray,
    by_bin: np.ndarray,
    merits: np.ndarray,
) -> None:
    """Move examples left, bin by bin, and track the change in the sum of n log n over classes.

    This takes one pass however many classes there are. Bin sizes in `ends` become their ends.
    """
    start = np.uint32(0)
    for cut in range(len(ends)):
        ends[cut], start = start, np.uint32(start + ends[cut])
    for n in range(count):
        by_bin[ends[bins[n]]] = classes[n]
        ends[bins[n]] += 1
    change = 0.0
    for n in range(count):
        label = by_bin[n]
        left = moved[label]
        moved[label] = left + 1
        change += growth[left] - growth[np.uint32(sizes[label] - left - 1)]
        merits[np.uint64(n + 1)] = change


@kernel
def _squared_errors(
    coordinates: np.ndarray,
    chosen: np.ndarray,
    count: int,
    bins: np.ndarray,
    ends: np.ndarray,
    sums: np.ndarray,
    merits: np.ndarray,
) -> None:
    """The fall in squared error at the end of each bin. Bin sizes in `ends` become their ends."""
    sums[:] = 0
    for n in range(count):
        for axis in range(3):
            sums[bins[n], axis] += coordinates[np.uint64(chosen[n]), axis]
    for cut in range(1, len(ends)):
        ends[cut] += ends[cut - 1]
        for axis in range(3):
            sums[cut, axis] += sums[cut - 1, axis]
    for cut in range(len(ends) - 1):
        left, excess = float(ends[cut]), 0.0
        for axis in range(3):
            excess += (sums[cut, axis] - sums[len(ends) - 1, axis] * left / count) ** 2
        merits[ends[cut]] = excess * count / max(left * (count - left), 1.0)
