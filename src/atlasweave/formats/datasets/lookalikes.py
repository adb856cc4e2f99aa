"""Names in different cases that may mean one structure. They are only ever suggested."""

import re
from collections.abc import Collection, Mapping
from difflib import SequenceMatcher

from atlasweave.formats.structures.names import side_and_words

_LIKE_SPELLING = 0.85
"""Oesophagus and Esophagus reach this; Lung and Lens are far from it."""
_SHORTEST_STEM = 3


def lookalikes(cases_by_name: Mapping[str, Collection[str]]) -> list[list[str]]:
    """Groups of similar names, each led by its commonest. No case has two names of a group."""
    groups: list[tuple[list[str], set[str]]] = []
    parsed = {name: side_and_words(name) for name in cases_by_name}
    for name in sorted(cases_by_name, key=lambda name: -len(cases_by_name[name])):
        for names, cases in groups:
            if cases.isdisjoint(cases_by_name[name]) and any(
                _are_alike(parsed[name], parsed[other]) for other in names
            ):
                names.append(name)
                cases.update(cases_by_name[name])
                break
        else:
            groups.append(([name], set(cases_by_name[name])))
    return [names for names, _ in groups if len(names) > 1]


def _are_alike(first: tuple[str, list[str]], second: tuple[str, list[str]]) -> bool:
    if _abbreviates(first, second) or _abbreviates(second, first):
        return True
    (side, words), (other_side, others) = first, second
    texts = "".join(words), "".join(others)
    if side != other_side or re.findall(r"\d+", texts[0]) != re.findall(r"\d+", texts[1]):
        return False
    fewer, more = sorted((words, others), key=len)
    is_part = bool(fewer) and all(any(_share_stem(a, b) for b in more) for a in fewer)
    return is_part or SequenceMatcher(None, *texts).ratio() >= _LIKE_SPELLING


def _abbreviates(short: tuple[str, list[str]], long: tuple[str, list[str]]) -> bool:
    """Whether one name is the other's initials, with its side first or last."""
    side, initials = long[0][:1], "".join(word[0] for word in long[1])
    spellings = {side + initials, initials + side} if not short[0] else {initials}
    has_side = short[0] in ("", long[0])
    return has_side and len(side + initials) > 1 and "".join(short[1]) in spellings


def _share_stem(first: str, second: str) -> bool:
    short, long = sorted((first, second), key=len)
    return first == second or (len(short) >= _SHORTEST_STEM and long.startswith(short))
