"""From what `add` was given to a list of named pairs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path

from atlasweave.formats.archives import located
from atlasweave.formats.bids.cases import cases_in_bids
from atlasweave.formats.bids.images import is_bids
from atlasweave.formats.bids.label_names import described_structures
from atlasweave.formats.datasets.layouts import cases_in_folders
from atlasweave.formats.datasets.problems import Problem, warnings_among
from atlasweave.formats.datasets.structure_lists import first_declaration
from atlasweave.formats.files import Refusal, entries, is_dicom, listed, name_of, volume_files
from atlasweave.formats.finding import find_scans, series_below
from atlasweave.formats.labels.numbering import in_numbering_of
from atlasweave.formats.scans import ReadOptions, Source
from atlasweave.formats.structures.lists import ignore_id, structures_having
from atlasweave.formats.structures.overlaps import combinations_of
from atlasweave.image.volumes import Structure
from atlasweave.results.checksums import CHECKSUMS
from atlasweave.results.corrections import edited_files, with_resaved
from atlasweave.results.records import read_record
from atlasweave.results.scan_files import scan_group
from atlasweave.results.verdicts import review_of
from atlasweave.runtime.hashes import file_hash
lazy from atlasweave.formats.datasets.exports import cases_in_export


@dataclass(frozen=True, eq=False)
class Addition:
    name: str
    image: Source
    labels: Source
    subject: str | None = None
    ignored: tuple[Structure, ...] = ()
    """The `ignore` label, if the label map lies in a data set that declares one."""

    def with_result_structures(self, known: tuple[Structure, ...]) -> tuple[Structure, ...]:
        """If the label map is a corrected result, only its record explains its new values."""
        if not isinstance(self.labels, Path):
            return known
        folders, name = self.labels.absolute().parents[:2], name_of(self.labels)
        record = next(filter(None, (read_record(folder, name) for folder in folders)), None)
        described = [each.structure for each in record.structures] if record else []
        names, taken = {s.id: (s.name, *s.aliases) for s in known}, combinations_of(known)
        if any(s.id in taken and s.name not in names.get(s.id, ()) for s in described):
            return known  # another library's numbering
        return structures_having({s.id for s in described}, described, known)


def are_folders_of_cases(images: Source, labels: Source) -> bool:
    """A folder may also be one DICOM series, with a folder of its masks."""
    if not all(isinstance(each, Path) and located(each).is_dir() for each in (images, labels)):
        return False
    images = located(images)
    if volume_files(images) or (labels / CHECKSUMS).is_dir() or is_bids(images):
        return True
    if images.resolve() == labels.resolve():
        return not any(map(is_dicom, entries(images)))
    return len(list(islice(series_below(images), 2))) > 1


def additions_in(
    images: Path, labels: Path, options: ReadOptions
) -> tuple[Sequence[Addition], Sequence[str]]:
    """The pairs in two folders, and warnings. A BIDS root or an export may be given as both."""
    if (labels / CHECKSUMS).is_dir():
        return _checked_results(images, labels, options)
    problems: list[Problem] = []
    images, labels = located(images), located(labels)
    if is_bids(images):
        kinds = ",".join(options.channels) if all(options.channels) else None
        cases = cases_in_bids(
            labels, replace(options, series=options.series or kinds), problems, images
        )
    elif images.resolve() == labels.resolve():
        cases = cases_in_export(images, problems)
    else:
        cases = cases_in_folders(images, labels, options, problems)
    notes = warnings_among(problems)
    if not cases:
        fix = " ".join([*notes, "Give a folder of scans, and another of their label maps"])
        raise Refusal(labels, "holds no labels for those scans", fix)
    return [Addition(case.name, case.image, case.labels, case.subject) for case in cases], notes


def in_library_numbering(
    additions: Sequence[Addition], known: Sequence[Structure]
) -> tuple[list[Addition], list[str]]:
    """Go by what is declared beside each label map: its names, and its `ignore` label."""
    declaration_for, result, notes = cache(first_declaration), [], []
    for addition in additions:
        if isinstance(path := addition.labels, Path):
            declared, unread = declaration_for(
                path.absolute().parents[:2], described_structures([path])
            )
            own = declared.structures
            labels, remarks = in_numbering_of(known, path, own)
            ignored = tuple(each for each in own if each.id == ignore_id(own) and labels is path)
            addition = replace(addition, labels=labels, ignored=ignored)
            notes += unread + remarks
        result.append(addition)
    return result, list(dict.fromkeys(notes))


def _checked_results(
    images: Path, folder: Path, options: ReadOptions
) -> tuple[Sequence[Addition], list[str]]:
    """A library would learn its own mistakes from results that nobody has looked at."""
    additions, skipped = [], []
    for scan in find_scans([images], options):
        if file := _checked_file(folder, scan.name):
            additions.append(Addition(scan.name, scan.path, folder / file))
        else:
            skipped.append(scan.name)
    if not additions:
        problem = f"holds no corrected or accepted result for {listed(skipped)}"
        raise Refusal(folder, problem, "Correct some, or give one scan and its label map")
    note = (
        f"Left out {listed(skipped)}, as {folder} holds no corrected or accepted result for them."
    )
    return additions, [note] * bool(skipped)


def _checked_file(folder: Path, name: str) -> str | None:
    if (record := read_record(folder, name)) is None:
        return None
    standing = review_of(folder, record).standing
    if standing == "rejected":
        return None
    group = with_resaved(scan_group(folder, name), record)
    edited = edited_files(group)
    new = [file for file in edited if file_hash(folder / file) != group.origin.correction]
    if len(new) > 1:
        problem = f"was edited, and so was {new[1]}"
        raise Refusal(folder / new[0], problem, "Give the scan and the one that counts")
    accepted = [record.labels_file] if standing == "accepted" else []
    return next(iter(new or edited or accepted), None)
