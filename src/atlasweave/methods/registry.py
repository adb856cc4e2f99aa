"""The methods by name. A method's module is imported when it is first chosen."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from importlib import import_module
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from types import ModuleType, NoneType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from atlasweave import __version__
from atlasweave.runtime.atomic import files_under
from atlasweave.runtime.errors import InputError
lazy from atlasweave.image.target import Target
lazy from atlasweave.library.library import Library
lazy from atlasweave.methods.estimate import Estimate
lazy from atlasweave.runtime.hashes import digest, file_hash

DEFAULT_METHOD = "auto"
DEFAULT_PRESET = "default"

PATCH_METHOD_NAMES = ("geodesic", "euclidean", "coordinates", "window")
_MODULES = {
    DEFAULT_METHOD: "auto",
    **dict.fromkeys(("svf", "label-forest", "regression-forest", "affine"), "forests.methods"),
    **dict.fromkeys(PATCH_METHOD_NAMES, "patches.methods"),
}
METHOD_NAMES = tuple(_MODULES)

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", NoneType: "none"}


@dataclass(frozen=True)
class Method:
    """A method with all its options settled."""

    name: str
    options: Any

    def __call__(self, library: Library, target: Target) -> Estimate:
        return _module(self.name).METHODS[self.name](library, target, self.options)

    @property
    def learns(self) -> bool:
        """Whether it uses what `build` prepares and learns."""
        return self.name == DEFAULT_METHOD

    @property
    def takes_help(self) -> bool:
        """Whether it uses a rough segmentation and landmarks."""
        return self.name in PATCH_METHOD_NAMES

    @property
    def fingerprint(self) -> str:
        """A name for the release, the method, its options and the files that those name."""
        paths = [own for own in asdict(self.options).values() if isinstance(own, Path)]
        files = [file for path in paths for file in (files_under(path) or [path])]
        return digest(__version__, self, [(file.name, file_hash(file)) for file in files])


def choose_method(
    name: str, *, preset: str = DEFAULT_PRESET, options: Mapping[str, object] | None = None
) -> Method:
    """A method's preset, with some of its fields changed."""
    return Method(name, choose_options(name, presets_of(name), preset, options or {}))


def presets_of(name: str) -> Mapping[str, Any]:
    return _module(name).PRESETS[name]


def choose_options(
    owner: str, presets: Mapping[str, Any], preset: str, changes: Mapping[str, object]
) -> Any:
    """A preset's dataclass with changes, whose values may be text from a command line."""
    if preset not in presets:
        raise InputError(f"{owner} has no preset '{preset}'. Choose from: {', '.join(presets)}.")
    options = presets[preset]
    hints = get_type_hints(type(options))
    known = [field.name for field in fields(options)]
    values = {}
    for given, value in changes.items():
        name = given.replace("-", "_")
        if name not in known:
            choices = f"Choose from: {', '.join(known)}." if known else "It has none."
            raise InputError(f"{owner} has no option '{given}'. {choices}")
        try:
            values[name] = _converted(value, hints[name])
        except ValueError:
            raise InputError(
                f"Option {name} of {owner} must be {_described(hints[name])}, not '{value}'."
            ) from None
    return replace(options, **values)


def parse_changes(assignments: Iterable[str]) -> dict[str, str]:
    """Texts of the form `field=value`."""
    changes = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"'{assignment}' sets nothing. Write an option as field=value.")
        changes[name.strip()] = value.strip()
    return changes


def _module(name: str) -> ModuleType:
    if name not in _MODULES:
        raise InputError(f"There is no method '{name}'. Choose from: {', '.join(METHOD_NAMES)}.")
    return import_module(f"atlasweave.methods.{_MODULES[name]}")


def _converted(value: Any, kind: Any) -> object:
    is_text = isinstance(value, str)
    if get_origin(kind) is Literal:
        return get_args(kind)[[str(choice) for choice in get_args(kind)].index(str(value))]
    if NoneType in get_args(kind):
        is_none = value is None or (is_text and value.lower() == "none")
        (other,) = set(get_args(kind)) - {NoneType}
        return None if is_none else _converted(value, other)
    if kind is bool and str(value).lower() in _TRUTHS:
        return _TRUTHS[str(value).lower()]
    if kind is int and (is_text or isinstance(value, Integral)):
        return int(value)
    if kind is float and (is_text or isinstance(value, Real)) and math.isfinite(float(value)):
        return float(value)
    if kind is Path and isinstance(value, str | PathLike):
        return Path(value).expanduser().absolute()
    if kind is str and is_text:
        return value
    raise ValueError(value)


def _described(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "one of " + ", ".join(map(str, get_args(kind)))
    if choices := get_args(kind):
        return " or ".join(map(_described, choices))
    return _KINDS.get(kind, "text")
