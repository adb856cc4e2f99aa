"""One scan, labelled and measured."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from pathlib import Path

import numpy as np

from atlasweave.formats.bids.names import subject_and_session
from atlasweave.formats.channels import read_channels
from atlasweave.formats.datasets.checks import fingerprint as scan_fingerprint
from atlasweave.formats.files import Refusal, listed
from atlasweave.formats.labels.reading import label_ids, read_labels
from atlasweave.formats.landmarks import read_landmarks
from atlasweave.formats.oriented import states_orientation
from atlasweave.formats.scans import DEFAULTS, LoadedScan, ReadOptions, Source
from atlasweave.formats.structures.lists import by_value, structures_having
from atlasweave.formats.structures.overlaps import combinations_of
from atlasweave.image.annotation import label_values
from atlasweave.image.grid import transform_points
from atlasweave.image.target import Target
from atlasweave.image.volumes import LabelMap, Scan, Structure
from atlasweave.library.atlas import Atlas, channel_names, to_indices
from atlasweave.library.library import Library
from atlasweave.library.model_labelled import by_persons, capped_confidence, without_copies_of
from atlasweave.methods.estimate import Estimate
from atlasweave.methods.labelling import (
    by_index,
    canonical_labels,
    canonical_probability,
    user_labels,
)
from atlasweave.methods.registry import Method
from atlasweave.results.records import Measurement, ScanRecord, measure
from atlasweave.results.scan_files import LABELS_ENDING
from atlasweave.runtime.hashes import fingerprint
from atlasweave.workflows.plausibility import check_scan, geometry_doubts, grids_of
lazy from atlasweave.report.overlay import overlay_jpeg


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

    @cached_property
    def fingerprint(self) -> str:
        """A name for the voxels and their geometry, whatever file they came from."""
        scan = self.loaded.scan
        return fingerprint(*(channel.T for channel in scan.channels), scan.grid.affine)

    @property
    def help_fingerprint(self) -> str:
        rough, landmarks = self.target.rough_labels, self.target.landmarks_mm
        arrays = [np.array(list(landmarks), str), *landmarks.values()]
        return fingerprint(*arrays, *([rough.voxels] if rough else []))

    def picture(self, labels: LabelMap, structures: Sequence[Structure]) -> bytes:
        """The report's JPEG of some labels on this scan."""
        oriented = states_orientation(self.loaded, self.request.source)
        return overlay_jpeg(self.loaded.scan, labels, by_value(structures), oriented=oriented)


@dataclass(frozen=True, eq=False)
class Labelled:
    record: ScanRecord
    labels: LabelMap
    """The user's ids, on the scan's own grid."""
    estimate: Estimate
    target: Target
    indexed: Mapping[int, Structure]
    """Each structure with its indices, by label id."""

    def probability(self, label: int) -> np.ndarray:
        """A label id's probabilities on the scan's own grid."""
        indices = sorted(self.indexed[label].values)
        parts = (canonical_probability(self.estimate, self.target, index) for index in indices)
        voxels = reduce(np.add, parts).clip(0, 1)
        return self.target.orientation.turn_back(voxels)


def for_channels_of(atlases: Sequence[Atlas], options: ReadOptions) -> ReadOptions:
    """The options for finding and reading scans that have the atlases' channels."""
    return replace(options, channels=channel_names(atlases))


def read_inputs(request: Request, library: Library, options: ReadOptions = DEFAULTS) -> Inputs:
    started = time.perf_counter()
    loaded = read_channels(request.source, for_channels_of(library.atlases, options))
    target = Target.of(loaded.scan)
    if request.rough_labels is not None:
        rough = _rough_indices(request.rough_labels, loaded, target, library, options)
        target = replace(target, rough_labels=rough)
    if (points := request.landmarks) is not None:
        points = points if isinstance(points, Mapping) else read_landmarks(points)
        to_canonical = partial(transform_points, target.orientation.from_world)
        target = replace(target, landmarks_mm={name: to_canonical(points[name]) for name in points})
    return Inputs(request, options, loaded, target, started)


def label_scan(
    inputs: Inputs, library: Library, method: Method, estimate: Estimate | None = None
) -> Labelled:
    """A time series' frame brings its `estimate`."""
    target, grid = inputs.target, inputs.loaded.scan.grid
    doubts = check_scan(inputs.loaded, library)
    estimate = estimate or method(without_copies_of(target.scan, library), target)
    estimate = replace(estimate, confidence=capped_confidence(library, estimate.confidence))
    indices = canonical_labels(estimate, target)
    indexed = by_index(library.structures)
    measured = [(structure, indexed[structure.id]) for structure in library.labelled.values()]
    measurements = measure(
        target.scan, indices.voxels, measured, estimate.confidence, grid.voxel_ml
    )
    doubts += tuple(estimate.doubts)
    if not (estimate.doubts or any(measurement.volume_ml for measurement in measurements)):
        doubts += ("None of the library's structures was found.",)
    record = replace(
        _record(inputs, method, measurements, doubts),
        atlases_used=tuple(estimate.atlases_used),
        seconds=round(time.perf_counter() - inputs.started, 3),
        same_as_atlas=same_atlas(target.scan, library),
    )
    labels = user_labels(indices, target, grid, library.structures)
    return Labelled(record, labels, estimate, target, indexed)


def measure_correction(
    inputs: Inputs,
    library: Library,
    method: Method,
    labels: LabelMap,
    named: Sequence[Structure] = (),
) -> tuple[ScanRecord, tuple[Structure, ...]]:
    """The record of a person's labels, and its structures: the library's, and any new ones.

    `named` are those that the labels' file or their earlier record describes.
    """
    target, grid = inputs.target, inputs.loaded.scan.grid
    values, known = label_ids(labels.voxels).tolist(), (*library.structures, *named)
    found = structures_having(values, known, tuple(library.labelled.values()))
    structures = tuple(sorted(found, key=lambda structure: structure.id))
    indices = to_indices(target.orientation.turn(labels.voxels), label_values(structures))
    measured = zip(structures, by_index(structures).values(), strict=True)
    measurements = measure(target.scan, indices, measured, {}, grid.voxel_ml)
    doubts = geometry_doubts(grid, grids_of(library))  # no edit mends a wrong voxel size
    return replace(_record(inputs, method, measurements, doubts), corrected=True), structures


def _record(
    inputs: Inputs, method: Method, measurements: tuple[Measurement, ...], doubts: tuple[str, ...]
) -> ScanRecord:
    name, options = inputs.request.name, inputs.options
    source = inputs.request.source
    subject, session = subject_and_session(source.name if isinstance(source, Path) else name)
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
        subject=subject,
        session=session,
    )


def same_atlas(scan: Scan, library: Library) -> str | None:
    """The name of the atlas that has a canonically oriented scan's very voxels."""
    alike = [
        atlas
        for atlas in by_persons(library.atlases)
        if atlas.as_given.orientation.grid.shape == scan.grid.shape
    ]
    wanted = scan_fingerprint(scan) if alike else None
    return next((atlas.name for atlas in alike if atlas.scan_fingerprint().hex() == wanted), None)


def _rough_indices(
    source: Source, scan: LoadedScan, target: Target, library: Library, options: ReadOptions
) -> LabelMap:
    rough = read_labels(source, options, on=scan, known=library.structures)
    ids, voxels = label_values(library.structures), rough.labels.voxels
    # An overlap that no atlas has starts as one of its structures.
    for value, members in combinations_of(rough.structures).items():
        if value not in ids:
            voxels = np.where(voxels == value, max(members), voxels)
    found = label_ids(voxels).tolist()
    if not found:
        raise Refusal(rough.name, "has no labelled voxels", "Give a rough segmentation, or none")
    if unknown := [str(label) for label in found if label not in ids]:
        problem = f"has labels that the library lacks: {listed(unknown)}"
        raise Refusal(rough.name, problem, "Use the ids that `atlasweave info` lists")
    return LabelMap(to_indices(target.orientation.turn(voxels), ids), target.scan.grid)
