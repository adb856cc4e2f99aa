"""From whatever was given as scans to a list of named requests."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from atlasweave.api.common import as_path, as_source, checked_name, is_path
from atlasweave.formats.archives import located
from atlasweave.formats.files import Refusal, entries, folded, name_of, portable, require_existing
from atlasweave.formats.finding import ScanSource, find_scans, named_apart
from atlasweave.formats.landmarks import scan_name_of
from atlasweave.formats.scans import ReadOptions, Source
from atlasweave.results.records import read_record
from atlasweave.runtime.errors import InputError
from atlasweave.workflows.segment import Request

Scans = Source | Iterable[Source] | Mapping[str, Source]


def requests_for(
    scans: Scans,
    output: Path | None,
    options: ReadOptions,
    *,
    rough: Source | None = None,
    landmarks: Source | None = None,
) -> list[Request]:
    named = list(scans.items()) if isinstance(scans, Mapping) else _named(scans, output, options)
    if not named:
        raise InputError("There are no scans to label.")
    named = [(checked_name(name), source) for name, source in named]
    name, count = Counter(folded(name) for name, _ in named).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} scans are named '{name}'. Give each its own name.")
    rough_for = _source_by_scan(rough, "rough segmentation", len(named))
    landmarks_for = _source_by_scan(landmarks, "landmark file", len(named))
    return [
        Request(_name_in(output, name), _absolute(source), rough_for(name), landmarks_for(name))
        for name, source in named
    ]


def _named(scans: Scans, output: Path | None, options: ReadOptions) -> list[tuple[str, Source]]:
    is_array = isinstance(scans, np.ndarray) or (
        isinstance(scans, tuple) and len(scans) == 2 and isinstance(scans[0], np.ndarray)
    )
    is_one = is_array or is_path(scans) or hasattr(scans, "GetDirection")
    sources: list[Source] = [scans] if is_one or not isinstance(scans, Iterable) else list(scans)
    if not all(map(is_path, sources)):
        if any(map(is_path, sources)):
            raise InputError("To mix files with images in memory, pass a mapping from names.")
        names = [f"scan{n}" for n in range(1, len(sources) + 1)] if sources[1:] else ["scan"]
        return list(zip(names, sources, strict=True))
    paths = [located(as_path(source)) for source in sources]
    if (
        output
        and output.is_dir()
        and any(path.exists() and path.samefile(output) for path in paths)
    ):
        problem = "holds the scans, so results there would replace them or be taken for scans"
        raise Refusal(output, problem, "Name another folder with -o")
    # A path that is missing fails in its turn, like any other bad scan.
    found = find_scans([path for path in paths if path.exists()], options)
    taken = {folded(scan.name) for scan in found}
    missing = [ScanSource(_missing_name(path, taken), path) for path in paths if not path.exists()]
    return [(scan.name, scan.path) for scan in (*found, *named_apart(missing))]


def _name_in(output: Path | None, name: str) -> str:
    """Release 0.2.0 did not escape names. A result from then keeps its own, and so its edits."""
    plain = unquote(name)
    is_escaped = plain != name and portable(plain) == name
    if output and is_escaped and read_record(output, plain) and not read_record(output, name):
        return plain
    return name


def _missing_name(path: Path, taken: Collection[str]) -> str:
    """The name of its earlier result, if it has one, so that the failure can be noted there."""
    name = name_of(path)
    return name if name.strip(". ") == name and folded(name) not in taken else f"missing {name}"


def _source_by_scan(source: Source | None, kind: str, count: int) -> Callable[[str], Source | None]:
    """Gives each scan's own file in a folder or, for a lone scan, the source itself."""
    source = _absolute(source)
    if not (isinstance(source, Path) and require_existing(source).is_dir()):
        if source is not None and count > 1:
            raise InputError(
                f"One {kind} cannot serve {count} scans. Give a folder of files named after them."
            )
        return lambda name: source

    files = {folded(scan_name_of(path)): path for path in entries(source)}

    def find(name: str) -> Path:
        key = folded(name)
        if key not in files:
            raise Refusal(source, f"has no {kind} named after the scan {name}", "Add one")
        return files[key]

    return find


def _absolute(source: Source) -> Source:
    """Workers have working directories of their own."""
    source = as_source(source)
    return source.absolute() if isinstance(source, Path) else source
