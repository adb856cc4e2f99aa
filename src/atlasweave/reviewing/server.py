"""The verb `review`, and the server that it starts."""

import os
import socket
import sys
import webbrowser
from contextlib import suppress
from secrets import token_urlsafe
from threading import Thread
from typing import Self

import uvicorn

from atlasweave.api.common import PathLike, Progress, as_path, read_options
from atlasweave.api.libraries import opened_library
from atlasweave.api.requests import Scans, requests_for
from atlasweave.formats.files import Refusal
from atlasweave.reviewing.guard import Guard
from atlasweave.reviewing.routes import application
from atlasweave.reviewing.session import Resources, Session
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.execution import Scheduler
from atlasweave.workflows.segment import for_channels_of

_HOST = "127.0.0.1"
_USUAL_PORT = 8642
"""A browser keeps unsaved strokes by port, so a restarted server should have the same one."""


class ReviewServer:
    """A review page that is being served from a background thread. Close it, or use `with`."""

    def __init__(self, session: Session, listener: socket.socket) -> None:
        token = token_urlsafe(24)
        self.port: int = listener.getsockname()[1]
        self.url = f"http://{_HOST}:{self.port}/?token={token}"
        self._session = session
        self._guard = Guard(application(session, token, self.port), token)
        config = uvicorn.Config(
            self._guard,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=5,
        )
        self._server = uvicorn.Server(config)
        self._thread = Thread(target=self._server.run, args=([listener],), daemon=True)
        session.upkeep.start()
        self._thread.start()

    @property
    def problems(self) -> tuple[str, ...]:
        """Why any further format, table or report could not be brought up to date."""
        return tuple(self._session.upkeep.problems.values())

    def open_browser(self) -> None:
        """Show the page in this machine's browser, if it has a screen."""
        has_screen = any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
        if has_screen or sys.platform != "linux":
            address = f"http://{_HOST}:{self.port}/?ticket={self._guard.new_ticket()}"
            Thread(target=webbrowser.open, args=(address,), daemon=True).start()

    def wait(self) -> None:
        """Serve until Ctrl-C, and then close."""
        with self, suppress(KeyboardInterrupt):
            while self._thread.is_alive():
                self._thread.join(0.5)  # without a limit, Windows would not deliver Ctrl-C

    def close(self) -> None:
        """Stop serving, and finish writing the other formats, the tables and the report."""
        self._server.should_exit = True
        self._thread.join()
        self._session.tasks.stop()
        self._session.upkeep.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ReviewServer at {self.url}>"


def review(
    library: PathLike,
    scans: Scans,
    output: PathLike,
    *,
    port: int | None = None,
    browser: bool = True,
    channel: int | None = None,
    series: str | None = None,
    threads: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress = False,
) -> ReviewServer:
    """Serve a page on which to judge and correct what `segment` wrote. Returns at once.

    Parameters
    ----------
    library, scans, output, channel, series
        As they were given to `segment`.
    port
        On 127.0.0.1. By default 8642, or any free one if that is taken.
    browser
        Also open the page, where there is a screen.
    scheduler
        Where to learn from the accepted scans, and to label the others again.
    """
    folder, options = as_path(output).absolute(), read_options(channel, series)
    if not folder.is_dir():
        raise Refusal(folder, "no such folder", "Give the folder that `segment` wrote with -o")
    with opened_library(library, threads, scheduler, progress) as opened:
        options = for_channels_of(opened.atlases, options)
        requests = requests_for(scans, folder, options)
    resources = Resources(threads, scheduler)
    session = Session(as_path(library).absolute(), requests, folder, options, resources)
    if not session.cohort.records:
        raise Refusal(folder, "holds no result for these scans", "Run `segment` on them first")
    server = ReviewServer(session, _listen(port))
    if browser:
        server.open_browser()
    return server


def _listen(port: int | None) -> socket.socket:
    if port is None:
        with suppress(InputError):
            return _listen(_USUAL_PORT)
    try:
        listener = socket.create_server((_HOST, port or 0))
    except (OSError, OverflowError) as error:
        cause = os.strerror(error.errno or 0) if isinstance(error, OSError) else "No such port"
        raise InputError(f"Port {port}: {cause}. Choose another with --port.") from None
    # Connections inherit this. Otherwise a small answer waits 40 ms behind its own headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
