"""Locks where the operating system has them, and where it says that it has none."""

import errno
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

import atlasweave
from atlasweave.runtime import locks
from atlasweave.runtime.locks import discard, exclusive, in_use
from atlasweave.runtime.progress import listening

fcntl = pytest.importorskip("fcntl")

_LEASE_S = 0.5
_DIE_HOLDING = f"""
import os, pathlib, sys
from atlasweave.runtime import locks
locks._LEASE_S = {_LEASE_S}
with locks.exclusive(pathlib.Path(sys.argv[1])), locks.in_use(pathlib.Path(sys.argv[1])):
    os._exit(0)
"""


def remove_flock(monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.fixture(params=["flock", "ENOLCK", "ENOSYS"])
def file_system(request, monkeypatch):
    if request.param != "flock":
        remove_flock(monkeypatch, getattr(errno, request.param))


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as threads:
        yield threads


def write(folder, waiting):
    with listening(lambda *_: waiting.set()), exclusive(folder):
        return True


def test_writers_take_turns(file_system, pool, tmp_path):
    waiting = Event()
    with exclusive(tmp_path):
        second = pool.submit(write, tmp_path, waiting)
        assert waiting.wait(10) and not second.done()
    assert second.result(10)


def test_a_machine_without_flock_waits_for_one_with_it(pool, tmp_path, monkeypatch):
    waiting = Event()
    with exclusive(tmp_path), monkeypatch.context() as other_machine:
        remove_flock(other_machine, errno.ENOLCK)
        second = pool.submit(write, tmp_path, waiting)
        assert waiting.wait(10)
        time.sleep(0.3)
        assert not second.done()
    assert second.result(10)


def test_nothing_is_discarded_while_it_is_in_use(file_system, tmp_path):
    garbage = tmp_path / "garbage"
    garbage.mkdir()
    with in_use(tmp_path):
        assert not discard(tmp_path, [garbage]) and garbage.exists()
    assert discard(tmp_path, [garbage]) and not list(tmp_path.iterdir())


@pytest.mark.parametrize("holder", ["this machine", "another machine", "cut off"])
def test_a_dead_holder_blocks_nobody_for_good(holder, tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-c", _DIE_HOLDING, tmp_path], check=True)
    remove_flock(monkeypatch, errno.ENOSYS)
    monkeypatch.setattr(locks, "_LEASE_S", _LEASE_S)
    leases = list(tmp_path.glob("*.lease"))
    assert len(leases) == 2
    for lease in leases if holder != "this machine" else ():
        elsewhere = lease.read_text().replace(f"={socket.gethostname()}", "=elsewhere")
        assert "elsewhere" in elsewhere
        lease.write_text(elsewhere if holder == "another machine" else "")
    assert write(tmp_path, waiting := Event())
    assert waiting.is_set() == (holder != "this machine")

    assert discard(tmp_path, []) == (holder == "this machine")
    monkeypatch.setattr(locks, "_ABANDONED_S", _LEASE_S / 2)
    assert discard(tmp_path, []) and not list(tmp_path.glob(".in-use*"))


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
def test_a_run_without_flock_writes_its_table(
    number, quick, phantom_dataset, phantom_scans, tmp_path, monkeypatch
):
    remove_flock(monkeypatch, number)
    library = atlasweave.build(phantom_dataset, tmp_path / "library").path
    atlasweave.segment(library, phantom_scans[0], tmp_path / "out")
    assert "phantom04" in (tmp_path / "out" / "volumes.csv").read_text(encoding="utf-8")
