"""Which library a result of release 0.2.0 came from. Its checksums do not say."""

from pathlib import Path

from atlasweave.library.library import Library
from atlasweave.results.origin import LibraryIdentity, location_of
from atlasweave.results.records import ScanRecord
from atlasweave.results.runs import LibraryEntry, read_runs


def libraries_of_0_2(folder: Path) -> dict[str, LibraryEntry]:
    """The library that release 0.2.0 last used for each scan. Only its run records say."""
    return {
        scan.name: run.library
        for run in read_runs(folder)
        if Path(run.library.path).is_absolute()
        for scan in run.scans
        if scan.status != "failed"
    }


def identity_of_0_2(
    record: ScanRecord, entry: LibraryEntry | None, library: Library
) -> LibraryIdentity:
    """What is known of the library behind a record of 0.2.0. Atlases go by their names there."""
    fingerprints = {atlas.name: atlas.fingerprint for atlas in library.atlases}
    atlases = entry.atlases if entry else record.atlases_used
    names = {structure.id: structure.name for structure in record.structures}
    if record.corrected:  # it may have labels that the person added
        names = {label: name for label, name in names.items() if name != f"label_{label}"}
    return LibraryIdentity(
        location_of(Path(entry.path)) if entry else "",
        tuple(fingerprints.get(name, name) for name in atlases),
        names,
    )
