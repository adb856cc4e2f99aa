"""Typed JSON files, which msgspec checks and converts.

The text goes through `json`, as msgspec's codec refuses both a byte order mark and the lone
surrogates that stand for the bytes of a file name that is not UTF-8.
"""

import json
from pathlib import Path, PurePath
from typing import Any

import msgspec


def decoded[Value](data: bytes, kind: type[Value]) -> Value:
    """Raises a ValueError that names the line or the field."""
    return msgspec.convert(json.loads(data), kind, str_keys=True)


def encoded(value: object) -> bytes:
    return json.dumps(msgspec.to_builtins(value, enc_hook=_plain), indent=1).encode()


def read_typed[Value](path: Path, kind: type[Value]) -> Value | None:
    """The file's value; None if it is missing, damaged or of another kind."""
    try:
        return decoded(path.read_bytes(), kind)
    except OSError, ValueError:
        return None


def write_typed(path: Path, value: object) -> None:
    path.write_bytes(encoded(value))


def _plain(value: Any) -> object:
    """A NumPy scalar's number, or a path's last part: files are shared, and folders name people."""
    return value.name if isinstance(value, PurePath) else value.item()
