import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import pytest
from workflows.result_folders import edit

import atlasweave
from atlasweave import InputError, cli
from atlasweave.library.store import open_library
from atlasweave.runtime import cluster as cluster_module
from atlasweave.runtime import execution
from atlasweave.runtime.execution import running, spread
from atlasweave.runtime.progress import listening
from atlasweave.runtime.threads import thread_count

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def test_only_the_outer_work_reports_progress():
    heard = []
    with running(threads=1), listening(lambda *step: heard.append(step)):
        results = spread("outer", lambda n: spread("inner", abs, [-n, n]), [1, 2])
    assert results == [[1, 1], [2, 2]]
    assert heard == [("outer", 0, 2), ("outer", 1, 2), ("outer", 2, 2)]


def test_threads_beyond_the_bound_go_inside_the_items():
    def look(_):
        time.sleep(0.01)
        return threading.get_ident(), thread_count()

    with running(threads=8):
        workers, shares = zip(*spread("", look, range(8), at_once=2), strict=True)
    assert len(set(workers)) == 2 and set(shares) == {4}


def test_an_absent_scheduler_is_a_clear_refusal(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(cluster_module, "_CONNECT_TIMEOUT_S", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(InputError, match="No Dask scheduler"), running(scheduler=address):
            pass


@contextmanager
def empty_cluster(folder):
    """A real scheduler: a client, and a function that starts a worker process."""
    distributed = pytest.importorskip("distributed")
    contact = folder / "scheduler.json"
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))

        def start(*arguments, **environment):
            command = [sys.executable, "-m", "dask", *arguments, "--scheduler-file", contact]
            settings = {"cwd": folder, "env": os.environ | environment}
            process = subprocess.Popen([*command, *LOOPBACK], stdout=log, stderr=log, **settings)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        start("scheduler", "--port", "0")
        client = distributed.Client(scheduler_file=str(contact), timeout=90, set_as_default=False)
        options = "--nthreads", "1", "--no-nanny", "--local-directory", folder
        yield stack.enter_context(client), partial(start, "worker", *options)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A client, and two workers."""
    with empty_cluster(tmp_path_factory.mktemp("cluster")) as (client, start_worker):
        workers = [start_worker() for _ in range(2)]
        client.wait_for_workers(2, timeout=90)
        yield client, workers


def test_a_cluster_may_start_empty_and_late_workers_are_checked(
    phantom_dataset, tmp_path, monkeypatch
):
    def spread_to_late_worker(**environment):
        def start_when_awaited(title, done, total):
            if title == "Waiting for Dask workers" and not done:
                start_worker(**environment)

        with listening(start_when_awaited):
            return spread("", abs, [-1, -2], recover=lambda item, error: error)

    with empty_cluster(tmp_path) as (client, start_worker):
        with pytest.raises(InputError, match="a folder that all workers share"):
            atlasweave.crossval(phantom_dataset, methods="window", scheduler=client)

        # A package with none of this release's modules.
        (tmp_path / "old").mkdir()
        (tmp_path / "old" / "atlasweave.py").write_text("__version__ = '0.0.1'")
        with running(scheduler=client):
            execution.require_shared(tmp_path)
            with pytest.raises(InputError, match=r"worker tcp://\S+ has 0\.0\.1 of atlasweave"):
                spread_to_late_worker(PYTHONPATH=str(tmp_path / "old"))
        # Dask declines to retire a worker until the cancelled tasks' results are gone.
        deadline = time.monotonic() + 60
        while workers := list(client.nthreads()):
            assert time.monotonic() < deadline
            client.retire_workers(workers)

        with running(scheduler=client):
            execution.require_shared(tmp_path / "local")
            assert spread_to_late_worker() == [1, 2]
            # From here on the folder is there for this process only.
            monkeypatch.setattr(Path, "is_dir", lambda path: True)
            with pytest.raises(InputError, match=r"local: the Dask worker \S+ cannot see it"):
                spread("", abs, [-1], recover=lambda item, error: error)


def test_workers_keep_to_one_thread_a_task_and_errors_come_back(cluster):
    with running(threads=4, scheduler=cluster[0]):
        assert spread("", lambda _: thread_count(), range(3)) == [1, 1, 1]
        assert spread("", int, ["1", "x"], recover=lambda item, error: type(error)) == [
            1,
            ValueError,
        ]
        with pytest.raises(ValueError, match="'x'"):
            spread("", int, ["1", "x"])


def test_workers_must_share_the_files_and_the_release(cluster, tmp_path, monkeypatch):
    with running(scheduler=cluster[0]):
        with pytest.raises(InputError, match=r"elsewhere: the Dask worker .* cannot see it"):
            execution.require_shared(tmp_path / "elsewhere")
        monkeypatch.setattr(cluster_module, "__version__", "9.9")
        with pytest.raises(InputError, match=r"Install version 9\.9"):
            execution.require_shared(tmp_path)


def test_a_cluster_builds_the_same_library(cluster, phantom_dataset, phantom_library, tmp_path):
    address = cluster[0].scheduler.address
    assert (
        cli.run(["build", str(phantom_dataset), "-o", str(tmp_path), "--scheduler", address]) == 0
    )
    assert open_library(tmp_path).fingerprint == open_library(phantom_library).fingerprint


def test_a_cluster_adds_an_atlas_alike(cluster, phantom_dataset, phantom_library, tmp_path):
    pair = [phantom_dataset / kind / "phantom04.nii.gz" for kind in ("imagesTs", "labelsTs")]
    for place, scheduler in ("far", cluster[0]), ("near", None):
        library = shutil.copytree(phantom_library, tmp_path / place)
        assert len(atlasweave.add(library, *pair, scheduler=scheduler).atlases) == 5
    assert open_library(tmp_path / "far").fingerprint == open_library(library).fingerprint


def test_a_cluster_labels_time_series_and_refines_alike(
    cluster, phantom_library, phantom_scans, tmp_path
):
    image = nibabel.load(phantom_scans[0])
    frames = np.stack([np.roll(image.get_fdata(), n, axis=0) for n in range(3)], axis=3)
    scans = {"series": (frames, image.affine), "scan": phantom_scans[1]}

    def erased(labels):
        labels[:, :, labels.shape[2] // 2] = 0
        return labels

    def versions(folder, scheduler):
        labelled = atlasweave.segment(phantom_library, scans, folder, scheduler=scheduler)
        yield from (result.labels for result in labelled)
        for name in scans:
            edit(folder / f"{name}.nii.gz", erased)
        for result in atlasweave.refine(phantom_library, scans, folder, scheduler=scheduler):
            assert result.status == "refined"
            yield result.labels

    pairs = zip(
        versions(tmp_path / "far", cluster[0]), versions(tmp_path / "near", None), strict=True
    )
    assert [np.array_equal(*pair) for pair in pairs] == [True] * 4


def test_a_cluster_cross_validates_alike(cluster, phantom_dataset, tmp_path):
    options = {"methods": "window", "only": ["phantom00", "phantom01"]}
    far = atlasweave.crossval(phantom_dataset, tmp_path, scheduler=cluster[0], **options)
    near = atlasweave.crossval(phantom_dataset, **options)
    scores = [[scan.scores for scan in run.methods["window"].scans] for run in (far, near)]
    assert scores[0] == scores[1] and len(scores[0]) == 2


def test_labels_are_the_same_even_if_a_worker_dies(
    cluster, phantom_library, phantom_scans, tmp_path
):
    client, workers = cluster
    local = atlasweave.segment(phantom_library, phantom_scans)
    lone = atlasweave.segment(phantom_library, phantom_scans[0], scheduler=client)
    assert np.array_equal(lone[0].labels, local[0].labels)

    def kill_one(title, done, total):
        if done == 1:
            workers[0].kill()

    scans = {f"copy{n}": phantom_scans[n % 3] for n in range(6)}
    far = atlasweave.segment(phantom_library, scans, tmp_path, scheduler=client, progress=kill_one)
    assert workers[0].wait(10) != 0 and len(far) == 6
    for n, result in enumerate(far):
        assert np.array_equal(result.labels, local[n % 3].labels)
    run = json.loads(next((tmp_path / "runs").iterdir()).read_text())
    assert run["cluster_threads"] >= 1
