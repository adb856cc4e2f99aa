"""Which prediction goes with which truth, and what their structures are called."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from atlasweave.formats.datasets import declared_structures
from atlasweave.formats.files import (
    VOLUME_ENDINGS,
    Refusal,
    ending_of,
    entries,
    folded,
    is_dicom,
    listed,
    name_of,
    volume_files,
)
from atlasweave.formats.labels import named_structures
from atlasweave.formats.layouts import by_case
from atlasweave.formats.scans import ReadOptions, Source, find_scans, split_channel
from atlasweave.formats.structures import (
    merged_by_name,
    name_key,
    read_dataset_labels,
    read_itksnap_labels,
)
from atlasweave.image.volumes import Structure


@dataclass(frozen=True, eq=False)
class Pair:
    name: str
    predicted: Source
    truth: Source
    image: Source = None


def find_pairs(
    predicted: Source, truth: Source, images: Source, options: ReadOptions
) -> tuple[list[Pair], list[str]]:
    """The pairs to score, and a note on whatever was left out."""
    first, second = _path(predicted), _path(truth)
    for path in first, second:
        if path and not path.exists():
            raise Refusal(path, "no such file or folder", "Check the path")
    pairs, notes = [Pair(name_of(first) if first else "scan", predicted, truth)], []
    if first and second and (first.is_dir() or second.is_dir()):
        matched, remarks = _matched(first, second)
        if matched:
            pairs, notes = matched, remarks
        elif first.is_dir():  # otherwise the folder holds one scan's masks
            problem = f"has no label map with the name of one in {second}"
            raise Refusal(first, problem, "Give two files, or two folders whose names match")
    folder = _path(images)
    if not (folder and folder.is_dir()):
        if images is not None and len(pairs) > 1:
            raise Refusal(folder or "images", "is one scan for several pairs", "Give their folder")
        return [replace(pair, image=images) for pair in pairs], notes
    found = find_scans([folder], options)
    scans = {key: scan.path for scan in found for key in _keys(scan.name)}
    if len(found) == len(pairs) == 1:
        return [replace(pairs[0], image=found[0].path)], notes
    pairs = [replace(pair, image=scans.get(folded(pair.name))) for pair in pairs]
    if bare := [pair.name for pair in pairs if pair.image is None]:
        notes.append(f"{folder} has no scan for {listed(bare)}.")
    return pairs, notes


def find_structures(pairs: Sequence[Pair], names: Path | None) -> tuple[Structure, ...]:
    """The names in the given file, or else beside the labels; then those inside the labels."""
    declared = _read_names(names) if names else _names_nearby(pairs[0])
    sides = [_named(pair.predicted) for pair in pairs], [_named(pair.truth) for pair in pairs]
    known = {name_key(structure.name) for structure in declared}
    for pair, *named in zip(pairs, *sides, strict=True):
        loose = [each for own in named for each in own if not each.id]
        if loose and not all(named) and not any(name_key(each.name) in known for each in loose):
            if (folder := _path(pair.truth)) and folder.is_dir():
                problem = f"has no label map named {pair.name}, and no mask of a known structure"
                fix = "Give two files or, for a folder of masks, a dataset.json with --names"
                raise Refusal(folder, problem, fix)
            problem = "one side has names without ids, and the other ids without names"
            raise Refusal(pair.name, problem, "Link them with --names and a dataset.json")
    return merged_by_name(declared, [each for side in sides for own in side for each in own])


def _matched(predicted: Path, truth: Path) -> tuple[list[Pair], list[str]]:
    guesses = defaultdict(list)
    for file in volume_files(predicted) if predicted.is_dir() else [predicted]:
        guesses[folded(name_of(file))].append(file)
    sources = [truth]
    if truth.is_dir():
        sources = volume_files(truth) + [p for p in entries(truth) if p.is_dir() or is_dicom(p)]
    truths = by_case(sources, set(guesses))
    pairs, notes, unscored = [], [], []
    for own in guesses.values():
        name = name_of(own[0])
        match = next((truths.pop(key) for key in _keys(name) if key in truths), None)
        if match is None:
            unscored.append(name)
            continue
        chosen = [min(paths, key=_preference) for paths in (own, match)]
        if len(own) + len(match) > 2:
            notes.append(f"{name} has several files. {chosen[0]} was compared with {chosen[1]}.")
        pairs.append(Pair(name, *chosen))
    if unscored and truth.is_dir():
        notes.append(f"Not scored, for lack of a truth: {listed(unscored)}.")
    if truths and predicted.is_dir():
        unmet = [name_of(paths[0]) for paths in truths.values()]
        notes.append(f"Not scored, for lack of a prediction: {listed(unmet)}.")
    return pairs, notes


def _keys(name: str) -> list[str]:
    """nnU-Net's scan `case_0000` has the labels `case`."""
    return [folded(name), folded(split_channel(name)[0])]


def _preference(path: Path) -> int:
    return (*VOLUME_ENDINGS, ".dcm", "").index(ending_of(path))


def _path(source: Source) -> Path | None:
    return Path(source) if isinstance(source, str | os.PathLike) else None


def _named(source: Source) -> list[Structure]:
    path = _path(source)
    return [] if path and ending_of(path).startswith(".nii") else named_structures(source)


def _read_names(path: Path) -> tuple[Structure, ...]:
    is_json = path.suffix.lower() == ".json"
    found = read_dataset_labels(path) if is_json else read_itksnap_labels(path)
    if not found:
        raise Refusal(path, "names no structures", "Give a dataset.json or an ITK-SNAP label file")
    return found


def _names_nearby(pair: Pair) -> tuple[Structure, ...]:
    truth, predicted = _path(pair.truth), _path(pair.predicted)
    folders = [*truth.absolute().parents[:2]] if truth else []
    for folder in folders + ([predicted.parent] if predicted else []):
        with suppress(Refusal):  # nobody asked for these files
            if found := declared_structures(folder):
                return found
    return ()
