"""A BIDS data set's scans, with labels in a folder of derivatives or among the images."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from atlasweave.formats.bids.images import (
    images_of,
    kinds_in,
    label_files_of,
    partner,
    sessions_in,
    structural,
)
from atlasweave.formats.bids.names import BidsFile, subject_and_session
from atlasweave.formats.datasets.layouts import Case
from atlasweave.formats.datasets.problems import Problem, collecting, warning
from atlasweave.formats.files import Refusal, entries, listed, name_of, volume_files
from atlasweave.formats.scans import ReadOptions, open_volume

_DERIVATIVES = "derivatives"
_OWN_SPACES = ("orig", "native", "individual", "scanner", "anat")

type _Labelled = tuple[BidsFile, Path, list[BidsFile]]
"""A label file, the path that reads as all of its case's labels, and its session's images."""


def cases_in_bids(
    folder: Path, options: ReadOptions, problems: list[Problem], root: Path | None = None
) -> list[Case]:
    """The labelled scans of a root, or of a folder of derivatives, whose `root` may be stated."""
    own_root, derived = _root_and_labels(folder)
    labelled: list[_Labelled] = []
    for session in sessions_in(derived):
        raw = (root or own_root) / session.relative_to(derived)
        images = images_of(raw) if raw.is_dir() else []
        with collecting(problems):
            labelled += [(*each, images) for each in _labels_of(session, images, problems)]
    if not labelled:
        return []
    kinds = kinds_in(options.series) or _shared_kinds(folder, labelled, problems)
    if options.channel is not None and len(kinds) > 1:
        if not 0 <= options.channel < len(kinds):
            fix = f"Pick one with --channel 0 to {len(kinds) - 1}"
            raise Refusal(folder, f"has the channels {listed(list(kinds))}", fix)
        kinds = (kinds[options.channel],)
    cases: dict[Path, Case] = {}
    for file, labels, images in labelled:
        with collecting(problems):
            first = partner(file, kinds[0], images)
            for kind in kinds[1:]:
                partner(first, kind, images)
            if (image := first.path) in cases:
                problem = f"it and {cases[image].labels} are label maps of one scan"
                raise Refusal(labels, problem, "Keep one, or list the pairs in a CSV")
            subject, _ = subject_and_session(image.name)
            cases[image] = Case(name_of(image), image, labels, subject, channels=kinds)
    return sorted(cases.values(), key=lambda case: case.name)


def _root_and_labels(folder: Path) -> tuple[Path, Path]:
    parent = folder.absolute().parent
    if _DERIVATIVES in (parent.name, folder.name) and not _has_images(folder):
        return (parent if folder.name == _DERIVATIVES else parent.parent), folder
    inner = entries(folder / _DERIVATIVES) if (folder / _DERIVATIVES).is_dir() else []
    places = [folder, *[folder / _DERIVATIVES] * bool(inner)]
    places += [path for path in inner if path.is_dir() and not path.name.startswith("sub-")]
    found = [place for place in places if any(map(label_files_of, sessions_in(place)))]
    if len(found) > 1:
        problem = f"has labels in several folders: {listed([str(place) for place in found])}"
        raise Refusal(folder, problem, "Give the one that counts as the data set")
    if not found:
        fix = "Save them as derivatives/labels/sub-01/anat/sub-01_dseg.nii.gz"
        raise Refusal(folder, "is a BIDS folder without label maps", fix)
    return folder, found[0]


def _has_images(folder: Path) -> bool:
    return any(images_of(session) for session in sessions_in(folder))


def _labels_of(
    session: Path, images: Sequence[BidsFile], problems: list[Problem]
) -> list[tuple[BidsFile, Path]]:
    """Label maps go before masks. Those in a template's space do not fit the images."""
    spaces = {*_OWN_SPACES, *(image.suffix for image in images)}
    spaces |= {image.entities["space"] for image in images if "space" in image.entities}
    everything = label_files_of(session)
    files = [file for file in everything if file.entities.get("space", "orig") in spaces]
    if everything and not files:
        problem = "skipped, as none of its session's images lies in that space"
        problems.append(warning(everything[0].path, problem, "Save it in its scan's own space"))
    if whole := [file for file in files if file.suffix == "dseg" and "label" not in file.entities]:
        return [(file, file.path) for file in whole]
    by_folder = defaultdict(list)
    for file in files:
        by_folder[file.path.parent].append(file)
    found = []
    for folder, masks in by_folder.items():
        names = {mask.entities.get("label") for mask in masks}
        are_all = len(masks) == sum(file.path.parent == folder for file in everything)
        # A lone file among the images keeps its values, of which it may have several.
        are_binary = len(masks) > 1 or len(volume_files(folder)) == 1
        if None not in names and len(names) == len(masks) and are_all and are_binary:
            found.append((masks[0], folder))
        elif len(names) > 1:
            problem = "holds masks of several structures among those of other runs or spaces"
            raise Refusal(folder, problem, "Keep one scan's masks in it, or save one dseg file")
        else:
            found += [(mask, mask.path) for mask in masks]
    return found


def _shared_kinds(
    folder: Path, labelled: Sequence[_Labelled], problems: list[Problem]
) -> tuple[str, ...]:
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
    if not shared:
        problem = "its labelled sessions have no kind of structural image in common"
        raise Refusal(folder, problem, "Name one with --series, such as --series T1w")
    for suffix in sorted(s for s in drawn_on if with_images / 2 <= cases[s] < with_images):
        lacking = [
            file.path.name
            for file, _, images in labelled
            if images and not any(image.suffix == suffix for image in structural(images))
        ]
        problem = f"{suffix} is not used, as there is none for {listed(lacking)}"
        problems.append(warning(folder, problem, "Add it, or name the channels with --series"))
    return tuple(sorted(shared, key=lambda s: (-drawn_on[s], s.casefold() not in ("t1w", "ct"), s)))


def _share_a_grid(first: Path, second: Path) -> bool:
    with suppress(Refusal):  # a damaged file is reported when its case is read
        return open_volume(first).grid.shape == open_volume(second).grid.shape
    return False
