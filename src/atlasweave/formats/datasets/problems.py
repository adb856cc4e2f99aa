"""What is wrong with a data set."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from atlasweave.formats.files import Refusal, printable
from atlasweave.runtime.errors import InputError


@dataclass(frozen=True)
class Problem:
    severity: Literal["error", "warning"]
    """An error stops a build."""
    file: str
    problem: str
    fix: str

    def __str__(self) -> str:
        return f"{self.file}: {self.problem}. {self.fix}."


def error(file: object, problem: str, fix: str) -> Problem:
    return Problem("error", *map(printable, (str(file), problem, fix)))


def warning(file: object, problem: str, fix: str) -> Problem:
    return Problem("warning", *map(printable, (str(file), problem, fix)))


@contextmanager
def collecting(problems: list[Problem]) -> Iterator[None]:
    """A refusal ends the block, and is added to the list."""
    try:
        yield
    except Refusal as refusal:
        problems.append(error(refusal.file, refusal.problem, refusal.fix))


def warnings_among(problems: Sequence[Problem]) -> tuple[str, ...]:
    """Raises all the errors at once, if there are any."""
    if errors := [str(problem) for problem in problems if problem.severity == "error"]:
        raise InputError("\n".join(errors))
    return tuple(map(str, problems))
