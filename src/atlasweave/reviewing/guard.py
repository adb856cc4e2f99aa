"""Who may talk to the server: only a page that it served, opened with its token."""

import re
from secrets import compare_digest, token_urlsafe

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Any port: the near end of an SSH tunnel may have another.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'self'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",  # slices are patients' data
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    """The token is in each request's address. A cookie would go to every port of this machine."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token
        self._ticket: str | None = None

    def new_ticket(self) -> str:
        """Stands for the token once. Other users can read the command that starts a browser."""
        self._ticket = token_urlsafe()
        return self._ticket

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._own_answer(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _own_answer(self, request: Request) -> Response | None:
        host, query, path = request.headers.get("host", ""), request.query_params, request["path"]
        if not _LOOPBACK.fullmatch(host):
            return PlainTextResponse("Open this page as 127.0.0.1 or localhost.", 403)
        if request.headers.get("origin", f"http://{host}") != f"http://{host}":
            return PlainTextResponse("Other sites may not use this server.", 403)
        if self._ticket and _matches(query.get("ticket", ""), self._ticket):
            self._ticket = None
            return RedirectResponse(f"/?token={self._token}", 303)
        given = query.get("token", "") if path == "/" else path[1:].partition("/")[0]
        if not _matches(given, self._token):
            return PlainTextResponse("Open the whole address that `review` printed.", 403)
        return None


def _matches(given: str, secret: str) -> bool:
    return compare_digest(given.encode(errors="replace"), secret.encode())
