"""Names that keep the segments of SEG and RTSTRUCT files apart where their labels do not."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pydicom import Dataset

from atlasweave.formats.files import one_line
from atlasweave.formats.structures.names import name_key

_SIDES = {"7771000": "Left", "G-A101": "Left", "24028007": "Right", "G-A100": "Right"}
"""SNOMED CT's codes, and the older ones of SNOMED RT."""
_SIDE_WORD = re.compile(r"(?<![a-z])(left|right|[lr][th]?)(?![a-z])", re.IGNORECASE)
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_CODES = (
    ("SegmentedPropertyTypeCodeSequence", "SegmentedPropertyTypeModifierCodeSequence"),
    ("AnatomicRegionSequence", "AnatomicRegionModifierSequence"),
)


@dataclass(frozen=True)
class Naming:
    label: str
    details: tuple[str, str, str]
    """What may tell it from a namesake, best first: modifiers, a description and coded terms."""


def segment_naming(segment: Dataset) -> Naming:
    """A side always joins the label: a case with one kidney must match a case with two."""
    label = _text(segment, "SegmentLabel") or f"label_{segment.SegmentNumber}"
    terms: list[str] = []
    modifiers: list[str] = []
    for keyword, modifier_keyword in _CODES:
        codes = list(segment.get(keyword) or ())
        terms += _meanings(codes)
        for holder in (segment, *codes):  # older writers put modifiers beside their code
            modifiers += _meanings(holder.get(modifier_keyword) or ())
    sides = {modifier.title() for modifier in modifiers} & set(_SIDES.values())
    if len(sides) == 1 and not _SIDE_WORD.search(_CAMEL_CASE.sub(" ", label)):
        label = f"{label} {sides.pop()}"
    modified, coded = (" ".join(dict.fromkeys(words)) for words in (modifiers, terms))
    return Naming(label, (modified, _text(segment, "SegmentDescription"), coded))


def roi_naming(roi: Dataset) -> Naming:
    label = _text(roi, "ROIName") or f"label_{roi.ROINumber}"
    return Naming(label, ("", _text(roi, "ROIDescription"), ""))


def distinct_names(namings: Sequence[Naming]) -> list[str]:
    """Lengthen equal labels by the details in which they differ. Full namesakes stay equal."""
    names = [naming.label for naming in namings]
    for details in zip(*(naming.details for naming in namings), strict=True):
        namesakes = defaultdict(list)
        for n, name in enumerate(names):
            namesakes[name_key(name)].append(n)
        for group in namesakes.values():
            if len({name_key(details[n]) for n in group}) > 1:
                for n in group:
                    repeats = name_key(details[n]).startswith(name_key(names[n]))
                    names[n] = details[n] if repeats else f"{names[n]} {details[n]}".strip()
    return names


def _meanings(codes: Sequence[Dataset]) -> Iterator[str]:
    return (_SIDES.get(code.get("CodeValue")) or _text(code, "CodeMeaning") for code in codes)


def _text(item: Dataset, keyword: str) -> str:
    return one_line(str(item.get(keyword) or ""))
