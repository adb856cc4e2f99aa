"""What a page asks to have saved. It sends these in order, and again if it misses an answer."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from atlasweave.results.verdicts import Decision
from atlasweave.runtime.errors import InputError

Count = Annotated[int, Meta(ge=0)]
Axis = Annotated[int, Meta(ge=0, le=2)]


class Unseen(InputError):
    """A change that holds only for labels that are gone. Sending it again cannot help."""


class Change(Struct, kw_only=True):
    id: str
    name: str
    seen: str = ""
    """The labels that the page showed: their revision, or the id of the change that made them."""


class Stroke(Change):
    image: str
    """The fingerprint of the scan that it was drawn on."""
    axis: Axis
    index: Count
    runs: list[tuple[Count, Count]]
    """The first pixel and the length of each, counted row by row."""
    changes: dict[Count, Count]
    """What each label value turns into."""
    frame: Count = 0


class HistoryStep(Change):
    direction: Literal["undo", "redo"]


class Judgement(Change):
    decision: Decision


class Comment(Change):
    comment: Annotated[str, Meta(max_length=2000)]
