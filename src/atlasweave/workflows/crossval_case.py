"""One method on one held-out atlas. The outcome is kept on disk, so that a run can resume."""

import json
import time
from base64 import b64decode, b64encode
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from atlasweave.evaluation.results import ScanScores
from atlasweave.evaluation.scores import Score, score_labels
from atlasweave.formats.structures import colour_of
from atlasweave.image.grid import Grid
from atlasweave.image.target import Target
from atlasweave.image.volumes import LabelMap, Scan, Structure
from atlasweave.library.arrays import UNREADABLE
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Library
from atlasweave.methods.labelling import canonical_labels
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


@dataclass(frozen=True, eq=False)
class Trial:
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

    def stored(self) -> tuple[ScanScores, bytes] | None:
        """The scores and the picture, if the trial has finished."""
        try:
            facts = json.loads(self.file.read_text(encoding="utf-8"))
            scores = tuple(Score(**own) for own in facts["scores"])
            scan = ScanScores(self.held_out.name, scores, tuple(facts["doubts"]), facts["seconds"])
            return scan, b64decode(facts["jpeg"])
        except UNREADABLE:
            return None

    def run(self, library: Library | None = None) -> tuple[ScanScores, bytes]:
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
        truth = atlas.labels()
        scores = [replace(s, id=structures[s.id - 1].id) for s in score_labels(labels, truth)]
        scan = ScanScores(atlas.name, tuple(scores), estimate.doubts, round(seconds, 3))
        jpeg = _picture(target, labels, truth, structures)
        facts = asdict(scan) | {"jpeg": b64encode(jpeg).decode()}
        with published(self.file, durable=False) as draft:
            draft.write_text(json.dumps(facts), encoding="utf-8")
        return scan, jpeg


def _picture(
    target: Target, labels: LabelMap, truth: LabelMap, structures: tuple[Structure, ...]
) -> bytes:
    orientation = target.orientation
    world = Grid(
        orientation.grid.shape, np.linalg.inv(orientation.from_world) @ orientation.grid.affine
    )
    by_index = [Structure(n, own.name, colour_of(own)) for n, own in enumerate(structures, 1)]
    return overlay_jpeg(
        Scan(target.scan.voxels, world),
        LabelMap(labels.voxels, world),
        by_index,
        truth=LabelMap(truth.voxels, world),
    )
