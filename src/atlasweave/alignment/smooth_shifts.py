"""From each cell's cost of each shift to one smooth field of shifts.

Cells pass min-sum messages along each axis in turn, so every cell hears from all the others.
"""

import numpy as np

from atlasweave.image.offsets import cube_offsets
from atlasweave.runtime.kernels import inlined, kernel

_JUMPS = np.array([-2, -1, 1, 2])
"""How many steps the shifts of neighbouring cells may differ by, along each axis."""
_LANES = 32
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
    barred = np.pad(barred, ((0, 0), (0, 0), (0, -sides.prod() % _LANES)))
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
    message = np.zeros(prices.shape[2] + 4 * strides[0], np.float32)
    first, second = np.zeros_like(message), np.zeros_like(message)
    forward = np.zeros((length, count), np.float32)
    for outer in range(chains.shape[0]):
        for inner in range(chains.shape[2]):
            for turn in range(2 * length):
                cell = np.uint64(turn if turn < length else 2 * length - 1 - turn)
                if turn % length == 0:
                    message[:] = 0
                unshifted = message[margin + np.uint64(count // 2)]
                if turn < length:
                    for n in range(np.uint64(count)):
                        forward[cell, n] = heard = message[margin + n] - unshifted
                        first[margin + n] = heard + chains[outer, cell, inner, n]
                else:
                    for n in range(np.uint64(count)):
                        total = message[margin + n] - unshifted + chains[outer, cell, inner, n]
                        first[margin + n] = total
                        chains[outer, cell, inner, n] = total + forward[cell, n]
                _relax(first, prices, strides, np.intp(0), second)
                _relax(second, prices, strides, np.intp(1), first)
                _relax(first, prices, strides, np.intp(2), message)


@kernel
def _relax(
    costs: np.ndarray, prices: np.ndarray, strides: np.ndarray, axis: int, result: np.ndarray
) -> None:
    """The least that each shift costs if a neighbour may jump to it along one axis."""
    margin, one, own = np.uint64(2 * strides[0]), np.uint64(strides[axis]), np.uint64(axis)
    for n in range(np.uint64(prices.shape[2])):
        at = margin + n
        near = _less(costs[at - one] + prices[own, 1, n], costs[at + one] + prices[own, 2, n])
        far = _less(
            costs[at - one - one] + prices[own, 0, n], costs[at + one + one] + prices[own, 3, n]
        )
        result[at] = _less(_less(near, far), costs[at])


@inlined
def _less(first: np.float32, second: np.float32) -> np.float32:
    return first if first < second else second  # unlike min, this is one instruction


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
