"""A BIDS data set's scans, with labels in a folder of derivatives or among the images."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from atlasweave.formats.bids.images import (
    files_of,
    images_of,
    kinds_in,
    partner,
    sessions_in,
    structural,
)
from atlasweave.formats.bids.names import BidsFile, subject_and_session
from atlasweave.formats.datasets.layouts import Case
from atlasweave.formats.files import Refusal, entries, listed, name_of, one_line
from atlasweave.formats.scans import ReadOptions, open_volume
from atlasweave.formats.structures.colours import as_colour
from atlasweave.formats.tables import read_csv
from atlasweave.image.volumes import Structure

_DERIVATIVES = "derivatives"
_OWN_SPACES = ("orig", "native", "individual", "scanner", "anat")

type _Labelled = tuple[BidsFile, Path, list[BidsFile]]
"""A label file, the path that reads as all of its case's labels, and its session's images."""


def cases_in_bids(folder: Path, options: ReadOptions, refusals: list[Refusal]) -> list[Case]:
    """The labelled scans of a root, or of one of its folders of derivatives."""
    root, derived = _root_and_labels(folder)
    labelled: list[_Labelled] = []
    for session in sessions_in(derived):
        raw = root / session.relative_to(derived)
        images = images_of(raw) if raw.is_dir() else []
        try:
            labelled += [(*each, images) for each in _labels_of(session, images)]
        except Refusal as refusal:
            refusals.append(refusal)
    kinds = kinds_in(options.series) or _shared_kinds(labelled)
    if labelled and not kinds:
        problem = "its labelled sessions have no kind of structural image in common"
        raise Refusal(folder, problem, "Name one with --series, such as --series T1w")
    if options.channel is not None and len(kinds) > 1:
        if not 0 <= options.channel < len(kinds):
            fix = f"Pick one with --channel 0 to {len(kinds) - 1}"
            raise Refusal(folder, f"has the channels {listed(list(kinds))}", fix)
        kinds = (kinds[options.channel],)
    cases: dict[Path, Case] = {}
    for file, labels, images in labelled:
        try:
            first = partner(file, kinds[0], images)
            for kind in kinds[1:]:
                partner(first, kind, images)
            if first.path in cases:
                problem = f"it and {cases[first.path].labels} are label maps of one scan"
                raise Refusal(labels, problem, "Keep one, or list the pairs in a CSV")
        except Refusal as refusal:
            refusals.append(refusal)
            continue
        subject, _ = subject_and_session(first.path.name)
        cases[first.path] = Case(name_of(first.path), first.path, labels, subject, channels=kinds)
    return sorted(cases.values(), key=lambda case: case.name)


def described_structures(labels: Path) -> tuple[Structure, ...]:
    """Those in the nearest `dseg.tsv` that applies to a label file."""
    if not (file := BidsFile.of(labels)):
        return ()
    mine = {*(f"{key}-{value}" for key, value in file.entities.items()), *file.suffixes}
    depth = 4 if "ses" in file.entities else 3
    for folder in labels.absolute().parents[:depth]:
        for path in sorted(folder.glob("*dseg.tsv"), key=lambda path: -len(path.name)):
            if mine.issuperset(path.stem.split("_")[:-1]):
                return _read_lookup_table(path)
    return ()


def _read_lookup_table(path: Path) -> tuple[Structure, ...]:
    columns = {"index": (), "name": (), "color": ()}
    structures = []
    for row in read_csv(path, columns, required=("index", "name")):
        if (label := row.number("index")) < 0 or not label.is_integer():
            raise Refusal(path, f"line {row.line} has the index {label:g}", "Give a whole number")
        code = re.fullmatch(r"#([\da-fA-F]{6})", row.cells.get("color", ""))
        colour = as_colour(bytes.fromhex(code[1])) if code else None
        if label and (name := one_line(row.cells["name"])) not in ("", "n/a"):
            structures.append(Structure(int(label), name, colour))
    return tuple(structures)


def _root_and_labels(folder: Path) -> tuple[Path, Path]:
    parent = folder.absolute().parent
    if _DERIVATIVES in (parent.name, folder.name) and not _has_images(folder):
        return (parent if folder.name == _DERIVATIVES else parent.parent), folder
    inner = entries(folder / _DERIVATIVES) if (folder / _DERIVATIVES).is_dir() else []
    places = [folder, *[folder / _DERIVATIVES] * bool(inner)]
    places += [path for path in inner if path.is_dir() and not path.name.startswith("sub-")]
    found = [
        place
        for place in places
        if any(file.is_labels for session in sessions_in(place) for file in files_of(session))
    ]
    if len(found) > 1:
        problem = f"has labels in several folders: {listed([str(place) for place in found])}"
        raise Refusal(folder, problem, "Give the one that counts as the data set")
    if not found:
        fix = "Save them as derivatives/labels/sub-01/anat/sub-01_dseg.nii.gz"
        raise Refusal(folder, "is a BIDS folder without label maps", fix)
    return folder, found[0]


def _has_images(folder: Path) -> bool:
    return any(images_of(session) for session in sessions_in(folder))


def _labels_of(session: Path, images: Sequence[BidsFile]) -> list[tuple[BidsFile, Path]]:
    """Label maps go before masks. Those in a template's space do not fit the images."""
    spaces = {*_OWN_SPACES, *(image.suffix for image in images)}
    spaces |= {image.entities["space"] for image in images if "space" in image.entities}
    everything = files_of(session)
    files = [f for f in everything if f.is_labels and f.entities.get("space", "orig") in spaces]
    if whole := [file for file in files if file.suffix == "dseg" and "label" not in file.entities]:
        return [(file, file.path) for file in whole]
    by_folder = defaultdict(list)
    for file in files:
        by_folder[file.path.parent].append(file)
    found = []
    for folder, masks in by_folder.items():
        names = {mask.entities.get("label") for mask in masks}
        is_alone = len(masks) == sum(file.path.parent == folder for file in everything)
        if None not in names and len(names) == len(masks) and is_alone:
            found.append((masks[0], folder))
        elif len(names) > 1:
            problem = "holds masks of several structures among other images or runs"
            raise Refusal(folder, problem, "Keep one scan's masks in it, or save one dseg file")
        else:
            found += [(mask, mask.path) for mask in masks]
    return found


def _shared_kinds(labelled: Sequence[_Labelled]) -> tuple[str, ...]:
    """The suffixes that every case has, led by the one that the labels were drawn on."""
    cases: Counter[str] = Counter()
    drawn_on: Counter[str] = Counter()
    for file, _, images in labelled:
        for suffix in {image.suffix for image in structural(images)}:
            cases[suffix] += 1
            with suppress(Refusal):
                image = partner(file, suffix, images)
                is_named = suffix in (*file.suffixes, file.entities.get("space"))
                drawn_on[suffix] += 2 * is_named + _share_a_grid(file.path, image.path)
    with_images = sum(bool(images) for _, _, images in labelled)
    # A suffix that no case can tell apart, as that of several echoes, is not among these.
    shared = [suffix for suffix in drawn_on if cases[suffix] == with_images]
    return tuple(sorted(shared, key=lambda s: (-drawn_on[s], s.casefold() not in ("t1w", "ct"), s)))


def _share_a_grid(first: Path, second: Path) -> bool:
    with suppress(Refusal):  # a damaged file is reported when its case is read
        return open_volume(first).grid.shape == open_volume(second).grid.shape
    return False
