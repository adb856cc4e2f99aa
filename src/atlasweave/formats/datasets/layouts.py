"""Which label map belongs to which scan, in a folder."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from atlasweave.formats.archives import is_zipped
from atlasweave.formats.bids.images import is_bids
from atlasweave.formats.bids.names import subject_and_session
from atlasweave.formats.datasets.problems import Problem, collecting, error
from atlasweave.formats.files import (
    Refusal,
    entries,
    folded,
    is_dicom,
    name_of,
    portable,
    read_json,
    report_other_images,
    volume_files,
)
from atlasweave.formats.finding import ScanSource, series_below, split_channel
from atlasweave.formats.scans import ReadOptions
lazy from atlasweave.formats.bids.cases import cases_in_bids
lazy from atlasweave.formats.datasets.exports import cases_in_export

_LAYOUTS = (("imagestr", "labelstr"), ("images", "labels"), ("images", "masks"))
_LABEL_SUFFIX = re.compile(r"[_.-](seg|segmentation|labels?|mask|gt)$")

type ChannelFiles = list[tuple[int | None, ScanSource]]
"""A case's images, each with the number that its name ends in, if any."""


@dataclass(frozen=True)
class Case:
    name: str
    image: Path
    labels: Path
    """A file, or a folder with one mask per structure."""
    subject: str | None = None
    series: str | None = None
    """What to read of `image`, where the layout says."""
    channels: tuple[str, ...] = ()
    """Each one's BIDS suffix or an empty name, where `image` has others beside it."""


def cases_in_folder(folder: Path, options: ReadOptions, problems: list[Problem]) -> list[Case]:
    """The pairs that can be made. Each file that is left over adds to `problems`."""
    inside = {path.name.lower(): path for path in entries(folder) if path.is_dir()}
    layout = next((names for names in _LAYOUTS if all(name in inside for name in names)), None)
    if layout is None:
        if is_bids(folder):
            return cases_in_bids(folder, options, problems)
        if (cases := cases_in_export(folder, problems)) or problems:
            return cases
        fix = (
            "Give a folder with images/ and labels/ (or imagesTr/ and labelsTr/), "
            "a BIDS root, DICOM series with their RTSTRUCTs, or a CSV of pairs"
        )
        raise Refusal(
            folder, "is not a data set", fix + "; unzip anything else" * is_zipped(folder)
        )
    image_folder, label_folder = (inside[name] for name in layout)
    return cases_in_folders(image_folder, label_folder, options, problems, _listed_pairs(folder))


def cases_in_folders(
    image_folder: Path,
    label_folder: Path,
    options: ReadOptions,
    problems: list[Problem],
    listed: Mapping[str, str] | None = None,
) -> list[Case]:
    """Likewise, by their names or as they are `listed`."""
    images = [ScanSource(name_of(file), file) for file in volume_files(image_folder)]
    images += series_below(image_folder)
    sources = volume_files(label_folder)
    sources += [path for path in entries(label_folder) if path.is_dir() or is_dicom(path)]
    for place in (image_folder, label_folder, *filter(Path.is_dir, sources)):
        report_other_images(place)
    labels = by_case(sources, {folded(image.name) for image in images}, listed)
    groups: dict[str, ChannelFiles] = defaultdict(list)
    for image in images:
        case, channel = split_channel(image.name)
        patient = [*map(portable, image.path.relative_to(image_folder).parts[:1])]
        if folded(image.name) in labels:
            case, channel = image.name, None
        elif image.path.is_dir() and patient and folded(patient[0]) in labels:
            case, channel = patient[0], None
        groups[folded(case)].append((channel, ScanSource(case, image.path)))
    cases, numbers = [], {number for group in groups.values() for number, _ in group}
    for key, group in groups.items():
        if key not in labels:
            fix = f"Add one of the same name to {label_folder}, or remove the scan"
            problems += [error(image.path, "has no label map", fix) for _, image in group]
            continue
        with collecting(problems):
            cases.append(case_of(group, _only(labels[key], "label maps"), options, numbers))
    fix = f"Add one of the same name to {image_folder}, or remove the label map"
    unpaired = [path for key, paths in labels.items() if key not in groups for path in paths]
    problems += [error(path, "has no scan", fix) for path in unpaired]
    return sorted(cases, key=lambda case: case.name)


def by_case(
    labels: Iterable[Path], scans: Collection[str], listed: Mapping[str, str] | None = None
) -> dict[str, list[Path]]:
    """Label maps by folded name: a scan's, the one `listed` for them, or their own less `_seg`."""
    cases = {*scans, *(split_channel(scan)[0] for scan in scans)}
    found = defaultdict(list)
    for path in labels:
        key = folded(name_of(path))
        if key not in cases:
            key = (listed or {}).get(key) or _LABEL_SUFFIX.sub("", key)
        found[key].append(path)
    return dict(found)


def _listed_pairs(folder: Path) -> dict[str, str]:
    """The name of each label map's scan, if a `dataset.json` lists them."""
    listed = {}
    with suppress(Refusal, KeyError, TypeError):
        description = read_json(folder / "dataset.json")
        for pair in description["training"] + description.get("validation", []):
            label, image = (folded(name_of(folder / pair[key])) for key in ("label", "image"))
            listed[label] = image
    return listed


def case_of(
    files: ChannelFiles, labels: Path, options: ReadOptions, numbers_in_use: Collection[int | None]
) -> Case:
    """A case with all its channels, or the one that is picked. Other cases' numbers are in use."""
    numbers, first = sorted({number for number, _ in files if number is not None}), files[0][1]
    if len(numbers) > 1 or (numbers and options.channel in {*numbers_in_use} - {None}):
        picks = list(range(len(numbers))) if options.channel is None else [options.channel]
        if not {*picks} <= {*numbers}:
            fix = f"Add the others, or pick one with --channel {numbers[0]} to {numbers[-1]}"
            raise Refusal(first.path, f"its case has only the channels {numbers}", fix)
        images = [_only([file.path for n, file in files if n == pick], "scans") for pick in picks]
    else:
        images = [_only([file.path for _, file in files], "scans")]
    channels = ("",) * len(images) if images[1:] else ()
    subject, _ = subject_and_session(first.name)
    return Case(first.name, images[0], labels, subject, channels=channels)


def _only(paths: list[Path], kind: str) -> Path:
    if len(paths) > 1:
        problem = f"it and {paths[1]} are {kind} of one case"
        raise Refusal(paths[0], problem, "Keep one, or list the pairs in a CSV")
    return paths[0]
