"""One method on one held-out atlas. The outcome is kept on disk, so that a run can resume."""

import time
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from atlasweave.evaluation.results import ScanScores
from atlasweave.evaluation.scores import score_labels
from atlasweave.formats.labels.sparse import where_annotated
from atlasweave.formats.structures.colours import colour_of
from atlasweave.formats.structures.lists import by_value
from atlasweave.image.grid import Grid
from atlasweave.image.target import Target
from atlasweave.image.volumes import LabelMap, Scan, Structure
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Library
from atlasweave.methods.labelling import by_index, canonical_labels
from atlasweave.methods.patches.atlases import landmarks_of
from atlasweave.methods.registry import Method
from atlasweave.report.overlay import overlay_jpeg
from atlasweave.runtime.atomic import published
from atlasweave.runtime.hashes import digest
from atlasweave.workflows.build import assemble


@dataclass(frozen=True, eq=False)
class Fold:
    """All that a held-out scan may be labelled from."""

    atlases: tuple[Atlas, ...]
    structures: tuple[Structure, ...]
    seed: int

    def library(self, *, learned: bool) -> Library:
        return assemble(
            self.atlases, self.structures, seed=self.seed, prepared=learned, learned=learned
        )

    @cached_property
    def fingerprint(self) -> str:
        atlases = [(atlas.name, atlas.fingerprint) for atlas in self.atlases]
        return digest(atlases, self.structures, self.seed)


@dataclass(frozen=True)
class CaseScores:
    scan: ScanScores
    jpeg: bytes


@dataclass(frozen=True, eq=False)
class CrossvalCase:
    """A held-out atlas, to be labelled by a method from the atlases of its fold."""

    method: Method
    fold: Fold
    held_out: Atlas
    folder: Path

    @cached_property
    def file(self) -> Path:
        """Named after everything that the outcome depends on."""
        scan = self.held_out.name, self.held_out.fingerprint
        name = digest(self.method.fingerprint, self.fold.fingerprint, scan)
        return self.folder / f"{name}.json"

    def stored(self) -> CaseScores | None:
        """The scores and the picture, if the case has finished."""
        try:
            return msgspec.json.decode(self.file.read_bytes(), type=CaseScores)
        except OSError, ValueError:
            return None

    def run(self, library: Library | None = None) -> CaseScores:
        """A method that learns needs the fold's learned `library`."""
        atlas, structures = self.held_out, self.fold.structures
        library = library or self.fold.library(learned=False)
        folder = getattr(self.method.options, "atlas_landmarks", None)
        landmarks_mm = landmarks_of(atlas, folder) if folder else {}
        target = Target(atlas.scan(), atlas.orientation, landmarks_mm=landmarks_mm)
        started = time.perf_counter()
        estimate = self.method(library, target)
        labels = canonical_labels(estimate, target)
        seconds = time.perf_counter() - started
        annotated = atlas.annotated()
        labels, truth = (where_annotated(side, annotated) for side in (labels, atlas.labels()))
        indexed = list(by_index(structures).values())
        scores = score_labels(labels, truth, indexed, indexed)
        scores = tuple(replace(score, id=structures[score.id - 1].id) for score in scores)
        scan = ScanScores(atlas.name, scores, estimate.doubts, round(seconds, 3))
        outcome = CaseScores(scan, _picture(target, labels, truth, structures))
        with published(self.file, durable=False) as draft:
            draft.write_bytes(msgspec.json.encode(outcome))
        return outcome


def _picture(
    target: Target, labels: LabelMap, truth: LabelMap, structures: tuple[Structure, ...]
) -> bytes:
    orientation = target.orientation
    world = Grid(
        orientation.grid.shape, np.linalg.inv(orientation.from_world) @ orientation.grid.affine
    )
    coloured = [replace(structure, colour=colour_of(structure)) for structure in structures]
    return overlay_jpeg(
        Scan(target.scan.voxels, world),
        LabelMap(labels.voxels, world),
        by_value(list(by_index(coloured).values())),
        truth=LabelMap(truth.voxels, world),
    )
