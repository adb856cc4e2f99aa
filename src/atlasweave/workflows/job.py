"""What the scans of one run of `segment` share, and what comes of each."""

import errno
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from atlasweave.formats.scans import DEFAULTS, ReadOptions
from atlasweave.formats.writing import mask_names
from atlasweave.image.volumes import LabelMap
from atlasweave.library.library import Library
from atlasweave.methods.registry import Method
from atlasweave.results.checksums import FileGroup
from atlasweave.results.origin import LibraryIdentity
from atlasweave.results.records import ScanRecord, picture_name, record_name
from atlasweave.results.release_0_2 import identity_of_0_2, libraries_of_0_2
from atlasweave.results.runs import LibraryEntry
from atlasweave.results.scan_files import MASKS, NIFTI, label_files, masks_folder, probability_name
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.hashes import digest
from atlasweave.workflows.segment import Request

type Status = Literal["labelled", "up to date", "accepted", "corrected", "refined"]


@dataclass(frozen=True, eq=False)
class Job:
    """A library, a method and the outputs wanted. It is sent once to each worker of a cluster."""

    library: Library
    library_folder: Path
    method: Method
    folder: Path | None = None
    """Where results are saved. Without one, they stay in memory."""
    options: ReadOptions = DEFAULTS
    formats: tuple[str, ...] = ()
    """Besides NIfTI."""
    probabilities: bool = False
    overwrite: bool = False

    @cached_property
    def recipe(self) -> str:
        return digest(self.library.fingerprint, self.method.fingerprint)

    @cached_property
    def library_identity(self) -> LibraryIdentity:
        return LibraryIdentity.of(self.library, self.library_folder)

    @property
    def label_formats(self) -> tuple[str, ...]:
        """Those that hold all of a scan's labels in one file."""
        return NIFTI, *(kind for kind in self.formats if kind != MASKS)

    def files_of(self, name: str) -> list[str]:
        """All that this run writes for a scan."""
        structures = self.library.labelled.values() if self.probabilities else ()
        masks = mask_names([*self.library.labelled.values()]) if MASKS in self.formats else ()
        return [
            *(label_files(name)[kind] for kind in self.label_formats),
            *(f"{masks_folder(name)}/{mask}" for mask in masks),
            *(probability_name(name, structure.id) for structure in structures),
            record_name(name),
            picture_name(name),
        ]

    def has_library_of(self, group: FileGroup, record: ScanRecord | None) -> bool:
        """Whether an earlier result came from this library, as it is now or as it was then."""
        earlier = group.origin.library
        if earlier is None and record:
            earlier = identity_of_0_2(record, self._libraries_of_0_2.get(record.name), self.library)
        return earlier is None or self.library_identity.continues(earlier)

    @cached_property
    def _libraries_of_0_2(self) -> dict[str, LibraryEntry]:
        return libraries_of_0_2(self.folder) if self.folder else {}


@dataclass(frozen=True, eq=False)
class Result:
    """A scan's record, and the way to its voxels in memory or on disk."""

    record: ScanRecord
    status: Status
    path: Path | None
    labels: Callable[[], LabelMap] = field(repr=False)
    probability: Callable[[int], np.ndarray] | None = field(repr=False)
    """By label id."""
    picture: bytes | Path = field(default=b"", repr=False)
    """A JPEG, or its file."""


@dataclass(frozen=True)
class Outcome:
    """A scan has both a result and an error if only a further format failed."""

    name: str
    result: Result | None = None
    error: str = ""


def failure_message(request: Request, error: Exception, step: str = "labelled") -> str:
    """An error in the user's words. A full disk is raised again: all else would fail too."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        raise error
    source = request.source if isinstance(request.source, Path) else request.name
    if isinstance(error, InputError):
        is_named = request.name in str(error) or str(source) in str(error)
        return str(error) if is_named else f"{source}: {error}"
    if isinstance(error, MemoryError):
        return f"{source}: too large for the free memory. Try --threads 1, or crop it."
    return f"{source}: could not be {step} ({type(error).__name__}: {error})"
