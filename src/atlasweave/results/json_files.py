"""Dataclasses as JSON files.

msgspec checks and converts the fields. The text goes through `json`, because msgspec's own codec
refuses lone surrogates, which a message holds if it names a file whose name is not UTF-8.
"""

import json
from pathlib import Path, PurePath

import msgspec


def read_typed[Value](path: Path, kind: type[Value]) -> Value | None:
    """The file's value; None if it is missing, damaged or of another kind."""
    try:
        return msgspec.convert(json.loads(path.read_bytes()), kind, str_keys=True)
    except OSError, ValueError:
        return None


def write_typed(path: Path, value: object) -> None:
    """A path is written as its last part, since results are shared and folders name people."""
    fields = msgspec.to_builtins(value, enc_hook=_file_name)
    path.write_text(json.dumps(fields, indent=1), encoding="utf-8")


def _file_name(path: PurePath) -> str:
    return path.name
