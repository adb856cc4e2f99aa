"""What a new build must keep of the library that it replaces."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from atlasweave.formats.files import listed
from atlasweave.formats.structures.lists import is_named
from atlasweave.formats.structures.names import undecorated
from atlasweave.image.volumes import Structure
from atlasweave.library.atlas import Atlas
from atlasweave.library.inventory import identities
from atlasweave.library.manifest import AtlasEntry, ManifestError, read_manifest
from atlasweave.library.model_labelled import by_persons
from atlasweave.library.subjects import grouped_by_subject
from atlasweave.runtime.errors import InputError

_NAMELESS = "recovered-"


@dataclass(frozen=True)
class Predecessor:
    """All that a library's folder holds, however damaged its manifest is."""

    folder: Path
    listed_atlases: tuple[Atlas, ...]
    unlisted_atlases: tuple[Atlas, ...]
    """Those that only their own folders know of, as the manifest was damaged, lost or edited."""
    structures: tuple[Structure, ...]
    is_mirrored: bool

    @classmethod
    def of(cls, folder: Path) -> Predecessor:
        atlases: tuple[Atlas, ...] = ()
        structures: dict[int, Structure] = {}
        is_mirrored = False
        with suppress(ManifestError):
            manifest = read_manifest(folder)
            atlases, is_mirrored = manifest.stored_atlases(folder), manifest.mirror is not None
            structures = {structure.id: structure for structure in manifest.structures}
        listed_folders, unlisted = {atlas.folder for atlas in atlases}, []
        for path, identity in identities(folder).items():
            if identity and path not in listed_folders:
                unlisted += [entry.atlas(folder, ()) for entry in identity.atlases]
                structures = {s.id: s for s in identity.structures} | structures
            elif not atlases:  # beside a whole manifest of format 1, it was removed by the user
                unlisted.append(_nameless(path).atlas(folder, ()))
        return cls(folder, atlases, tuple(unlisted), tuple(structures.values()), is_mirrored)

    def without_model_labelled(self) -> Predecessor:
        """Those are nobody's work, so no build has to keep them."""
        return replace(
            self,
            listed_atlases=by_persons(self.listed_atlases),
            unlisted_atlases=by_persons(self.unlisted_atlases),
        )

    def refuse_to_lose(self, new: Sequence[Atlas]) -> None:
        """Refuse a build that would drop or replace an atlas which may exist nowhere else."""
        by_name = {atlas.name: atlas for atlas in new}
        if lacking := [old.name for old in self.listed_atlases if old.name not in by_name]:
            problem = f"atlases that the data set lacks ({listed(lacking)})"
        elif differing := [
            old.name for old in self.listed_atlases if not _supersedes(by_name[old.name], old)
        ]:
            problem = f"other atlases than the data set's of the same name ({listed(differing)})"
        else:
            return
        raise InputError(
            f"{self.folder}: this library has {problem}. "
            "Build into another folder, or pass --overwrite to drop them."
        )

    def rescued(self, new: Sequence[Atlas]) -> list[Atlas]:
        """The unlisted atlases that the data set lacks. Each takes the place of a new namesake."""
        by_name, kept = {atlas.name: atlas for atlas in new}, []
        taken = {atlas.name for atlas in self.listed_atlases}
        for old in filter(Atlas.is_whole, self.unlisted_atlases):
            if old.name.startswith(_NAMELESS):
                is_spare = any(are_equal(atlas, old) for atlas in new)
            else:
                is_spare = old.name in by_name and _supersedes(by_name[old.name], old)
            if not is_spare:
                name = _nameless(old.folder).name if old.name in taken else old.name
                taken.add(name)
                kept.append(replace(old, name=name, added=True))
        return kept

    def superseded(self) -> list[Atlas]:
        """What a build that went ahead has kept or replaced. It leaves damaged strays alone."""
        return [*self.listed_atlases, *filter(Atlas.is_whole, self.unlisted_atlases)]

    def with_earlier_names(self, structures: Iterable[Structure]) -> tuple[Structure, ...]:
        """Names stay, unless the data set gives one that the structure has never had."""
        earlier = {structure.id: structure for structure in self.structures}
        result = []
        for new in structures:
            old = earlier.get(new.id, new)
            is_alias = undecorated(new.name) in map(undecorated, old.aliases)
            if is_alias or new.name == old.name or not is_named(new):
                aliases = tuple(
                    a for a in dict.fromkeys(old.aliases + new.aliases) if a != old.name
                )
                new = replace(new, name=old.name, colour=new.colour or old.colour, aliases=aliases)
            result.append(new)
        return tuple(result)


def are_equal(first: Atlas, second: Atlas) -> bool:
    """Whether voxels, geometry and labels are, even if one was stored by an earlier release."""
    if first.folder == second.folder:
        return True
    first, second = first.as_given, second.as_given
    return (
        first.orientation.grid.matches(second.orientation.grid)
        and np.array_equal(first.annotation().labels.voxels, second.annotation().labels.voxels)
        and np.array_equal(np.asarray(first.annotated()), np.asarray(second.annotated()))
        and np.array_equal(first.scan().channels, second.scan().channels, equal_nan=True)
    )


def _supersedes(new: Atlas, old: Atlas) -> bool:
    """A data set may correct its own atlases, but not those that were added."""
    if new.folder == old.folder:
        return True
    if not old.is_whole():
        return not old.added
    if old.added:
        return are_equal(new, old)
    pair = [replace(atlas.as_given, subject=None, structure_ids=atlas.ids) for atlas in (new, old)]
    return len(grouped_by_subject(pair)) == 1


def _nameless(folder: Path) -> AtlasEntry:
    return AtlasEntry(_NAMELESS + folder.name[:8], folder.name)
