from contextlib import ExitStack

import pytest
from reviewing.client import Client

import atlasweave


@pytest.fixture
def out(quick_library, scan_folder, tmp_path):
    atlasweave.segment(quick_library, scan_folder, tmp_path / "out", formats=["nrrd", "seg.nrrd"])
    return tmp_path / "out"


@pytest.fixture
def serve(quick_library, scan_folder, out, monkeypatch):
    """Starts a server, and closes it after the test. All that follows from edits must succeed."""
    monkeypatch.setattr("atlasweave.reviewing.upkeep._PAUSE_S", 0.05)
    monkeypatch.setattr("atlasweave.reviewing.upkeep._TICK_S", 0.05)
    servers = []
    with ExitStack() as stack:

        def serve(scans=scan_folder, folder=out, library=quick_library, port=0):
            server = atlasweave.review(library, scans, folder, port=port, browser=False)
            servers.append(server)
            return stack.enter_context(server)

        yield serve
    assert not [problem for server in servers for problem in server.problems]


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def client(server):
    return Client(server.url)
