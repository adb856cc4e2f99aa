"""The files that cover a whole output folder: the tables, the label names and the report."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from atlasweave.formats.files import Refusal, folded
from atlasweave.formats.structures.label_tables import read_itksnap_labels, write_itksnap_labels
from atlasweave.image.volumes import Structure
from atlasweave.results.checksums import CHECKSUMS, FileGroup
from atlasweave.results.records import ScanRecord, picture_name, read_records
from atlasweave.results.scan_files import scan_group
from atlasweave.results.tables import TABLES, write_table
from atlasweave.results.verdicts import reviews_of
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.locks import exclusive
from atlasweave.workflows.job import Job
from atlasweave.workflows.segment import Request
lazy from atlasweave.report.pages import write_segment_report

REPORT = "report.html"
LABEL_NAMES = "labels.txt"


def refuse_other_structures(job: Job, folder: Path, requests: Sequence[Request]) -> None:
    """One file names the ids of all label maps in a folder, so they must agree on them."""
    names = job.library_identity.structures
    replaced = {folded(request.name) for request in requests if job.overwrite}
    for record in read_records(folder):
        clashes = [each for each in record.structures if names.get(each.id, each.name) != each.name]
        if not clashes or folded(record.name) in replaced:
            continue
        if not job.has_library_of(scan_group(folder, record.name), record):
            label, name = clashes[0].id, clashes[0].name
            problem = (
                f"holds labels from another library: in {record.labels_file}, "
                f"{label} stands for {name}, not {names[label]}"
            )
            raise Refusal(folder, problem, "Name another folder with -o")


def write_overview(job: Job, folder: Path) -> list[str]:
    """Returns why any of the files was left alone."""
    with exclusive(folder / CHECKSUMS):
        records = read_records(folder)
        structures = _structures(job, folder, records)
        pictures = {record.name: folder / picture_name(record.name) for record in records}
        reviews = reviews_of(folder, records)
        writers: dict[str, Callable[[Path], None]] = {
            **dict.fromkeys(TABLES, partial(write_table, records=records, reviews=reviews)),
            LABEL_NAMES: partial(write_itksnap_labels, structures=structures),
            REPORT: lambda path: write_segment_report(path, records, pictures, structures, reviews),
        }
        notes = []
        for name, write in writers.items():
            try:
                with FileGroup.of(folder, name).replacing(overwrite=job.overwrite) as draft:
                    write(draft / name)
            except InputError as error:
                notes.append(str(error))
    return notes


def _structures(job: Job, folder: Path, records: Sequence[ScanRecord]) -> list[Structure]:
    """Every id in the folder. One that was renamed has both names, until all scans are redone."""
    names: dict[int, dict[str, None]] = defaultdict(dict)
    overlaps: dict[int, set[int]] = defaultdict(set)
    for record in records:
        for measurement in record.structures:
            names[measurement.id][measurement.name] = None
            overlaps[measurement.id].update(measurement.overlap_values)
    earlier = read_itksnap_labels(folder / LABEL_NAMES) if (folder / LABEL_NAMES).is_file() else ()
    colours = {structure.id: structure.colour for structure in (*earlier, *job.library.structures)}
    aliases = {structure.id: structure.aliases for structure in job.library.structures}
    return [
        Structure(
            n, " / ".join(names[n]), colours.get(n), aliases.get(n, ()), (*sorted(overlaps[n]),)
        )
        for n in sorted(names)
    ]
