"""The images of a BIDS folder, and which of them are one scan's channels."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from atlasweave.formats.bids.names import BidsFile
from atlasweave.formats.files import Refusal, entries, listed, log_warning

_STRUCTURAL = ("anat", "ct")
"""The data types that count unless another is asked for."""


def sessions_in(folder: Path) -> Iterator[Path]:
    """The session folders of a root, a subject or a session. A subject without any is its own."""
    inner = [p for p in entries(folder) if p.name.startswith(("sub-", "ses-")) and p.is_dir()]
    if not inner and folder.absolute().name.startswith(("sub-", "ses-")):
        yield folder
    for each in inner:
        yield from sessions_in(each)


def files_of(session: Path) -> list[BidsFile]:
    paths = (path for kind in entries(session) if kind.is_dir() for path in entries(kind))
    return list(filter(None, map(BidsFile.of, paths)))


def label_files_of(session: Path) -> list[BidsFile]:
    """People often save these directly in the session's folder."""
    files = *filter(None, map(BidsFile.of, entries(session))), *files_of(session)
    return [file for file in files if file.is_labels]


def images_of(session: Path) -> list[BidsFile]:
    return [file for file in files_of(session) if file.is_image]


def structural(images: Iterable[BidsFile]) -> list[BidsFile]:
    return [image for image in images if image.path.parent.name in _STRUCTURAL]


def is_bids(folder: Path) -> bool:
    return any(files_of(session) for session in sessions_in(folder))


def kinds_in(series: str | None) -> tuple[str, ...]:
    """`--series T1w,T2w`."""
    return tuple(kind.strip() for kind in (series or "").split(",") if kind.strip())


def scans_in(folder: Path, series: str | None, channels: Sequence[str]) -> list[Path]:
    """The first channel of each scan that a library with these `channels` could label.

    Without channels or a `series`, those are all structural images.
    """
    sessions = {session: images_of(session) for session in sessions_in(folder)}
    images = [image for found in sessions.values() for image in found]
    present = sorted({image.suffix for image in structural(images)})
    kinds = kinds_in(series) or tuple(channels)
    if not kinds:
        return [image.path for image in structural(images)]
    if channels and len(kinds) != len(channels):
        problem = f"--series names {len(kinds)} of its kinds, but the library has {len(channels)}"
        raise Refusal(folder, problem, "Give one suffix for each of the library's channels")
    if not any(image.is_kind(kind) for kind in kinds for image in images):
        if series or len(kinds) > 1 or len(present) != 1 or is_a_suffix(kinds[0]):
            problem = f"has {listed(present) or 'no structural'} images, and none is known to fit"
            example = ",".join(present[: len(kinds)]) or "T1w"
            wanted = f"the library's {listed(list(kinds))}" if all(kinds) else "the library"
            fix = f"Give a suffix for each channel, such as --series {example}"
            raise Refusal(folder, f"{problem} {series or wanted}", fix)
        kinds = (present[0],)
    scans, lacking = [], []
    for session, found in sessions.items():
        firsts = [image for image in found if image.is_kind(kinds[0])]
        # A scan that has only its other channels is refused in its turn.
        others = [image for image in found if any(map(image.is_kind, kinds))]
        scans += [image.path for image in firsts or others[:1]]
        lacking += [session.relative_to(folder).as_posix()] * (not others)
    if lacking:
        log_warning(f"{folder}: skipped {listed(lacking)}, for lack of a {kinds[0]} image.")
    return scans


def channel_files(file: BidsFile, kinds: Sequence[str]) -> list[Path]:
    """The image of each kind that goes with a file, among those of its session."""
    folder = file.path.absolute().parent
    if folder.parent.name.startswith(("sub-", "ses-")):
        images = images_of(folder.parent)
    else:
        named = (BidsFile.of(p) for p in folder.glob(f"sub-{file.entities['sub']}_*"))
        images = [image for image in named if image and image.is_image]
    return [partner(file, kind, images).path for kind in kinds]


def partner(file: BidsFile, kind: str, images: Sequence[BidsFile]) -> BidsFile:
    """The image of a kind, from the file's session, whose entities are most like the file's."""
    ranked: dict[tuple[int, int], list[BidsFile]] = {}
    for image in images:
        if image.is_kind(kind) and image.entities.get("ses") == file.entities.get("ses"):
            shared = image.entities.items() & file.entities.items()
            ranked.setdefault((len(shared), -len(image.entities)), []).append(image)
    if not ranked:
        fix = "Add one, or build the library from the images that all sessions have, with --series"
        raise Refusal(file.path, f"its session has no {kind} image", fix)
    first, *rivals = ranked[max(ranked)]
    if rivals:
        problem = f"may go with {first.path.name} or {rivals[0].path.name}"
        raise Refusal(file.path, problem, "Name the entity too, as in --series run-1_T1w")
    return first


def is_a_suffix(kind: str) -> bool:
    """Whether a channel's name says which contrast it has, as `MRI` or `zscore` do not."""
    known = "t1", "t2", "t2star", "pd", "flair", "ct", "pet", "dwi", "unit1", "angio"
    return kind.rpartition("_")[2].casefold().removesuffix("w") in known
