"""One scan, labelled and measured."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from atlasweave.formats.datasets.checks import fingerprint as scan_fingerprint
from atlasweave.formats.files import Refusal, listed
from atlasweave.formats.labels import label_ids, read_labels
from atlasweave.formats.landmarks import read_landmarks
from atlasweave.formats.scans import DEFAULTS, LoadedScan, ReadOptions, Source, read_scan
from atlasweave.formats.structures import structures_for
from atlasweave.image.grid import transform_points
from atlasweave.image.target import Target
from atlasweave.image.volumes import LabelMap, Scan, Structure
from atlasweave.library.atlas import to_indices
from atlasweave.library.library import Library
from atlasweave.methods.estimate import Estimate
from atlasweave.methods.labelling import canonical_labels, canonical_probability, user_labels
from atlasweave.methods.registry import Method
from atlasweave.results.records import Measurement, ScanRecord, measure
from atlasweave.results.scan_files import LABELS_ENDING
from atlasweave.runtime.hashes import fingerprint
from atlasweave.workflows.plausibility import check_scan, geometry_doubts, grids_of


@dataclass(frozen=True, eq=False)
class Request:
    """A scan to label, and any help that the user gave for it."""

    name: str
    source: Source
    rough_labels: Source | None = None
    landmarks: Source | None = None
    """A file, or RAS mm points by name."""

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.source, self.rough_labels, self.landmarks


@dataclass(frozen=True, eq=False)
class Inputs:
    """A request, read."""

    request: Request
    options: ReadOptions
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
    indices: Mapping[int, int]
    """Each structure's index, by label id."""

    def probability(self, label: int) -> np.ndarray:
        """A label id's probabilities on the scan's own grid."""
        voxels = canonical_probability(self.estimate, self.target, self.indices[label])
        return self.target.orientation.turn_back(voxels)


def read_inputs(request: Request, library: Library, options: ReadOptions = DEFAULTS) -> Inputs:
    started = time.perf_counter()
    loaded = read_scan(request.source, options)
    target = Target.of(loaded.scan)
    if request.rough_labels is not None:
        rough = _rough_indices(request.rough_labels, loaded, target, library, options)
        target = replace(target, rough_labels=rough)
    if (points := request.landmarks) is not None:
        points = points if isinstance(points, Mapping) else read_landmarks(points)
        to_canonical = partial(transform_points, target.orientation.from_world)
        target = replace(target, landmarks_mm={name: to_canonical(points[name]) for name in points})
    return Inputs(request, options, loaded, target, started)


def label_scan(inputs: Inputs, library: Library, method: Method) -> Labelled:
    target, grid = inputs.target, inputs.loaded.scan.grid
    doubts = check_scan(inputs.loaded, library)
    estimate = method(library, target)
    indices = canonical_labels(estimate, target)
    measurements = measure(
        target.scan, indices.voxels, library.labelled, estimate.confidence, grid.voxel_ml
    )
    doubts += tuple(estimate.doubts)
    if not (estimate.doubts or any(measurement.volume_ml for measurement in measurements)):
        doubts += ("None of the library's structures was found.",)
    record = replace(
        _record(inputs, method, measurements, doubts),
        atlases_used=tuple(estimate.atlases_used),
        seconds=round(time.perf_counter() - inputs.started, 3),
        same_as_atlas=_same_atlas(target.scan, library),
    )
    labels = user_labels(indices, target, grid, library.structures)
    by_id = {structure.id: index for index, structure in library.labelled.items()}
    return Labelled(record, labels, estimate, target, by_id)


def measure_correction(
    inputs: Inputs, library: Library, method: Method, labels: LabelMap
) -> tuple[ScanRecord, tuple[Structure, ...]]:
    """The record of a person's labels, and its structures: the library's, and any new ones."""
    target, grid = inputs.target, inputs.loaded.scan.grid
    ids = {structure.id for structure in library.labelled.values()}
    ids.update(label_ids(labels.voxels).tolist())
    structures = structures_for(sorted(ids), library.structures)
    indices = to_indices(target.orientation.turn(labels.voxels), sorted(ids))
    measurements = measure(target.scan, indices, dict(enumerate(structures, 1)), {}, grid.voxel_ml)
    doubts = geometry_doubts(grid, grids_of(library))  # no edit mends a wrong voxel size
    return replace(_record(inputs, method, measurements, doubts), corrected=True), structures


def _record(
    inputs: Inputs, method: Method, measurements: tuple[Measurement, ...], doubts: tuple[str, ...]
) -> ScanRecord:
    name, options = inputs.request.name, inputs.options
    return ScanRecord(
        name=name,
        labels_file=name + LABELS_ENDING,
        method=method.name,
        atlases_used=(),
        doubts=doubts,
        notes=inputs.loaded.notes,
        seconds=0,
        structures=measurements,
        channel=options.channel,
        series=options.series,
    )


def _same_atlas(scan: Scan, library: Library) -> str | None:
    """The name of the atlas that has a canonically oriented scan's very voxels."""
    alike = [
        atlas
        for atlas in library.atlases
        if atlas.as_given.orientation.grid.shape == scan.grid.shape
    ]
    wanted = scan_fingerprint(scan) if alike else None
    return next((atlas.name for atlas in alike if atlas.scan_fingerprint().hex() == wanted), None)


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
