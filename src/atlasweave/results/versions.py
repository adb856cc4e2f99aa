"""The versions that a scan's labels have gone through, from the model's to the latest refined.

A person may go on from any of them: an editor that was not reloaded still holds their own, and
undoing brings one back. So a new edit is measured against the version that it differs least from.
"""

import zlib
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from atlasweave.library.arrays import UNREADABLE
from atlasweave.results.checksums import CHECKSUMS
from atlasweave.results.origin import labels_fingerprint
from atlasweave.runtime.atomic import published


@dataclass(frozen=True, eq=False)
class _Round:
    """One run of `refine`. Labels are stored where they differ from the model's."""

    start: np.ndarray
    """The number of the round whose result was edited, from 1; 0 stands for the model's."""
    edited: np.ndarray
    refined: np.ndarray
    """Both have a row of flat indices and a row of label values."""
    known: np.ndarray
    """The packed mask of all voxels that a person has vouched for by now."""


@dataclass(frozen=True, eq=False)
class Start:
    """What a person began their edit from."""

    number: int
    labels: np.ndarray
    known: np.ndarray


@dataclass(frozen=True, eq=False)
class Versions:
    path: Path
    unedited: np.ndarray
    rounds: tuple[_Round, ...]

    @classmethod
    def of(cls, folder: Path, name: str, unedited: np.ndarray) -> Versions:
        """Rounds that are damaged, or that began with other labels of the model's, are dropped."""
        path, rounds = folder / CHECKSUMS / "refined" / f"{name}.npz", []
        with suppress(*UNREADABLE, BadZipFile, zlib.error), path.open("rb") as file:
            stored = np.load(file, allow_pickle=False)
            if stored["unedited"] == labels_fingerprint(unedited):
                rounds = [
                    _Round(*(stored[f"{part.name}{number}"] for part in fields(_Round)))
                    for number in range(int(stored["count"]))
                ]
        return cls(path, np.ascontiguousarray(unedited), tuple(rounds))

    def start_of(self, edited: np.ndarray) -> Start:
        changes = self._changes(edited)
        candidates = [(0, np.zeros((2, 0), np.int64))]
        for number, each in enumerate(self.rounds, 1):
            candidates += [(int(each.start), each.edited), (number, each.refined)]
        number, _ = min(reversed(candidates), key=lambda pair: _distance(pair[1], changes))
        labels, known = self._result(number)
        if number < len(self.rounds):
            # Taking back an earlier edit is an edit too.
            latest, vouched = self._result(len(self.rounds))
            known |= vouched & (latest != edited)
        return Start(number, labels, known)

    def add(self, start: Start, edited: np.ndarray, refined: np.ndarray, known: np.ndarray) -> None:
        new = _Round(
            np.array(start.number),
            self._changes(edited),
            self._changes(refined),
            np.packbits(known),
        )
        rounds = *self.rounds, new
        arrays = {
            f"{k}{n}": array for n, each in enumerate(rounds) for k, array in vars(each).items()
        }
        with published(self.path) as draft:
            model = labels_fingerprint(self.unedited)
            np.savez_compressed(draft, unedited=model, count=len(rounds), **arrays)

    def _changes(self, labels: np.ndarray) -> np.ndarray:
        indices = np.flatnonzero(labels != self.unedited)
        return np.array([indices, labels[np.unravel_index(indices, labels.shape)]], np.int64)

    def _result(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        if not number:
            return self.unedited, np.zeros(self.unedited.shape, bool)
        indices, values = self.rounds[number - 1].refined
        kind = np.promote_types(self.unedited.dtype, np.min_scalar_type(values.max(initial=0)))
        labels = self.unedited.astype(kind)
        labels.put(indices, values)
        known = np.unpackbits(self.rounds[number - 1].known, count=labels.size)
        return labels, known.view(bool).reshape(labels.shape)


def _distance(first: np.ndarray, second: np.ndarray) -> int:
    """The number of voxels in which two versions differ."""
    shared, here, there = np.intersect1d(
        first[0], second[0], assume_unique=True, return_indices=True
    )
    agreeing = np.count_nonzero(first[1, here] == second[1, there])
    return first.shape[1] + second.shape[1] - len(shared) - int(agreeing)
