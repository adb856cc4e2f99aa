"""Generated torsos with known labels, for the demo and for tests."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
lazy import nibabel

from atlasweave.image.grid import Grid
from atlasweave.image.volumes import LabelMap, Scan, Structure
from atlasweave.runtime.atomic import published

Modality = Literal["ct", "mr"]
Phantom = tuple[Scan, LabelMap]

STRUCTURES = (
    Structure(1, "large organ"),
    Structure(2, "left twin"),
    Structure(3, "right twin"),
    Structure(5, "small nodule"),
    Structure(8, "thin vessel"),
)

# Anatomy is laid out in RAS, in units of half the field of view.
_UNIT_MM = 120.0
_SLICE_THICKNESS = 1.4


@dataclass(frozen=True)
class _Part:
    """An ellipsoid of one tissue. Later parts cover earlier ones."""

    centre: tuple[float, float, float]
    radii: tuple[float, float, float]
    ct: float
    mr: float
    label: int = 0
    sway: float = 0
    """How far it winds from side to side along its length."""


_FAT = _Part((0, 0, 0), (0.86, 0.68, 4), ct=-100, mr=700)
_INNER_PARTS = (
    _Part((0, 0, 0), (0.76, 0.58, 4), ct=20, mr=260),
    _Part((0.36, 0, 0.95), (0.3, 0.42, 0.42), ct=-800, mr=40),
    _Part((-0.36, 0, 0.88), (0.3, 0.42, 0.42), ct=-800, mr=40),
    _Part((0, 0.1, -0.95), (0.5, 0.32, 0.26), ct=-50, mr=560),
    _Part((-0.4, 0.16, 0.26), (0.17, 0.17, 0.16), ct=-300, mr=120),
    _Part((0, -0.42, 0), (0.12, 0.12, 4), ct=400, mr=110),
    _Part((0.3, 0.12, 0.24), (0.38, 0.34, 0.3), ct=100, mr=430, label=1),
    _Part((-0.38, -0.2, -0.22), (0.17, 0.19, 0.27), ct=160, mr=600, label=2),
    _Part((0.38, -0.2, -0.32), (0.17, 0.19, 0.27), ct=160, mr=600, label=3),
    _Part((-0.2, 0.28, -0.2), (0.12, 0.11, 0.13), ct=115, mr=500, label=5),
    _Part((-0.08, -0.12, 0), (0.075, 0.075, 0.56), ct=220, mr=820, label=8, sway=0.05),
)


def phantom_cohort(
    count: int, *, seed: int = 0, size: int = 48, modality: Modality = "ct"
) -> list[Phantom]:
    """Torsos that differ in shape, pose, intensity, origin and field of view.

    Each is about `size` voxels across 240 mm, in thicker slices; every structure survives down
    to a size of 24. Labels hold the ids of `STRUCTURES`. A larger cohort starts with a smaller one.
    """
    return [_phantom(np.random.default_rng([seed, n]), size, modality) for n in range(count)]


def write_dataset(folder: Path, atlases: Sequence[Phantom], tests: Sequence[Phantom] = ()) -> None:
    """Write a new Decathlon folder. Scans are named phantom00, phantom01 and so on."""
    with published(folder) as draft:
        for number, (scan, labels) in enumerate([*atlases, *tests]):
            part = "Tr" if number < len(atlases) else "Ts"
            for kind, voxels in ("images", scan.voxels), ("labels", labels.voxels):
                path = draft / f"{kind}{part}" / f"phantom{number:02}.nii.gz"
                path.parent.mkdir(parents=True, exist_ok=True)
                nibabel.Nifti1Image(voxels, scan.grid.affine).to_filename(path)
        names = {"0": "background"} | {str(each.id): each.name for each in STRUCTURES}
        (draft / "dataset.json").write_text(json.dumps({"labels": names}), encoding="utf-8")


def _phantom(random: np.random.Generator, size: int, modality: Modality) -> Phantom:
    step = 2 / size
    spacing = step * np.array([1, 1, _SLICE_THICKNESS])
    low, high = random.uniform([0.9, 0.75, 0.75], [1.1, 0.95, 1.15], (2, 3))
    shape = np.round((low + high) / spacing).astype(int)
    grid = Grid.regular(shape, spacing * _UNIT_MM, random.uniform(-200, 200, 3).round())
    in_scanner = np.moveaxis(np.indices(grid.shape), 0, -1) * spacing - low
    points = _posed(random, in_scanner).astype(np.float32)

    voxels = np.full(grid.shape, -1000 if modality == "ct" else 0, np.float32)
    labels = np.zeros(grid.shape, np.uint16)
    body = _coverage(random, _FAT, points, step)
    voxels += body * (getattr(_FAT, modality) - voxels)
    for part in _INNER_PARTS:
        share = _coverage(random, part, points, step)
        voxels += share * (getattr(part, modality) * random.uniform(0.97, 1.03) - voxels)
        labels[share > 0.5] = part.label

    shared_texture = _waves(np.random.default_rng(0), points, frequency=9)
    texture = body * (shared_texture + 0.5 * _waves(random, points, frequency=14))
    noise = random.standard_normal(grid.shape)
    if modality == "ct":
        measured = voxels + 12 * texture + 8 * noise
    else:
        bias = np.exp(0.08 * _waves(random, points, frequency=1))
        measured = np.abs((voxels + 28 * texture) * bias + 16 * noise) * random.uniform(0.5, 4)
    return Scan(measured.round().astype(np.float32), grid), LabelMap(labels, grid)


def _posed(random: np.random.Generator, points: np.ndarray) -> np.ndarray:
    """The anatomy's coordinates of scanner points, after a turn, a stretch and a smooth bend."""
    turn = np.cross(np.eye(3), random.uniform(-0.1, 0.1, 3))
    linear = (np.eye(3) + turn) * random.uniform(0.93, 1.1, 3)
    bend = np.stack([_waves(random, points, frequency=2.2) for _ in range(3)], axis=-1)
    return points @ linear + random.uniform(-0.05, 0.05, 3) + 0.03 * bend


def _coverage(
    random: np.random.Generator, part: _Part, points: np.ndarray, step: float
) -> np.ndarray:
    """The share of each voxel that this subject's variant of a part fills."""
    variation = 1 if part.label else 0.2
    offsets = points - (part.centre + variation * random.uniform(-0.03, 0.03, 3))
    offsets[..., 0] += part.sway * np.sin(6 * offsets[..., 2])
    radii = part.radii * (1 + variation * random.uniform(-0.12, 0.12, 3))
    depth = (1 - np.linalg.norm(offsets / radii, axis=-1)) * radii.min()
    return np.clip(0.5 + depth / step, 0, 1)


def _waves(random: np.random.Generator, points: np.ndarray, *, frequency: float) -> np.ndarray:
    """A smooth random field of about unit variance."""
    vectors = random.normal(0, frequency / np.sqrt(3), (3, 8))
    phases = points @ vectors + random.uniform(0, 2 * np.pi, 8)
    return np.sin(phases.astype(np.float32)).sum(axis=-1) / 2
