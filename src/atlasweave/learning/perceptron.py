"""A multilayer perceptron that tells, from a voxel's features, whether it is in a structure."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from atlasweave.learning.optimisers import adam
from atlasweave.runtime.kernels import kernel
from atlasweave.runtime.threads import chunks

_HIDDEN = (80, 32)
_BATCH = 256
_EPOCHS = 3
_FEWEST_STEPS, _MOST_STEPS = 400, 5000
_RATE, _WARM_UP_STEPS = 3e-3, 100
# Neighbouring voxels are hardly independent examples, so both of these are strong.
_DECAY = 0.6
_NOISE = 0.12
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class Examples:
    """Rows of features, with the structure that each was made for and its target."""

    features: np.ndarray
    structures: np.ndarray
    targets: np.ndarray

    @classmethod
    def joined(cls, parts: list[Examples]) -> Examples:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True, eq=False)
class Perceptron:
    """Two hidden layers. Structures share the weights, and each has its own biases."""

    weights: tuple[np.ndarray, ...]
    biases: tuple[np.ndarray, ...]
    limits: np.ndarray
    """Each feature's range in training. Beyond it, the weights mean nothing."""

    def arrays(self) -> dict[str, np.ndarray]:
        kinds = {"weights": self.weights, "biases": self.biases}
        layers = {f"{kind}{n}": array for kind in kinds for n, array in enumerate(kinds[kind])}
        return layers | {"limits": self.limits}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Perceptron:
        weights = tuple(arrays[f"weights{n}"] for n in range(3))
        return cls(weights, tuple(arrays[f"biases{n}"] for n in range(3)), arrays["limits"])

    def predict(self, features: np.ndarray, structure: int) -> np.ndarray:
        """The probability of each row."""
        logits = np.empty((len(features), 1), np.float32)
        for rows in chunks(len(features), _ROWS_AT_ONCE):
            block = np.minimum(np.maximum(features[rows], self.limits[0]), self.limits[1])
            logits[rows] = self._activations(block, np.full(len(block), structure, np.uint16))[-1]
        return _sigmoid(logits[:, 0])

    def _activations(self, features: np.ndarray, structures: np.ndarray) -> list[np.ndarray]:
        layers = [features]
        for weights, biases in zip(self.weights, self.biases, strict=True):
            layers.append(layers[-1] @ weights)
            floor = np.float32(0 if weights.shape[1] > 1 else -np.inf)
            _activate(layers[-1], biases, structures, floor)
        return layers

    def gradients(self, batch: Examples) -> list[np.ndarray]:
        """Of the mean cross-entropy, by each weight matrix and then by each table of biases."""
        *layers, logits = self._activations(batch.features, batch.structures)
        gradient = (_sigmoid(logits) - batch.targets[:, None]) / len(logits)
        by_weights, by_biases = [], []
        for depth in reversed(range(len(layers))):
            by_weights.append(layers[depth].T @ gradient)
            by_biases.append(_sum_by_structure(gradient, batch.structures, len(self.biases[depth])))
            if depth:
                gradient = gradient @ self.weights[depth].T
                gradient *= layers[depth] > 0
        return by_weights[::-1] + by_biases[::-1]


def train_perceptron(examples: Examples, structure_count: int, *, seed: int) -> Perceptron:
    """AdamW on random batches, at a rate that falls to zero."""
    random = np.random.default_rng(seed)
    sample = examples.features[:: len(examples.features) // 20_000 + 1].astype(np.float32)
    mean, gain = sample.mean(axis=0), 1 / (sample.std(axis=0) + np.float32(0.02))
    sizes = [len(mean), *_HIDDEN, 1]
    perceptron = Perceptron(
        tuple(
            random.normal(0, inputs**-0.5, (inputs, outputs)).astype(np.float32)
            for inputs, outputs in pairwise(sizes)
        ),
        tuple(np.zeros((structure_count + 1, size), np.float32) for size in sizes[1:]),
        np.percentile(sample, [0.05, 99.95], axis=0).astype(np.float32),
    )
    parameters = [array.ravel() for array in perceptron.weights + perceptron.biases]
    moments = [np.zeros((2, len(array)), np.float32) for array in parameters]
    jitter = (random.standard_normal((8192, len(mean))) * _NOISE).astype(np.float32)
    steps = int(np.clip(_EPOCHS * len(examples.targets) / _BATCH, _FEWEST_STEPS, _MOST_STEPS))
    for step in range(steps):
        rows = random.integers(len(examples.targets), size=_BATCH)
        features = (examples.features[rows].clip(*perceptron.limits) - mean) * gain
        features += jitter[random.integers(len(jitter) - _BATCH) :][:_BATCH]
        batch = Examples(features, examples.structures[rows], examples.targets[rows])
        learning_rate = _RATE * min((step + 1) / _WARM_UP_STEPS, 1) * (1 - step / steps)
        for n, gradient in enumerate(perceptron.gradients(batch)):
            if n < len(perceptron.weights):
                parameters[n] *= 1 - learning_rate * _DECAY
            adam(parameters[n], gradient.ravel(), moments[n], learning_rate)
    # Standardising the features becomes part of the first layer.
    perceptron.weights[0][:] *= gain[:, None]
    perceptron.biases[0][:] -= mean @ perceptron.weights[0]
    return perceptron


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-np.clip(logits, -15, 15)))


@kernel
def _activate(
    values: np.ndarray, biases: np.ndarray, structures: np.ndarray, floor: np.float32
) -> None:
    for row in range(len(values)):
        structure = structures[row]
        for unit in range(values.shape[1]):
            value = values[row, unit] + biases[structure, unit]
            values[row, unit] = value if value > floor else floor


@kernel
def _sum_by_structure(values: np.ndarray, structures: np.ndarray, count: int) -> np.ndarray:
    sums = np.zeros((count, values.shape[1]), np.float32)
    for row in range(len(values)):
        structure = structures[row]
        for unit in range(values.shape[1]):
            sums[structure, unit] += values[row, unit]
    return sums
