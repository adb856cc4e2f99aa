"""`library.json`, in every format version so far: later ones only add fields."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert, field

from atlasweave.image.annotation import label_values
from atlasweave.image.axis_order import AxisOrder
from atlasweave.image.volumes import Structure
from atlasweave.library.atlas import Atlas, Labeller
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.json_files import decoded

FORMAT_VERSION = 2
MANIFEST = "library.json"
ATLASES = "atlases"
FINGERPRINTS = "[0-9a-f]" * 20
"""What the folders that are named after their contents look like."""
MARKER = ".atlasweave"
"""Written first, so that an unfinished library can be told from somebody else's folder."""

_BUILD_AGAIN = "run `build` again, which keeps every stored atlas"

Fingerprint = Annotated[str, Meta(pattern=r"^[0-9a-f]{20}\Z")]
"""A folder's name. Anything else could lead outside the library."""


class ManifestError(InputError):
    """The folder is a library, but its manifest is missing or cannot be read."""


class AtlasEntry(Struct, frozen=True):
    """What an `Atlas` has besides its folder's contents."""

    name: Annotated[str, Meta(min_length=1)]
    fingerprint: Fingerprint
    subject: str | None = None
    labelled_by: Labeller = "person"
    added: bool = True
    """Format 1 does not say, so any of its atlases may have been."""
    axis_order: AxisOrder = field(default_factory=AxisOrder)

    @classmethod
    def of(cls, atlas: Atlas) -> AtlasEntry:
        facts = atlas.subject, atlas.labelled_by, atlas.added, atlas.axis_order
        return cls(atlas.name, atlas.fingerprint, *facts)

    def atlas(self, library: Path, structures: tuple[Structure, ...]) -> Atlas:
        folder, values = library.absolute() / ATLASES / self.fingerprint, label_values(structures)
        facts = self.subject, self.labelled_by, self.added, self.axis_order
        return Atlas(self.name, folder, values, *facts)


class _Header(Struct, frozen=True):
    format_version: Annotated[int, Meta(ge=1)]


class Manifest(_Header, frozen=True, kw_only=True):
    written_by: str = ""
    edition: int = 0
    """Of the code that derived the settings and the learned arrays."""
    structures: tuple[Structure, ...]
    settings: dict[str, Any]
    """Their fields differ between editions."""
    atlases: Annotated[tuple[AtlasEntry, ...], Meta(min_length=1)]
    learned: Fingerprint
    atlas_dice: dict[str, dict[int, float]]
    mirror: dict[int, int] | None = None
    """If the atlases are also used mirrored, the label values that change, and into what."""
    is_chosen: bool = False
    """Whether the data set had further structures, or might have had, that were not wanted."""

    def __post_init__(self) -> None:
        names, ids = [entry.name for entry in self.atlases], [s.id for s in self.structures]
        for kind, values in ("atlas name", names), ("structure id", ids):
            if repeated := [value for value, count in Counter(values).items() if count > 1]:
                raise ValueError(f"The {kind} {repeated[0]} occurs twice")
        exchanged = self.mirror or {}
        if unknown := {*exchanged, *exchanged.values()} - set(label_values(self.structures)):
            raise ValueError(f"The mirrored label {min(unknown)} belongs to no structure")
        for structure in self.structures:
            if not all(0 <= part <= 255 for part in structure.colour or ()):
                raise ValueError(f"The colour of {structure.name} lies outside 0 to 255")

    def stored_atlases(self, folder: Path) -> tuple[Atlas, ...]:
        return tuple(entry.atlas(folder, self.structures) for entry in self.atlases)

    def seed(self, folder: Path) -> int:
        """The one setting that the user chose."""
        try:
            return convert(self.settings.get("seed", 0), Annotated[int, Meta(ge=0, lt=2**31)])
        except ValidationError as error:
            raise damaged(folder, f"seed: {error}") from error


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).exists():
        if is_library(folder):
            raise ManifestError(
                f"{folder}: this library is unfinished, or its {MANIFEST} was lost. "
                f"To mend it, {_BUILD_AGAIN}."
            )
        if folder.is_file():
            raise InputError(
                f"{folder}: not a library, but a file. Give the library's folder first."
            )
        cause = f"it has no {MANIFEST}" if folder.exists() else "there is no such folder"
        raise InputError(f"{folder}: not a library, as {cause}. Make one with `atlasweave build`.")
    data = (folder / MANIFEST).read_bytes()
    try:
        if (version := decoded(data, _Header).format_version) <= FORMAT_VERSION:
            return decoded(data, Manifest)
    except ValueError as error:
        raise damaged(folder, str(error)) from error
    raise InputError(
        f"{folder}: this library is from a newer release of atlasweave (format version "
        f"{version}; this release reads up to {FORMAT_VERSION}). "
        "Upgrade atlasweave, or build the library again in another folder."
    )


def is_library(folder: Path) -> bool:
    """Whether atlasweave made the folder, however little of it is whole."""
    return (folder / MARKER).exists() or any(folder.glob(f"{ATLASES}/{FINGERPRINTS}/atlas.json"))


def damaged(folder: Path, cause: str) -> ManifestError:
    return ManifestError(
        f"{folder / MANIFEST}: the library is damaged, as this file is not valid ({cause}). "
        f"Correct it, or {_BUILD_AGAIN}."
    )
