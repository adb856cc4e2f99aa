"""One scan, labelled and measured."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from atlasweave.formats.files import Refusal, listed
from atlasweave.formats.labels import label_ids, read_labels
from atlasweave.formats.landmarks import read_landmarks
from atlasweave.formats.scans import DEFAULTS, LoadedScan, ReadOptions, Source, read_scan
from atlasweave.image.grid import transform_points
from atlasweave.image.target import Target
from atlasweave.image.volumes import LabelMap
from atlasweave.library.atlas import to_indices
from atlasweave.library.library import Library
from atlasweave.library.settings import Settings
from atlasweave.methods.estimate import Estimate
from atlasweave.methods.labelling import canonical_labels, canonical_probability, user_labels
from atlasweave.methods.registry import Method
from atlasweave.results.records import ScanRecord, measure
from atlasweave.runtime.hashes import fingerprint

LABELS_ENDING = ".nii.gz"

_LEAST_SHARE_OF_REGION = 1 / 20
_MOST_COARSE_VOXELS = 2**28


@dataclass(frozen=True, eq=False)
class Request:
    """A scan to label, and any help that the user gave for it."""

    name: str
    source: Source
    rough_labels: Source | None = None
    landmarks: Source | None = None
    """A file, or RAS mm points by name."""


@dataclass(frozen=True, eq=False)
class Inputs:
    """A request, read."""

    name: str
    loaded: LoadedScan
    target: Target
    started: float = field(repr=False)

    @property
    def fingerprint(self) -> str:
        """A name for the voxels and their geometry, whatever file they came from."""
        return fingerprint(self.loaded.scan.voxels.T, self.loaded.scan.grid.affine)

    @property
    def help_fingerprint(self) -> str:
        rough, landmarks = self.target.rough_labels, self.target.landmarks_mm
        arrays = [np.array(list(landmarks), str), *landmarks.values()]
        return fingerprint(*arrays, *([rough.voxels] if rough else []))


@dataclass(frozen=True, eq=False)
class Labelled:
    record: ScanRecord
    labels: LabelMap
    """The user's ids, on the scan's own grid."""
    estimate: Estimate
    target: Target

    def probability(self, index: int) -> np.ndarray:
        """A structure's probabilities on the scan's own grid."""
        voxels = canonical_probability(self.estimate, self.target, index)
        return self.target.orientation.turn_back(voxels)


def read_inputs(request: Request, library: Library, options: ReadOptions = DEFAULTS) -> Inputs:
    started = time.perf_counter()
    loaded = read_scan(request.source, options)
    _check_size(loaded, library.settings)
    target = Target.of(loaded.scan)
    if request.rough_labels is not None:
        rough = _rough_indices(request.rough_labels, loaded, target, library, options)
        target = replace(target, rough_labels=rough)
    if (points := request.landmarks) is not None:
        points = points if isinstance(points, Mapping) else read_landmarks(points)
        orientation = {
            n: transform_points(target.orientation.from_world, p) for n, p in points.items()
        }
        target = replace(target, landmarks_mm=orientation)
    return Inputs(request.name, loaded, target, started)


def label_scan(inputs: Inputs, library: Library, method: Method) -> Labelled:
    target, grid = inputs.target, inputs.loaded.scan.grid
    estimate = method(library, target)
    indices = canonical_labels(estimate, target)
    measurements = measure(
        target.scan, indices.voxels, library.labelled, estimate.confidence, grid.voxel_ml
    )
    doubts = tuple(estimate.doubts)
    if not (doubts or any(measurement.volume_ml for measurement in measurements)):
        doubts = ("None of the library's structures was found.",)
    record = ScanRecord(
        name=inputs.name,
        labels_file=inputs.name + LABELS_ENDING,
        method=method.name,
        atlases_used=tuple(estimate.atlases_used),
        doubts=doubts,
        notes=inputs.loaded.notes,
        seconds=round(time.perf_counter() - inputs.started, 3),
        structures=measurements,
    )
    labels = user_labels(indices, target, grid, library.structures)
    return Labelled(record, labels, estimate, target)


def _check_size(loaded: LoadedScan, settings: Settings) -> None:
    """With wrong units, a scan would lie inside one structure, or its working grid fill memory."""
    extent_mm = loaded.scan.grid.extent_mm
    is_tiny = extent_mm.max() < _LEAST_SHARE_OF_REGION * settings.region_mm
    if is_tiny or (extent_mm / settings.coarse_mm).prod() > _MOST_COARSE_VOXELS:
        problem = (
            f"at {extent_mm.max():.4g} mm across, it is too {'small' if is_tiny else 'large'} for "
            f"a library whose structures span about {settings.region_mm:.0f} mm"
        )
        fix = "Check its voxel size and units" + ("" if is_tiny else ", or crop it")
        raise Refusal(loaded.name, problem, fix)


def _rough_indices(
    source: Source, scan: LoadedScan, target: Target, library: Library, options: ReadOptions
) -> LabelMap:
    rough = read_labels(source, options, on=scan, known=library.structures)
    ids = [structure.id for structure in library.structures]
    found = label_ids(rough.labels.voxels).tolist()
    if not found:
        raise Refusal(rough.name, "has no labelled voxels", "Give a rough segmentation, or none")
    if unknown := [str(label) for label in found if label not in ids]:
        problem = f"has labels that the library lacks: {listed(unknown)}"
        raise Refusal(rough.name, problem, "Use the ids that `atlasweave info` lists")
    return LabelMap(to_indices(target.orientation.turn(rough.labels.voxels), ids), target.scan.grid)
