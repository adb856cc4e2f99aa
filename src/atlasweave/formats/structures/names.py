"""Which names mean the same structure."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain

from atlasweave.formats.files import folded
from atlasweave.image.volumes import Structure

_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_WORD = re.compile(r"[lr]\d+|\d+|[^\W\d_]+|-$|[^\w\s.,:;()\[\]{}\"-]")
"""L1 is a vertebra, and no side. Signs such as + and % are words, since they carry meaning."""
_SIDES = {"l": "left", "lt": "left", "left": "left", "r": "right", "rt": "right", "right": "right"}
_OPPOSITES = {"l": "r", "r": "l", "lt": "rt", "rt": "lt", "left": "right", "right": "left"}
_JOINED_SIDE = re.compile(r"^(left|right)|(left|right)$")
_DECORATIONS = frozenset(
    ("mask", "seg", "segm", "segmentation", "label", "labels", "labelmap", "roi", "contour", "gt")
)


def name_key(name: str) -> str:
    """Equal for one name in any case and with any separators: `Left kidney`, `LEFT_KIDNEY`."""
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", folded(name).strip())


def side_and_words(name: str) -> tuple[str, list[str]]:
    """`left`, `right` or nothing, and the other words that carry meaning, in lower case."""
    words = _WORD.findall(_WORD_START.sub(" ", unicodedata.normalize("NFKC", name)).casefold())
    kept = [word for word in words if word not in _DECORATIONS]
    if any(word.isalpha() for word in kept) or any(re.match(r"[lr]\d", word) for word in kept):
        words = kept
    sides = [word for word in words if word in _SIDES]
    side = _SIDES[sides[0]] if len(sides) == 1 else ""
    return side, [word for word in words if not (side and word in _SIDES)]


def on_other_side(name: str) -> str | None:
    """`Kidney_R` for `Kidney_L`, in the same spelling. None unless the name has one side."""
    side, _, rest = undecorated(name).partition(" ")
    if side not in _OPPOSITES or _JOINED_SIDE.search(rest):
        return None
    for match in re.finditer("left|right|lt|rt|l|r", name, re.IGNORECASE):
        other = _OPPOSITES[(word := match[0]).lower()]
        other = other.upper() if word.isupper() else other.title() if word.istitle() else other
        candidate = name[: match.start()] + other + name[match.end() :]
        if undecorated(candidate) == f"{_OPPOSITES[side]} {rest}":
            return candidate
    return None


def undecorated(name: str) -> str:
    """Equal also for `LeftKidney`, `Kidney (L)` and `kidney_lt_mask`. Sides and numbers count."""
    side, rest = side_and_words(name)
    if not (side or rest):
        return name_key(name)
    text = "".join(re.sub(r"\d+", r"\g<0>.", word) for word in rest)
    if not side and (joined := _JOINED_SIDE.search(text)):
        side, text = joined[0], _JOINED_SIDE.sub("", text, count=1)
    return f"{side} {text}"


def namesakes_among(
    known: Sequence[Structure], *files: Sequence[Structure]
) -> tuple[dict[str, str], dict[str, Structure]]:
    """The `matching_keys` of all names, and the known structures by those of theirs."""
    names = {
        alias: structure
        for structure in known
        for alias in structure.aliases
        if undecorated(alias) != undecorated(structure.name)
    } | {structure.name: structure for structure in known}
    # Two spellings of one alias must not look like two structures that differ in decoration.
    distinct = {(undecorated(name), structure.name): name for name, structure in names.items()}
    spellings = [[name] for name in names] + [[s.name for s in file] for file in files]
    keys = matching_keys([distinct.values(), *spellings])
    return keys, {keys[name]: structure for name, structure in names.items()}


def matching_keys(sources: Iterable[Iterable[str]]) -> dict[str, str]:
    """For each name in some files, a key that it shares with the names of the same structure.

    Where one file has both `brain` and `brain_mask`, the decoration is what tells them apart.
    """
    names = [set(source) for source in sources]
    # Names that differ only in case are one, even if only one of them shows where words start.
    plain = {name_key(name): undecorated(name) for name in sorted(chain(*names), reverse=True)}
    ambiguous = set()
    for source in names:
        counts = Counter(plain[spelling] for spelling in set(map(name_key, source)))
        ambiguous |= {key for key, count in counts.items() if count > 1}
    keys = {
        spelling: f"={spelling}" if key in ambiguous else key for spelling, key in plain.items()
    }
    return {name: keys[name_key(name)] for name in chain(*names)}


def without_case_name(names: Sequence[str], case_names: Collection[str]) -> list[str]:
    """`s01_liver` is `liver`, if every name of case `s01` starts, or ends, like that."""
    for case in case_names:
        patterns = [rf"{re.escape(case)}[\s_.-]+(.+)"]
        if not case.isdecimal():  # rib_1 may be the only mask of case 1
            patterns.append(rf"(.+?)[\s_.-]+{re.escape(case)}")
        for pattern in patterns:
            matches = [re.fullmatch(pattern, name, re.IGNORECASE) for name in names]
            if all(matches):
                return [match[1] for match in matches if match]
    return list(names)
