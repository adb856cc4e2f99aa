"""One random forest on box features, which learns classes or coordinates from a single image."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import ArrayLike

from atlasweave.correspondence.descent import descend, tally_leaves
from atlasweave.correspondence.features import BoxMeans, draw_features
from atlasweave.correspondence.growing import LEFT, Limits, TrainingVoxels, grow_tree
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.threads import chunks, thread_map

_VIEWS = 1021
_POINTS_PER_TASK = 2**15


@dataclass(frozen=True, kw_only=True)
class ForestSettings:
    """How trees are grown. Lengths are in the unit of the image's spacing."""

    trees: int = 8
    depth: int = 32
    leaf_size: int = 4
    """The fewest examples in a leaf."""
    candidates: int = 30
    """Features tried at each node."""
    thresholds: int = 15
    examples: int | None = 30_000
    """Voxels drawn for each tree. None takes every voxel."""
    scored: int | None = 128
    """TrainingVoxels on which a node compares its candidates. None takes them all."""
    features: int = 2048
    """The size of the random pool that candidates come from."""
    reach_mm: float = 150.0
    """The longest offset."""
    boxes_mm: tuple[float | tuple[float, float, float], ...] = (15.0, 30.0, 50.0)
    """The sides of the boxes, besides the single voxel."""
    distortion: float = 0.0
    """Each example sees the image stretched, turned, cut off and noised by about this share."""

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.name != "boxes_mm"):
            value, least = getattr(self, name), 0 if name in ("distortion", "reach_mm") else 1
            if value is not None and not least <= value < np.inf:
                raise InputError(f"A forest's {name} must be at least {least}, not {value}.")
        if self.thresholds > 255 or self.distortion > 1:
            raise InputError("A forest takes up to 255 thresholds, and a distortion of up to 1.")

    def box_means(self, voxels: np.ndarray, spacing_mm: ArrayLike = 1.0) -> BoxMeans:
        """Prepare a byte image, once, for any forests that were grown with these settings."""
        return BoxMeans.of(
            voxels, boxes_mm=self.box_sides_mm, spacing_mm=spacing_mm, reach_mm=self.reach_mm
        )

    @property
    def box_sides_mm(self) -> np.ndarray:
        return np.array([np.broadcast_to(side, 3) for side in self.boxes_mm])


@dataclass(frozen=True, eq=False)
class Forest:
    """Trees as plain arrays. `vars(forest)` gives them by name, and `from_arrays` takes them."""

    features: np.ndarray
    nodes: np.ndarray
    roots: np.ndarray
    starts: np.ndarray
    """Node `n` owns the entries from `starts[n]` to `starts[n + 1]`. Only leaves own any."""
    classes: np.ndarray
    """Each entry's class."""
    values: np.ndarray
    """Each entry's posterior probability or, for regression, its mean position in mm."""

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Forest:
        return cls(*(arrays[field.name] for field in fields(cls)))

    def leaves(
        self, image: BoxMeans, points: np.ndarray, *, pose: np.ndarray | None = None
    ) -> np.ndarray:
        """The leaf that each of (n, 3) voxel indices reaches in each tree, shaped (trees, n).

        `pose` is a 3x3 matrix that takes directions in the training image to those in this one.
        """
        return self._leaves(image, self._steps(image, pose), points)

    def vote(
        self, image: BoxMeans, groups: np.ndarray, *, keep: int = 1, pose: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Average the posteriors over trees and over each group of voxel indices, (n, size, 3).

        Returns the `keep` likeliest classes of each group and their probabilities, best first.
        """
        if self.values.ndim != 1 or groups.ndim != 3 or min(keep, groups.shape[1]) < 1:
            raise InputError("A vote needs a forest of classes, (n, size, 3) groups and keep >= 1.")
        steps, size = self._steps(image, pose), groups.shape[1]
        classes = np.zeros((len(groups), keep), np.int32)
        shares = np.zeros((len(groups), keep), np.float32)
        class_count = int(self.classes.max()) + 1

        def tally(part: slice) -> None:
            leaves = self._leaves(image, steps, groups[part].reshape(-1, 3))
            posteriors = self.starts, self.classes, self.values
            tally_leaves(leaves, size, *posteriors, class_count, classes[part], shares[part])

        thread_map(tally, chunks(len(groups), max(_POINTS_PER_TASK // size, 1)))
        return classes, shares

    def regress(
        self, image: BoxMeans, points: np.ndarray, *, pose: np.ndarray | None = None
    ) -> np.ndarray:
        """The position in the training image, in mm from its first voxel, of each voxel index."""
        if self.values.ndim != 2:
            raise InputError("This forest learned classes. Train one without, to regress.")
        steps, positions = self._steps(image, pose), np.empty(points.shape, np.float32)

        def average(part: slice) -> None:
            entries = self.starts[self._leaves(image, steps, points[part])]
            positions[part] = self.values.take(entries, axis=0).mean(axis=0)

        thread_map(average, chunks(len(points), _POINTS_PER_TASK))
        return positions

    def _steps(self, image: BoxMeans, pose: np.ndarray | None) -> np.ndarray:
        if self.features[..., 0].max() >= len(image.means):
            raise InputError("The image was prepared with other settings than the forest's.")
        return image.steps(self.features, np.eye(3) if pose is None else pose)

    def _leaves(self, image: BoxMeans, steps: np.ndarray, points: np.ndarray) -> np.ndarray:
        return descend(image.means.ravel(), image.addresses(points), steps, self.nodes, self.roots)


def train_forest(
    voxels: np.ndarray,
    classes: np.ndarray | None,
    settings: ForestSettings,
    *,
    spacing_mm: ArrayLike = 1.0,
    importance: np.ndarray | None = None,
    seed: int = 0,
) -> Forest:
    """Encode one image as a forest (Kanavati et al., section 2.2).

    Parameters
    ----------
    voxels : (I, J, K) uint8 array
    classes : (I, J, K) integer array, or None
        Supervoxel indices or labels, from 0. Splits then maximise information gain. With None
        the forest regresses each voxel's position, and splits minimise the squared error.
    settings : ForestSettings
    spacing_mm : float or (3,) array
    importance : (I, J, K) array, optional
        How likely each voxel is to be drawn as an example. By default, all are alike.
    seed : int

    Examples
    --------
    >>> image = np.zeros((8, 8, 8), np.uint8)
    >>> image[4:] = 200
    >>> settings = ForestSettings(reach_mm=4, boxes_mm=(3,), examples=None)
    >>> forest = train_forest(image, image // 200, settings)
    >>> forest.vote(settings.box_means(image), np.array([[[6, 2, 2]]]))[0].tolist()
    [[1]]
    """
    image = BoxMeans.of(voxels, boxes_mm=settings.box_sides_mm, spacing_mm=spacing_mm)
    if any(given is not None and given.shape != voxels.shape for given in (classes, importance)):
        raise InputError("A forest's classes and importance must have the shape of its image.")
    if classes is not None and (classes.dtype.kind not in "biu" or classes.min() < 0):
        raise InputError("A forest's classes must be integers from 0.")
    if importance is not None and not (importance.min() >= 0 and 0 < importance.max() < np.inf):
        raise InputError("A forest's importance must be finite, not negative, and not all 0.")
    pool_rng, *tree_rngs = np.random.default_rng(seed).spawn(settings.trees + 1)
    features = draw_features(settings.features, len(settings.boxes_mm), settings.reach_mm, pool_rng)
    mass = None if importance is None else np.cumsum(importance, dtype=float)

    def grow(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        drawn = _draw_voxels(voxels.size, settings.examples, mass, rng)
        if settings.scored:  # runs of scored examples must be fair samples of their class
            drawn = rng.permutation(drawn)
        labels = np.zeros(len(drawn), np.int32) if classes is None else classes.ravel()[drawn]
        order = np.argsort(labels, kind="stable")
        points = np.column_stack(np.unravel_index(drawn[order], voxels.shape)).astype(np.int32)
        scored = min(settings.scored or len(drawn), len(drawn))
        examples = TrainingVoxels(
            image.means,
            features,
            _draw_views(image, settings.distortion, rng),
            rng.normal(0, 40 * settings.distortion, scored + 4096).astype(np.float32),
            points,
            labels[order].astype(np.int32),
            points[: len(points) if classes is None else 0] * image.spacing_mm,
        )
        limits = Limits(
            min(settings.depth, len(drawn)),
            settings.leaf_size,
            settings.candidates,
            settings.thresholds,
            scored,
        )
        nodes, leaves = grow_tree(examples, limits, int(rng.integers(2**62)))
        return nodes, *_summarise_leaves(examples, leaves, len(nodes))

    nodes, counts, entry_classes, values = zip(*thread_map(grow, tree_rngs), strict=True)
    roots = np.cumsum([0, *map(len, nodes[:-1])])
    for tree, root in zip(nodes, roots, strict=True):
        tree[:, LEFT] += root
    return Forest(
        features,
        np.concatenate(nodes),
        roots,
        np.cumsum(np.concatenate([[0], *counts])).astype(np.uint32),
        np.concatenate(entry_classes).astype(np.uint32),
        np.concatenate(values).astype(np.float32),
    )


def _draw_voxels(
    size: int, count: int | None, mass: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    if count is None:
        return np.arange(size)
    strata = (np.arange(count) + rng.random(count)) / count
    drawn = strata * size if mass is None else np.searchsorted(mass, strata * mass[-1])
    return drawn.astype(int).clip(max=size - 1)


def _draw_views(image: BoxMeans, distortion: float, rng: np.random.Generator) -> np.ndarray:
    """Other patients are larger, lie otherwise, and are scanned over another range."""
    count = _VIEWS if distortion else 1
    poses = np.eye(3) * rng.lognormal(0, distortion / 2, (count, 1, 1))
    poses += rng.normal(0, distortion * 0.7, (count, 3, 3))
    cuts = rng.uniform(0, 0.5, (2, count, 3)) * (rng.random((2, count, 3)) < distortion)
    last = image.shape - 1
    return np.column_stack(
        [
            (poses / image.spacing_mm[:, None]).reshape(count, 9),
            cuts[0] * last,
            (1 - cuts[1]) * last,
            rng.lognormal(0, 1.5 * distortion, count).clip(0.2, 4),
        ]
    ).astype(np.float32)


def _summarise_leaves(
    examples: TrainingVoxels, leaves: np.ndarray, node_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The number of entries of each node, and every entry's class and value."""
    span, sizes = int(examples.classes[-1]) + 1, np.bincount(leaves)
    pairs, counts = np.unique(leaves.astype(np.int64) * span + examples.classes, return_counts=True)
    owners, classes = np.divmod(pairs, span)
    values = counts / sizes[owners]
    if len(examples.coordinates):
        sums = np.column_stack([np.bincount(leaves, axis) for axis in examples.coordinates.T])
        values = sums[owners] / counts[:, None]
    return np.bincount(owners, minlength=node_count), classes, values
