"""Kills, Ctrl-C and a full disk, each at seeded random file operations of a forked process."""

import errno
import os
import shutil
import signal
import sys
from functools import partial
from itertools import count
from pathlib import Path

import nibabel
import numpy as np
import pytest

import atlasweave
from atlasweave import InputError, cli
from atlasweave.library.atlas import DERIVED
from atlasweave.library.store import open_library

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has had threads"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]

MOMENTS = 3


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


def fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def run_forked(arguments, folder, accident=None, moment=0):
    """Run a command line. Returns its status, its count of changes under `folder`, and its log."""
    log, counter = folder.parent / "log", folder.parent / "counter"
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        # A cache that cannot be written fails nothing, so those at the end do not count.
        return status, len(counter.read_bytes().rstrip(b"c")), log.read_text()
    status, steps = 99, count()
    try:
        sys.stdout = sys.stderr = log.open("w", buffering=1)
        tally = counter.open("wb", buffering=0)

        def watch(event, details):
            is_write = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
            is_change = is_write or event in ("os.rename", "os.mkdir")
            if is_change and str(details[0]).startswith(str(folder)):
                tally.write(b"c" if DERIVED in Path(details[0]).parts else b".")
                step = next(steps)
                if accident and (step == moment or (accident is fill_disk and step > moment)):
                    accident()

        sys.addaudithook(watch)
        sys.argv = ["atlasweave", *map(str, arguments), "--threads", "1"]
        cli.main()
    except SystemExit as ending:
        status = ending.code
    finally:
        os._exit(status)


def after_accidents(arguments, folder, accident, reset):
    """Yield after each accident. Then the same command must succeed, and yield again."""
    reset()
    status, steps, log = run_forked(arguments, folder)
    assert status == 0, log
    random = np.random.default_rng(len(accident.__name__))
    for moment in random.choice(steps, MOMENTS, replace=False):
        reset()
        status, _, log = run_forked(arguments, folder, accident, moment)
        assert status == {kill: -signal.SIGKILL, interrupt: 130, fill_disk: 1}[accident], log
        assert accident is not fill_disk or "No space left" in log
        yield False
        assert cli.run(list(map(str, arguments))) == 0
        assert not [*folder.rglob(".partial*"), *folder.rglob(".in-use*")]
        yield True


ACCIDENTS = pytest.mark.parametrize("accident", [kill, interrupt, fill_disk])


def labels_in(folder):
    return {p.name: np.asarray(nibabel.load(p).dataobj).tobytes() for p in folder.glob("*.nii.gz")}


@ACCIDENTS
def test_segment_leaves_old_or_new_results_and_resumes(
    quick_library, scan_folder, tmp_path, accident
):
    old, new, out = (tmp_path / name for name in ("old", "new", "out"))
    atlasweave.segment(quick_library, sorted(scan_folder.iterdir())[:2], old)
    atlasweave.remove(quick_library, "phantom00")
    atlasweave.segment(quick_library, scan_folder, new)
    assert not labels_in(old).items() & labels_in(new).items()

    def reset():
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(old, out)

    command = ["segment", quick_library, scan_folder, "-o", out]
    for is_resumed in after_accidents(command, out, accident, reset):
        assert labels_in(out).items() <= labels_in(old).items() | labels_in(new).items()
        assert labels_in(out).keys() >= labels_in(old).keys()
        if is_resumed:
            assert labels_in(out) == labels_in(new)
            assert (out / "volumes.csv").read_bytes() == (new / "volumes.csv").read_bytes()


def test_a_write_that_is_cut_short_publishes_nothing(quick_library, phantom_scans, tmp_path):
    import resource

    whole = atlasweave.segment(quick_library, phantom_scans[0], tmp_path / "whole")[0].path
    out, size = tmp_path / "out", whole.stat().st_size - 1
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (size, size))
    status, _, log = run_forked(["segment", quick_library, phantom_scans[0], "-o", out], out, limit)
    assert status == 1 and "phantom04" in log and not list(out.rglob("phantom04*"))


@ACCIDENTS
def test_build_leaves_no_library_or_a_whole_one(quick_library, phantom_dataset, tmp_path, accident):
    folder, whole = tmp_path / "new", open_library(quick_library).fingerprint

    def reset():
        shutil.rmtree(folder, ignore_errors=True)

    command = ["build", phantom_dataset, "-o", folder]
    for is_resumed in after_accidents(command, folder, accident, reset):
        try:
            assert open_library(folder).fingerprint == whole
        except InputError as error:
            assert not is_resumed and "damaged" not in str(error)


@ACCIDENTS
def test_add_leaves_the_old_library_or_the_new(quick_library, phantom_dataset, tmp_path, accident):
    folder = tmp_path / "changed"

    def reset():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(quick_library, folder)

    pair = [phantom_dataset / part / "phantom04.nii.gz" for part in ("imagesTs", "labelsTs")]
    for is_resumed in after_accidents(["add", folder, *pair], folder, accident, reset):
        assert len(atlasweave.info(folder).atlases) in ((5,) if is_resumed else (4, 5))
