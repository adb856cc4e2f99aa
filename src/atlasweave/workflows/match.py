"""`match`, from files to files."""

from pathlib import Path

from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.landmarks import landmark_format, read_landmarks, write_landmarks
from atlasweave.formats.scans import DEFAULTS, ReadOptions, Source, read_scan
from atlasweave.formats.tables import write_csv
from atlasweave.formats.transforms import write_affine, write_field
from atlasweave.formats.writing import write_labels, write_scan
from atlasweave.image.target import Target
from atlasweave.matching.match import Match, canonical_indices
from atlasweave.matching.options import PRESETS, MatchOptions
from atlasweave.matching.pairing import pair
from atlasweave.report.match_picture import draw_matches
from atlasweave.results.folder import publishing
from atlasweave.runtime.threads import thread_map

_DEFAULT_OPTIONS = PRESETS["default"]
_FILES = (
    "affine.tfm",
    "field.nii.gz",
    "inverse-field.nii.gz",
    "jacobian.nii.gz",
    "warped.nii.gz",
    "matches.csv",
    "matches.png",
    "source-supervoxels.nii.gz",
    "target-supervoxels.nii.gz",
)
_LABELS_FILE = "labels.nii.gz"
_COLUMNS = (
    *(f"{side}{part}" for side in ("target", "source") for part in ("", "_r_mm", "_a_mm", "_s_mm")),
    "confidence",
    "miss_mm",
)


def match(
    source: Source,
    target: Source,
    output: Path | None = None,
    *,
    labels: Source | None = None,
    landmarks: Path | None = None,
    options: MatchOptions = _DEFAULT_OPTIONS,
    read: ReadOptions = DEFAULTS,
    seed: int = 0,
    overwrite: bool = False,
) -> Match:
    """Match two scans, and write every result into `output` if it is given."""
    there, here = thread_map(lambda scan: read_scan(scan, read), (source, target))
    carried = None if labels is None else read_labels(labels, read, on=there)
    points = read_landmarks(landmarks) if landmarks else {}

    def find() -> Match:
        moving, fixed = Target.of(there.scan), Target.of(here.scan)
        region = canonical_indices(carried.labels, moving.orientation)[1] if carried else None
        return Match(there, here, pair(moving, fixed, region, options, seed), carried, points)

    if output is None:
        return find()
    ending = landmark_format(landmarks) if landmarks else ""
    inputs = source, target, labels, landmarks
    names = [*_FILES, *[_LABELS_FILE] * bool(carried), *[f"landmarks{ending}"] * bool(points)]
    with publishing(output, names, overwrite=overwrite, inputs=inputs) as draft:
        found = find()
        _write(found, draft, f"landmarks{ending}")
    return found


def _write(found: Match, folder: Path, landmarks_name: str) -> None:
    paths = (folder / name for name in _FILES)
    affine, forward, backward, jacobian, warped, table, picture, *maps = paths

    def write_small_files() -> None:
        write_affine(affine, found.affine)
        write_scan(warped, found.warped().voxels, found.target)
        write_csv(table, _COLUMNS, found.rows())
        draw_matches(found.pairing).save(picture)
        for path, numbers, like in zip(
            maps, found.supervoxels(), (found.source, found.target), strict=True
        ):
            write_labels(path, numbers, like)
        if carried := found.labels:
            write_labels(folder / _LABELS_FILE, carried, found.target)
        if found.source_landmarks:
            write_landmarks(folder / landmarks_name, found.landmarks)

    jobs = (
        lambda: write_field(backward, found.inverse_field(), found.source.scan.grid),
        lambda: write_field(forward, found.field(), found.target.scan.grid),
        write_small_files,
        lambda: write_scan(jacobian, found.jacobian().voxels, found.target),
    )
    thread_map(lambda job: job(), jobs)
