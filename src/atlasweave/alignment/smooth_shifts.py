"""From each cell's cost of each shift to one smooth field of shifts.

Cells pass min-sum messages along each axis in turn, so every cell hears from all the others. Each
lane works on one chain of cells.
"""

import numpy as np

from atlasweave.runtime.kernels import inlined, kernel
from atlasweave.runtime.lanes import LANES, RUN, gather, load, repeated, scatter, store, where_less

_Sides = tuple[int, int, int]


def smooth_shifts(costs: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Each cell's best shift, in fractions of a step, from costs by cell and shift (6 axes).

    Neighbours along axis `a` whose shifts differ by `n` steps along axis `b` pay
    `penalties[a, b] * n ** 2`, and may differ by two steps at most. Each axis must have at least
    three shifts. The costs are overwritten.
    """
    return _smooth(costs.reshape(-1), costs.shape[:3], costs.shape[3:], penalties.astype("f4"))


@kernel
def _smooth(costs: np.ndarray, cells: _Sides, sides: _Sides, penalties: np.ndarray) -> np.ndarray:
    count, total = sides[0] * sides[1] * sides[2], cells[0] * cells[1] * cells[2]
    shifts = np.empty((total, 3), np.float32)
    chains = np.empty((max(cells), count * LANES), np.float32)
    scratch = np.empty((max(cells) + 3, count * LANES), np.float32)
    firsts, starts = np.empty(LANES, np.intp), np.empty(LANES, np.intp)
    stride = 1
    for axis in (2, 1, 0):
        length = cells[axis]
        for group in range(0, total // length, LANES):
            for lane in range(LANES):
                chain = min(group + lane, total // length - 1)  # spare lanes repeat the last
                firsts[lane] = chain // stride * stride * length + chain % stride
                starts[lane] = firsts[lane] * count
            for cell in range(length):
                for run in range(0, count, RUN):
                    n = min(run, count - RUN)
                    at = cell * stride * count + n
                    gather(costs, starts, at, chains, (cell * count + n) * LANES)
            _pass_messages(chains, length, sides, penalties[axis], scratch)
            if axis == 0:
                _choose(chains, length, sides, firsts, stride, shifts)
                continue
            for cell in range(length):
                for run in range(0, count, RUN):
                    n = min(run, count - RUN)
                    at = cell * stride * count + n
                    scatter(costs, starts, at, chains, (cell * count + n) * LANES)
        stride *= length
    return shifts.reshape(*cells, 3)


@kernel
def _pass_messages(
    chains: np.ndarray, length: int, sides: _Sides, penalties: np.ndarray, scratch: np.ndarray
) -> None:
    """Replace costs by min-marginals along the chains, up to a constant for each cell."""
    size = chains.shape[1]
    message, first, second = length * size, (length + 1) * size, (length + 2) * size
    for turn in range(2 * length):
        cell = (turn if turn < length else 2 * length - 1 - turn) * size
        if turn % length == 0:
            scratch[length] = 0
        unshifted = load(scratch, message + size // LANES // 2 * LANES)
        for n in range(0, size, LANES):
            heard = load(scratch, message + n) - unshifted
            cost = heard + load(chains, cell + n)
            store(scratch, first + n, cost)
            if turn < length:
                store(scratch, cell + n, heard)
            else:
                store(chains, cell + n, cost + load(scratch, cell + n))
        _relax(scratch, first, second, sides[0], size // sides[0], penalties[0])
        _relax(scratch, second, first, sides[1], sides[2] * LANES, penalties[1])
        _relax(scratch, first, message, sides[2], LANES, penalties[2])


@inlined
def _relax(rows: np.ndarray, source: int, target: int, side: int, step: int, price: float) -> None:
    """The least that each shift costs if a neighbour may jump to it along one axis."""
    near, far = repeated(price), repeated(4 * price)
    block = 0
    while block < rows.shape[1]:
        for at in range(block, block + step, LANES):
            # Past the ends, the end itself stands in: it is never cheaper that way.
            a = b = c = load(rows, source + at)
            d = load(rows, source + at + step)
            for n in range(side):
                e = load(rows, source + at + min(n + 2, side - 1) * step)
                store(rows, target + at + n * step, min(c, min(min(b, d) + near, min(a, e) + far)))
                a, b, c, d = b, c, d, e
        block += side * step


@kernel
def _choose(
    chains: np.ndarray,
    length: int,
    sides: _Sides,
    firsts: np.ndarray,
    stride: int,
    shifts: np.ndarray,
) -> None:
    count, winners = chains.shape[1] // LANES, np.empty(LANES, np.float32)
    steps = (sides[1] * sides[2] * LANES, sides[2] * LANES, LANES)
    places = [(i, j, k) for i, j, k in np.ndindex(sides)]
    for cell in range(length):
        best, least = repeated(count // 2), load(chains, (cell * count + count // 2) * LANES)
        for n in range(count):
            cost = load(chains, (cell * count + n) * LANES)
            best, least = where_less(cost, least, repeated(n), best), min(cost, least)
        store(winners, 0, best)
        for lane in range(LANES):
            winner = int(winners[lane])
            at, row = winner * LANES + lane, firsts[lane] + cell * stride
            for axis in range(3):
                place = places[winner][axis]
                shifts[row, axis] = place - sides[axis] // 2
                if 0 < place < sides[axis] - 1:  # the vertex of a parabola through three costs
                    before = chains[cell, at - steps[axis]] - chains[cell, at]
                    after = chains[cell, at + steps[axis]] - chains[cell, at]
                    shifts[row, axis] += (before - after) / (2 * (before + after) + 1e-6)
