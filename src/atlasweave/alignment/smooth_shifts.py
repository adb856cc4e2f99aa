"""From each cell's cost of each shift to one smooth field of shifts.

Cells pass min-sum messages along each axis in turn, so every cell hears from all the others.
"""

import numpy as np

from atlasweave.image.offsets import cube_offsets
from atlasweave.runtime.kernels import kernel

_JUMPS = np.array([-2, -1, 1, 2])
"""How many steps the shifts of neighbouring cells may differ by, along each axis."""
_NEVER = np.float32(1e20)


def smooth_shifts(costs: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Each cell's best shift, in fractions of a step, from costs by cell and shift (6 axes).

    Neighbours along axis `a` whose shifts differ by `n` steps along axis `b` pay
    `penalties[a, b] * n ** 2`. The costs are overwritten.
    """
    cells, sides = costs.shape[:3], np.array(costs.shape[3:])
    strides = np.array([sides[1] * sides[2], sides[2], 1])
    landings = cube_offsets(sides // 2).T[:, None] + _JUMPS[:, None]
    barred = np.where(np.abs(landings) > (sides // 2)[:, None, None], _NEVER, 0)
    for axis in (2, 1, 0):
        prices = barred + (penalties[axis][:, None] * _JUMPS**2)[..., None]
        chains = costs.reshape(int(np.prod(cells[:axis])), cells[axis], -1, sides.prod())
        _pass_messages(chains, np.ascontiguousarray(prices, np.float32), strides)
    return _cheapest(costs.reshape(-1, sides.prod()), sides, strides).reshape(*cells, 3)


@kernel
def _pass_messages(chains: np.ndarray, prices: np.ndarray, strides: np.ndarray) -> None:
    """Replace costs by min-marginals along axis 1, up to a constant for each cell."""
    _, length, _, count = chains.shape
    margin = np.uint64(2 * strides[0])
    buffers = np.zeros((4, count + 4 * strides[0]), np.float32)
    forward = np.zeros((length, count), np.float32)
    backward = np.zeros(count, np.float32)
    for outer in range(chains.shape[0]):
        for inner in range(chains.shape[2]):
            for cell in range(length - 1):
                for n in range(count):
                    total = forward[cell, n] + chains[outer, cell, inner, n]
                    buffers[0, margin + np.uint64(n)] = total
                _relax(buffers, prices, strides, forward[cell + 1])
            backward[:] = 0
            for cell in range(length - 1, -1, -1):
                for n in range(count):
                    total = backward[n] + chains[outer, np.uint64(cell), inner, n]
                    buffers[0, margin + np.uint64(n)] = total
                    chains[outer, np.uint64(cell), inner, n] = total + forward[np.uint64(cell), n]
                _relax(buffers, prices, strides, backward)


@kernel
def _relax(
    buffers: np.ndarray, prices: np.ndarray, strides: np.ndarray, message: np.ndarray
) -> None:
    """The least that each shift of a neighbour can cost, given the costs in `buffers[0]`."""
    margin = np.uint64(2 * strides[0])
    for axis in range(3):
        one = np.uint64(strides[axis])
        for n in range(len(message)):
            at = margin + np.uint64(n)
            best = buffers[axis, at]
            other = buffers[axis, at - one - one] + prices[axis, 0, n]
            best = other if other < best else best
            other = buffers[axis, at - one] + prices[axis, 1, n]
            best = other if other < best else best
            other = buffers[axis, at + one] + prices[axis, 2, n]
            best = other if other < best else best
            other = buffers[axis, at + one + one] + prices[axis, 3, n]
            buffers[axis + 1, at] = other if other < best else best
    unshifted = buffers[3, margin + np.uint64(len(message) // 2)]
    for n in range(len(message)):
        message[n] = buffers[3, margin + np.uint64(n)] - unshifted


@kernel
def _cheapest(costs: np.ndarray, sides: np.ndarray, strides: np.ndarray) -> np.ndarray:
    shifts = np.empty((len(costs), 3), np.float32)
    for cell in range(len(costs)):
        best = costs.shape[1] // 2
        least = costs[cell, best]
        for n in range(costs.shape[1]):
            if costs[cell, n] < least:
                best, least = n, costs[cell, n]
        for axis in range(3):
            stride, side = strides[axis], sides[axis]
            place = best // stride % side
            shifts[cell, axis] = place - side // 2
            if 0 < place < side - 1:  # the vertex of a parabola through three costs
                before, after = (
                    costs[cell, best - stride] - least,
                    costs[cell, best + stride] - least,
                )
                shifts[cell, axis] += (before - after) / (2 * (before + after) + 1e-6)
    return shifts
