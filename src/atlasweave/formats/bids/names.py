"""File names such as `sub-01_ses-2_acq-fast_T1w.nii.gz`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from atlasweave.formats.files import ending_of

_LABEL_SUFFIX = re.compile(r"(d?seg|mask|labels?|roi)(-\w+)?")
_OTHER_SUFFIXES = ("defacemask", "probseg", "softseg")


@dataclass(frozen=True, eq=False)
class BidsFile:
    path: Path
    entities: Mapping[str, str]
    suffixes: tuple[str, ...]
    """One, unless the name of a label file goes on from its image's: `T2w_seg-manual`."""

    @classmethod
    def of(cls, path: Path) -> BidsFile | None:
        stem = path.name[: len(path.name) - len(ending_of(path))]
        if not (ending_of(path) and re.fullmatch(r"sub-[A-Za-z\d+]+(_[^_]+)+", stem)):
            return None
        *parts, last = stem.split("_")
        entities = dict(part.split("-", 1) for part in parts if "-" in part)
        return cls(path, entities, (*(part for part in parts if "-" not in part), last))

    @property
    def suffix(self) -> str:
        return self.suffixes[-1]

    @property
    def is_labels(self) -> bool:
        return bool(_LABEL_SUFFIX.fullmatch(self.suffix))

    @property
    def is_image(self) -> bool:
        """Phase images and probability maps show no anatomy to label."""
        is_magnitude = self.entities.get("part", "mag") == "mag"
        return is_magnitude and not self.is_labels and self.suffix not in _OTHER_SUFFIXES

    def is_kind(self, kind: str) -> bool:
        """A kind is a suffix after any entities, as `acq-fast_T1w`. `t1` stands for `T1w` too."""
        *entities, suffix = kind.strip().split("_")
        mine = {f"{key}-{value}" for key, value in self.entities.items()}
        return _plain(suffix) == _plain(self.suffix) and mine.issuperset(entities)


def subject_and_session(name: str) -> tuple[str | None, str | None]:
    """As in `participants.tsv`, with their prefixes, which also keep leading zeros in a table."""
    found = re.match(r"(sub-[A-Za-z\d+]+)(?:_(ses-[A-Za-z\d+]+))?(?=[_.]|$)", name)
    return (found[1], found[2]) if found else (None, None)


def _plain(suffix: str) -> str:
    return suffix.casefold().removesuffix("w")
