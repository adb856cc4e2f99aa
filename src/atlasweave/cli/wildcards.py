"""Wildcards that no shell has expanded: on Windows, in quotes, or from a job's script.

Typer's own expansion, on Windows, also rewrites names and options' values, and would read
`scan1.nii` when given `scan[1].nii`.
"""

import glob
import os
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

from typer import Typer
from typer.core import TyperArgument, TyperOption
from typer.main import get_command


def expand_wildcards(app: Typer, words: list[str]) -> list[str]:
    """Put the sorted matches of `*` and `?` in place of each argument that stands for paths."""
    if not any(map(_has_wildcard, words)):
        return words
    group: Any = get_command(app)
    if words[0] not in group.commands:
        return words
    parameters = group.commands[words[0]].params
    arguments = [parameter for parameter in parameters if isinstance(parameter, TyperArgument)]
    options = [parameter for parameter in parameters if isinstance(parameter, TyperOption)]
    take_values = {name for option in options if not option.is_flag for name in option.opts}

    expanded, position = words[:1], 0
    for previous, word in pairwise(words):
        if word.startswith("-") or previous in take_values or not arguments:
            expanded.append(word)
            continue
        argument = arguments[min(position, len(arguments) - 1)]
        matches = _matches(word) if _is_path(argument.type_descriptor.annotation) else [word]
        expanded += matches
        position += len(matches)
    return expanded


def _is_path(kind: Any) -> bool:
    return Path in (kind, *get_args(kind))


def _has_wildcard(word: str) -> bool:
    return "*" in word or "?" in word


def _matches(word: str) -> list[str]:
    """A word that is a file's name, or that matches nothing, stays as it is."""
    path = os.path.expanduser(word)  # noqa: PTH111 (Path would drop a final slash)
    if not _has_wildcard(word) or os.path.lexists(path):
        return [word]
    found = glob.glob(path.replace("[", "[[]"), recursive=True)  # noqa: PTH207
    # A match that began with a dash would be taken for an option.
    return [os.curdir + os.sep + name if name[0] == "-" else name for name in sorted(found)] or [
        word
    ]
