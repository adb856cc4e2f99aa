"""The methods by name. A method's module is imported when it is first chosen."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from types import ModuleType, NoneType
from typing import Any, Literal, get_args, get_origin, get_type_hints

lazy import msgspec

from atlasweave import __version__
from atlasweave.runtime.atomic import files_under
from atlasweave.runtime.errors import InputError
lazy from atlasweave.image.target import Target
lazy from atlasweave.library.library import Library
lazy from atlasweave.methods import auto
lazy from atlasweave.methods.estimate import Estimate
lazy from atlasweave.methods.forests import methods as forest_methods
lazy from atlasweave.methods.patches import methods as patch_methods
lazy from atlasweave.runtime.hashes import digest, file_hash

DEFAULT_METHOD = "auto"
DEFAULT_PRESET = "default"

PATCH_METHOD_NAMES = ("geodesic", "euclidean", "coordinates", "window")
_FOREST_METHOD_NAMES = ("svf", "label-forest", "regression-forest", "affine")
METHOD_NAMES = (DEFAULT_METHOD, *_FOREST_METHOD_NAMES, *PATCH_METHOD_NAMES)

# msgspec knows true and false.
_WORDS = {"none": None, "yes": True, "no": False}
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    NoneType: "none",
    Path: "a path",
}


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
    def paths(self) -> list[Path]:
        """The files and folders that its options name."""
        return [value for value in asdict(self.options).values() if isinstance(value, Path)]

    @property
    def fingerprint(self) -> str:
        """A name for the release, the method, its options and the files that those name."""
        files = [file for path in self.paths for file in (files_under(path) or [path])]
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
    if name not in METHOD_NAMES:
        raise InputError(f"There is no method '{name}'. Choose from: {', '.join(METHOD_NAMES)}.")
    if name in PATCH_METHOD_NAMES:
        return patch_methods
    return forest_methods if name in _FOREST_METHOD_NAMES else auto


def _converted(value: Any, kind: Any) -> object:
    for reading in _readings(value):
        with suppress(msgspec.ValidationError):
            converted = msgspec.convert(reading, kind, strict=False, dec_hook=_decoded_path)
            if not isinstance(converted, float) or math.isfinite(converted):
                return converted
    raise ValueError(value)


def _readings(value: Any) -> Iterator[object]:
    """What a value may stand for, in the types that msgspec converts."""
    if not isinstance(value, str):
        yield value.tolist() if hasattr(value, "tolist") else value  # NumPy's scalars
        return
    if value.lower() in _WORDS:
        yield _WORDS[value.lower()]
    yield value
    with suppress(ValueError):
        yield float(value)  # msgspec reads only JSON's numbers, and so not .5 or +3


def _decoded_path(kind: type[Path], value: Any) -> Path:
    return kind(value).expanduser().absolute()


def _described(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "one of " + ", ".join(map(str, get_args(kind)))
    if choices := get_args(kind):
        return " or ".join(map(_described, choices))
    return _KINDS.get(kind, "text")
