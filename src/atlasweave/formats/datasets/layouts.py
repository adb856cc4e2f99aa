"""Which label map belongs to which scan, in a folder or a CSV."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from atlasweave.formats.archives import is_zipped, located
from atlasweave.formats.bids.images import is_bids
from atlasweave.formats.files import (
    Refusal,
    ending_of,
    entries,
    folded,
    is_dicom,
    name_of,
    portable,
    read_json,
    report_other_images,
    volume_files,
)
from atlasweave.formats.finding import ScanSource, named_apart, series_below, split_channel
from atlasweave.formats.scans import ReadOptions
from atlasweave.formats.tables import read_csv
lazy from atlasweave.formats.bids.cases import cases_in_bids
lazy from atlasweave.formats.datasets.exports import cases_in_export

_LAYOUTS = (("imagestr", "labelstr"), ("images", "labels"), ("images", "masks"))
_LABEL_SUFFIX = re.compile(r"[_.-](seg|segmentation|labels?|mask|gt)$")
_COLUMNS = {
    "image": ("images", "image path", "image file", "scan", "scans"),
    "labels": ("label", "label path", "labels path", "label file", "segmentation", "seg", "mask"),
    "name": ("case", "case id", "case name"),
    "subject": ("subject id", "patient", "patient id"),
}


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


def cases_in_folder(folder: Path, options: ReadOptions, refusals: list[Refusal]) -> list[Case]:
    """The pairs that can be made. Each file that is left over adds to `refusals`."""
    inside = {path.name.lower(): path for path in entries(folder) if path.is_dir()}
    layout = next((names for names in _LAYOUTS if all(name in inside for name in names)), None)
    if layout is None:
        if is_bids(folder):
            return cases_in_bids(folder, options, refusals)
        if (cases := cases_in_export(folder, refusals)) or refusals:
            return cases
        fix = (
            "Give a folder with images/ and labels/ (or imagesTr/ and labelsTr/), "
            "a BIDS root, DICOM series with their RTSTRUCTs, or a CSV of pairs"
        )
        raise Refusal(
            folder, "is not a data set", fix + "; unzip anything else" * is_zipped(folder)
        )
    image_folder, label_folder = (inside[name] for name in layout)
    return cases_in_folders(image_folder, label_folder, options, refusals, _listed_pairs(folder))


def cases_in_folders(
    image_folder: Path,
    label_folder: Path,
    options: ReadOptions,
    refusals: list[Refusal],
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
    groups: dict[str, list[tuple[int | None, ScanSource]]] = defaultdict(list)
    for image in images:
        case, channel = split_channel(image.name)
        patient = [*map(portable, image.path.relative_to(image_folder).parts[:1])]
        if folded(image.name) in labels:
            case, channel = image.name, None
        elif image.path.is_dir() and patient and folded(patient[0]) in labels:
            case, channel = patient[0], None
        groups[folded(case)].append((channel, ScanSource(case, image.path)))
    cases = []
    for key, group in groups.items():
        try:
            if key in labels:
                image, *further = _channels(group, options)
                channels = ("",) * (len(further) + 1) * bool(further)
                label_map = _only(labels[key], "label maps")
                cases.append(Case(image.name, image.path, label_map, channels=channels))
            else:
                fix = f"Add one of the same name to {label_folder}, or remove the scan"
                refusals += [Refusal(image.path, "has no label map", fix) for _, image in group]
        except Refusal as refusal:
            refusals.append(refusal)
    fix = f"Add one of the same name to {image_folder}, or remove the label map"
    unpaired = [path for key, paths in labels.items() if key not in groups for path in paths]
    refusals += [Refusal(path, "has no scan", fix) for path in unpaired]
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


def _channels(group: list[tuple[int | None, ScanSource]], options: ReadOptions) -> list[ScanSource]:
    """A case's one scan, or its channels in order."""
    numbers = sorted({number for number, _ in group if number is not None})
    if len(numbers) < 2:
        _only([image.path for _, image in group], "scans")
        return [group[0][1]]
    if options.channel is None and numbers != list(range(len(numbers))):
        problem = f"its case has the channels {numbers}, and so lacks some"
        raise Refusal(group[0][1].path, problem, "Add them, or pick one with --channel")
    if options.channel not in (None, *numbers):
        fix = f"Pick one with --channel {numbers[0]} to {numbers[-1]}"
        raise Refusal(group[0][1].path, f"is one of {len(numbers)} channels", fix)
    picks = numbers if options.channel is None else [options.channel]
    return [_channels([entry for entry in group if entry[0] == n], options)[0] for n in picks]


def _only(paths: list[Path], kind: str) -> Path:
    if len(paths) > 1:
        problem = f"it and {paths[1]} are {kind} of one case"
        raise Refusal(paths[0], problem, "Keep one, or list the pairs in a CSV")
    return paths[0]


def cases_in_table(table: Path, refusals: list[Refusal]) -> list[Case]:
    """The rows whose files exist. Each other row adds to `refusals`."""
    if ending_of(table) or table.suffix.lower() in (".xlsx", ".xls", ".ods"):
        fix = "Give a folder with images/ and labels/, or a CSV of pairs"
        raise Refusal(table, "is not a data set", fix)
    cases = []
    for row in read_csv(table, _COLUMNS, required=("image", "labels")):
        if row.is_summary and not (row.cells["image"] and row.cells["labels"].strip("0123456789")):
            continue
        paths = []
        for column in ("image", "labels"):
            cell = row.cells[column]
            path = located(table.parent / Path(cell.replace("\\", "/")).expanduser())
            if cell and path.exists():
                paths.append(path)
            else:
                problem = f"names {path}, which does not exist" if cell else f"has no {column}"
                fix = "Give a path, absolute or from the table's folder"
                refusals.append(Refusal(table, f"line {row.line} {problem}", fix))
        if len(paths) == 2:
            name = re.sub(r"[\\/\x00-\x1f]|^\.", "_", row.cells.get("name") or name_of(paths[0]))
            cases.append(Case(portable(name), paths[0], paths[1], row.cells.get("subject") or None))
    apart = named_apart([ScanSource(case.name, case.image) for case in cases])
    return [replace(case, name=scan.name) for case, scan in zip(cases, apart, strict=True)]
