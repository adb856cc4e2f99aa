"""Messages and tables as plain, unwrapped text. Results go to stdout, all else to stderr."""

import logging
import re
import sys
from collections.abc import Iterable, Sequence

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_FIGURES = re.compile(r"[-+<\d.,\[\] e%]*")


def say(text: str) -> None:
    print(_harmless(text))


def say_aside(text: str) -> None:
    print(_harmless(text), file=sys.stderr)


def warn(notes: Iterable[str]) -> None:
    for note in notes:
        say_aside(f"warning: {note}")


def error(message: str) -> None:
    for line in message.splitlines():
        say_aside(f"error: {line}")


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Columns of figures are aligned to the right."""
    columns = []
    for heading, *cells in zip(header, *rows, strict=True):
        width = max(map(len, (heading, *cells)))
        align = str.rjust if all(map(_FIGURES.fullmatch, cells)) else str.ljust
        columns.append([align(text, width) for text in (heading, "-" * width, *cells)])
    say(title)
    for line in zip(*columns, strict=True):
        say("  ".join(line).replace("\n", " ").rstrip())
    say("")


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def _harmless(text: str) -> str:
    """Names from files must not steer the terminal."""
    return _CONTROL.sub("?", text)


class WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn([record.getMessage()])
