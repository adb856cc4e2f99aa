"""Typed JSON files, which msgspec checks and converts.

The text goes through `json`, as msgspec's codec refuses both a byte order mark and the lone
surrogates that stand for the bytes of a file name that is not UTF-8.
"""

import json

import msgspec


def decoded[Value](data: bytes, kind: type[Value]) -> Value:
    """Raises a ValueError that names the line or the field."""
    return msgspec.convert(json.loads(data), kind, str_keys=True)


def encoded(value: object) -> bytes:
    # NumPy's scalars become Python's.
    fields = msgspec.to_builtins(value, enc_hook=lambda scalar: scalar.item())
    return json.dumps(fields, indent=1).encode()
