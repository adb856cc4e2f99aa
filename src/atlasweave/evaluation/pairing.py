"""Which prediction goes with which truth."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from atlasweave.formats.archives import is_zipped, located
from atlasweave.formats.bids.cases import cases_in_bids
from atlasweave.formats.bids.images import is_bids
from atlasweave.formats.datasets.exports import cases_in_export
from atlasweave.formats.datasets.layouts import by_case
from atlasweave.formats.dicom.references import referenced_series, series_uid
from atlasweave.formats.files import (
    VOLUME_ENDINGS,
    Refusal,
    ending_of,
    entries,
    folded,
    is_dicom,
    listed,
    name_of,
    require_existing,
    volume_files,
)
from atlasweave.formats.finding import scans_in_folder, split_channel
from atlasweave.formats.scans import ReadOptions, Source


@dataclass(frozen=True, eq=False)
class Pair:
    name: str
    predicted: Source
    truth: Source
    image: Source = None
    frame: int | None = None


def find_pairs(
    predicted: Source, truth: Source, images: Source, options: ReadOptions
) -> tuple[list[Pair], list[str]]:
    """The pairs to score, and a note on whatever was left out."""
    first, second = path_of(predicted), path_of(truth)
    for path in filter(None, (first, second)):
        require_existing(path)
    pairs, notes = [Pair(name_of(first) if first else "scan", predicted, truth)], []
    if first and second and (first.is_dir() or second.is_dir()):
        matched, remarks = _matched(first, second, options)
        if matched:
            pairs, notes = matched, remarks
        elif first.is_dir():  # otherwise the folder holds one scan's masks
            problem = f"has no label map with the name of one in {second}"
            raise Refusal(first, problem, "Give two files, or two folders whose names match")
    folder = path_of(images)
    if not (folder and folder.is_dir()):
        if images is not None and len(pairs) > 1:
            raise Refusal(folder or "images", "is one scan for several pairs", "Give their folder")
        return [replace(pair, image=images) for pair in pairs], notes
    found = scans_in_folder(folder, options)
    # A case's name finds the channel that was picked, or else its first.
    ranked = sorted(found, key=lambda scan: split_channel(scan.name)[1] != options.channel)
    scans = {_keys(scan.name)[1]: scan.path for scan in reversed(ranked)}
    scans |= {folded(scan.name): scan.path for scan in found}
    if len(found) == len(pairs) == 1:
        return [replace(pairs[0], image=found[0].path)], notes
    pairs = [replace(pair, image=scans.get(folded(pair.name))) for pair in pairs]
    if any(pair.image is None for pair in pairs):
        by_uid = {series_uid(scan.path): scan.path for scan in found}
        pairs = [replace(pair, image=pair.image or _drawn_on(pair, by_uid)) for pair in pairs]
    if bare := [pair.name for pair in pairs if pair.image is None]:
        notes.append(f"{folder} has no scan for {listed(bare)}.")
    return pairs, notes


def path_of(source: Source) -> Path | None:
    return located(source) if isinstance(source, str | os.PathLike) else None


def _matched(predicted: Path, truth: Path, options: ReadOptions) -> tuple[list[Pair], list[str]]:
    predictions = defaultdict(list)
    # Beside label maps, folders hold a run's other results. Alone, they are the cases.
    for path in _label_files(predicted) or _subfolders(predicted):
        predictions[folded(name_of(path))].append(path)
    truths = by_case(_label_files(truth) + _subfolders(truth), set(predictions))
    truths = _exported(truth, truths, predictions.keys(), options)
    partners = {}
    for key, paths in predictions.items():
        if found := next((truths.pop(k) for k in _keys(name_of(paths[0])) if k in truths), None):
            partners[key] = found
    unpaired = {key: paths for key, paths in predictions.items() if key not in partners}
    # Planning systems name their exports after UIDs, which differ between any two files.
    first, second = (_by_series(side) if unpaired and truths else {} for side in (unpaired, truths))
    partners |= {first[series]: truths.pop(second[series]) for series in first if series in second}

    pairs, notes, unscored = [], [], []
    for key, paths in predictions.items():
        name = name_of(paths[0])
        if key not in partners:
            unscored.append(name)
            continue
        chosen = [min(side, key=_preference) for side in (paths, partners[key])]
        if len(paths) + len(partners[key]) > 2:
            notes.append(f"{name} has several files. {chosen[0]} was compared with {chosen[1]}.")
        pairs.append(Pair(name, chosen[0], chosen[1]))
    if unscored and truth.is_dir():
        notes.append(f"Not scored, for lack of a truth: {listed(unscored)}.")
    if truths and predicted.is_dir():
        unmet = [name_of(paths[0]) for paths in truths.values()]
        notes.append(f"Not scored, for lack of a prediction: {listed(unmet)}.")
    return pairs, notes


def _exported(
    folder: Path, truths: dict[str, list[Path]], wanted: Collection[str], options: ReadOptions
) -> dict[str, list[Path]]:
    """The labels of a BIDS folder or a DICOM export, if names alone do not find the truths."""
    is_met = all(any(key in truths for key in _keys(name)) for name in wanted)
    if not folder.is_dir() or (is_met and not any(map(is_zipped, entries(folder)))):
        return truths
    found = cases_in_bids(folder, options, []) if is_bids(folder) else cases_in_export(folder, [])
    cases = {folded(case.name): [case.labels] for case in found}
    return cases if len(cases.keys() & wanted) > len(truths.keys() & wanted) else truths


def _label_files(path: Path) -> list[Path]:
    return [*volume_files(path), *filter(is_dicom, entries(path))] if path.is_dir() else [path]


def _subfolders(path: Path) -> list[Path]:
    return [entry for entry in entries(path) if entry.is_dir()] if path.is_dir() else []


def _by_series(cases: Mapping[str, list[Path]]) -> dict[frozenset[str], str]:
    """The key of each case that is the only one drawn on its DICOM series."""
    keys = defaultdict(list)
    for key, paths in cases.items():
        with suppress(Refusal):  # a damaged file stays without a partner, and is listed
            keys[referenced_series(min(paths, key=_preference))].append(key)
    return {series: found[0] for series, found in keys.items() if series and len(found) == 1}


def _drawn_on(pair: Pair, scans_by_uid: Mapping[str | None, Path]) -> Path | None:
    paths = filter(None, map(path_of, (pair.truth, pair.predicted)))
    uids = (uid for path in paths for uid in sorted(referenced_series(path)))
    return next((scans_by_uid[uid] for uid in uids if uid in scans_by_uid), None)


def _keys(name: str) -> list[str]:
    """nnU-Net's scan `case_0000` has the labels `case`."""
    return [folded(name), folded(split_channel(name)[0])]


def _preference(path: Path) -> int:
    return (*VOLUME_ENDINGS, ".dcm", "").index(ending_of(path))
