"""The page's requests, checked and handed to the session."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from isal import igzip
from msgspec import Struct
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route

from atlasweave.results.origin import location_of
from atlasweave.reviewing import actions
from atlasweave.reviewing.changes import (
    Axis,
    Comment,
    Count,
    HistoryStep,
    Judgement,
    Stroke,
    Unseen,
)
from atlasweave.reviewing.session import Session
from atlasweave.reviewing.tasks import in_words
from atlasweave.reviewing.view import Layer
from atlasweave.runtime.errors import InputError

_PAGE = Path(__file__).with_name("page")
# Not left to `mimetypes`, which on Windows may call a script plain text.
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


class _Nothing(Struct):
    pass


class _Since(Struct):
    since: int = -1


class _Scan(Struct):
    name: str


class _Structure(_Scan):
    id: Count
    frame: Count = 0


class _Slice(_Scan):
    layer: Layer
    axis: Axis
    index: Count
    channel: Count = 0
    frame: Count = 0


def application(session: Session, token: str, port: int) -> Starlette:
    """Scans go by their names, which are looked up. No request holds a path."""
    index = (_PAGE / "index.html").read_text("utf-8").replace("/TOKEN/", f"/{token}/")
    folder = {
        "name": session.folder.name,
        "library": session.library.name,
        "key": location_of(session.folder),
        "port": port,
    }

    def state(asked: _Since) -> object:
        task = session.tasks.latest  # first: the rows must hold all that a finished task did
        version, rows = session.cohort.since(asked.since)
        problems = list(session.upkeep.problems.values())
        return {"version": version, "rows": rows, "task": task, "problems": problems}

    api = [
        _get("folder", _Nothing, lambda _: folder),
        _get("state", _Since, state),
        _get("scan", _Scan, lambda q: session.describe(q.name)),
        _get("structure", _Structure, lambda q: session.view(q.name).middle_of(q.id, q.frame)),
        _get(
            "slice",
            _Slice,
            lambda q: session.view(q.name).slice(q.layer, q.axis, q.index, q.channel, q.frame),
        ),
        _post("preload", _Scan, lambda q: session.preload(q.name)),
        _post("stroke", Stroke, session.edit),
        _post("history", HistoryStep, session.edit),
        _post("verdict", Judgement, session.judge),
        _post("comment", Comment, session.comment),
        _post("refine", _Scan, lambda q: actions.start_refining(session, q.name)),
        _post("uncertainty", _Scan, lambda q: actions.start_mapping(session, q.name)),
        _post("learn", _Nothing, lambda _: actions.start_learning(session)),
    ]
    files = [_file(path) for path in _PAGE.iterdir() if path.suffix in _MEDIA_TYPES]
    return Starlette(
        routes=[
            Route("/", lambda _: HTMLResponse(index)),
            Mount(f"/{token}/page", routes=files),
            Mount(f"/{token}/api", routes=api),
        ]
    )


def _file(path: Path) -> Route:
    content, media_type = path.read_bytes(), _MEDIA_TYPES[path.suffix]
    return Route(f"/{path.name}", lambda _: Response(content, media_type=media_type))


def _get[Asked](path: str, kind: type[Asked], answer: Callable[[Asked], object]) -> Route:
    def endpoint(request: Request) -> Response:
        return _respond(lambda: dict(request.query_params), kind, answer)

    return Route(f"/{path}", endpoint)


def _post[Asked](path: str, kind: type[Asked], answer: Callable[[Asked], object]) -> Route:
    async def endpoint(request: Request) -> Response:
        body = await request.body()
        return await run_in_threadpool(_respond, lambda: json.loads(body), kind, answer)

    return Route(f"/{path}", endpoint, methods=["POST"])


def _respond[Asked](
    read: Callable[[], Any], kind: type[Asked], answer: Callable[[Asked], object]
) -> Response:
    try:
        asked = msgspec.convert(read(), kind, strict=False)
    except ValueError as error:
        return _problem(f"The request is malformed: {error}", 400)
    try:
        value = answer(asked)
    except (InputError, OSError, MemoryError) as error:
        return _problem(in_words(error), 412 if isinstance(error, Unseen) else 409)
    if isinstance(value, np.ndarray):
        content, media_type = value.tobytes(), "application/octet-stream"
        headers = {"X-Value-Type": value.dtype.name}
    else:
        content, media_type = json.dumps(msgspec.to_builtins(value)).encode(), "application/json"
        headers = {}
    if len(content) > 2**14:  # for tunnels
        content, headers["Content-Encoding"] = igzip.compress(content, 1), "gzip"
    return Response(content, media_type=media_type, headers=headers)


def _problem(text: str, status: int) -> Response:
    return PlainTextResponse(text.encode(errors="backslashreplace"), status)
