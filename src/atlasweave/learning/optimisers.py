"""Steps of gradient descent, which change parameters in place."""

import numpy as np

from atlasweave.runtime.kernels import kernel

_MOMENTUM = np.float32(0.9)
_WEAKEST_DIRECTION = 1e-4


@kernel
def adam(
    values: np.ndarray,
    gradient: np.ndarray,
    moments: np.ndarray,
    learning_rate: float,
) -> None:
    """On flat arrays. `moments` has two rows."""
    step = np.float32(learning_rate)
    for n in range(len(values)):
        # The tiny terms keep idle units' numbers from going denormal, which is slow.
        slope = gradient[n] + np.float32(1e-15)
        mean = moments[0, n] + np.float32(0.1) * (slope - moments[0, n])
        square = moments[1, n] + np.float32(0.01) * (slope * slope - moments[1, n])
        moments[0, n], moments[1, n] = mean, square
        values[n] -= step * mean / (np.sqrt(square) + np.float32(1e-8))


def muon(
    weights: np.ndarray,
    gradient: np.ndarray,
    momentum: np.ndarray,
    learning_rate: float,
    decay: float,
) -> None:
    """Momentum that steps equally far along all of its singular directions.

    Each array is taken as a matrix with a column for each place along the first one's last axis.
    """
    matrix, gradient, momentum = (
        a.reshape(-1, weights.shape[-1]) for a in (weights, gradient, momentum)
    )
    momentum *= _MOMENTUM
    momentum += gradient + np.float32(1e-15)
    matrix *= np.float32(1 - learning_rate * decay)
    matrix -= np.float32(learning_rate) * orthogonalised(gradient + _MOMENTUM * momentum)


def orthogonalised(matrix: np.ndarray) -> np.ndarray:
    """With singular values of 1, except for those that are next to nothing."""
    if matrix.shape[0] < matrix.shape[1]:
        return orthogonalised(matrix.T).T
    squares, directions = np.linalg.eigh(matrix.T @ matrix)
    gains = (np.abs(squares) + np.float32(_WEAKEST_DIRECTION * squares[-1] + 1e-20)) ** -0.5
    return matrix @ (directions * gains @ directions.T)
