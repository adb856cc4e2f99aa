"""The page's long tasks. Each is a call or two of the API."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from atlasweave.api.libraries import add
from atlasweave.api.refining import refine
from atlasweave.api.results import SomeScansFailed
from atlasweave.api.segmenting import segment
from atlasweave.formats.files import listed
from atlasweave.formats.scans import open_volume
from atlasweave.library.model_labelled import by_persons
from atlasweave.methods.registry import choose_method
from atlasweave.results.runs import read_runs
from atlasweave.results.scan_files import (
    FORMATS,
    LABELS_ENDING,
    probability_name,
    scan_group,
)
from atlasweave.reviewing.session import Session
from atlasweave.reviewing.tasks import Task
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.progress import Listener
from atlasweave.workflows.segment import read_inputs, same_atlas


def start_refining(session: Session, name: str) -> Task:
    result = session.view(name).result

    def work(listen: Listener) -> str:
        with result.as_one_edit():
            scans = _sources(session, [name])
            [refined] = refine(session.library, scans, session.folder, **_shared(session, listen))
        session.cohort.refresh_all()
        if refined.status != "refined":
            return "There is no new correction to spread. Correct a slice first."
        return f"Your corrections to {name} were spread in 3D. Undo takes that back."

    return session.tasks.start("Refining", work)


def start_mapping(session: Session, name: str) -> Task:
    """Uncertainty is 0 where one label has all the probability, and 1 where none has over half."""
    view = session.view(name)

    def work(listen: Listener) -> str:
        record, shape = view.result.record, view.result.labels.shape
        files = {s.id: session.folder / probability_name(name, s.id) for s in record.structures}

        def stored(label: int) -> np.ndarray:
            return np.concatenate(list(open_volume(files[label]).slabs(0)), axis=2)

        probability, labels = stored, list(files)
        if not all(file.is_file() for file in files.values()):
            [again] = segment(
                session.library,
                _sources(session, [name]),
                **_methods(session, [name])[name],
                probabilities=True,
                **_shared(session, listen),
            )
            probability, labels = again.probability, [s.id for s in again.record.structures]
        highest, anything = np.zeros((2, *shape[::-1]), np.float32).transpose(0, 3, 2, 1)
        is_exclusive = not any(each.overlap_values for each in record.structures)
        for done, label in enumerate(labels):
            listen("Mapping uncertainty", done, len(labels))
            values = probability(label)
            if is_exclusive:
                np.maximum(highest, values, out=highest)
                anything += values
            else:  # each structure is a question of its own
                np.maximum(anything, np.minimum(values, 1 - values), out=anything)
        doubt = np.minimum(1 - highest, anything, out=highest)
        view.set_uncertainty((doubt.clip(0, 0.5) * 510).round().astype(np.uint8))
        return ""

    return session.tasks.start("Mapping uncertainty", work)


def start_learning(session: Session) -> Task:
    def work(listen: Listener) -> str:
        session.upkeep.propagate()
        session.cohort.refresh_all()
        rows = list(session.cohort.rows.values())
        accepted = [row.name for row in rows if row.standing == "accepted"]
        if not accepted:
            raise InputError("No scan is accepted.")
        series = [name for name in accepted if session.cohort.records[name].frames]
        if series == accepted:
            raise InputError("A time series cannot be an atlas. Accept a scan of one frame.")
        notes = [f"Time series are not added: {listed(series)}."] * bool(series)
        notes += _add(session, [name for name in accepted if name not in series], listen)
        # A scan may have been accepted while the library learned.
        rows = list(session.cohort.rows.values())
        rest = [row.name for row in rows if row.standing != "accepted" and not row.corrected]
        failures = _label_again(session, rest, listen)
        session.cohort.refresh_all()
        counts = f"Accepted: {len(accepted)}. Labelled again: {len(rest) - len(failures)}."
        summary = "\n".join([f"The library has learned. {counts}", *notes])
        if failures:
            raise InputError(f"{summary}\nFailed: {listed(list(failures.values()), most=3)}")
        return summary

    return session.tasks.start("Adding the accepted scans", work, reorders=True)


def _add(session: Session, names: Sequence[str], listen: Listener) -> Sequence[str]:
    """An earlier version of an accepted scan is replaced. No other atlas ever is."""
    with session.job() as job:
        atlases = {atlas.name: atlas for atlas in by_persons(job.library.atlases)}
        for name in atlases.keys() & names:
            scan = read_inputs(session.requests[name], job.library, session.options).target.scan
            if same_atlas(scan, job.library) != name:
                raise InputError(
                    f"The library has an atlas named '{name}', of another scan. Withdraw that "
                    "verdict, and add the scan with `atlasweave add --name`."
                )
    new = [name for name in names if name not in atlases or atlases[name].added]
    kept = [f"The atlas {name} keeps its own labels." for name in sorted({*names} - {*new})]
    if not new:
        return kept
    library = add(
        session.library,
        list(_sources(session, new).values()),
        [session.folder / (name + LABELS_ENDING) for name in new],
        name=new,
        overwrite=True,
        scheduler=session.resources.scheduler,
        **_shared(session, listen),
    )
    return [*kept, *library.notes[:3]]


def _label_again(session: Session, names: Sequence[str], listen: Listener) -> dict[str, str]:
    """Each scan keeps its method, its options and its formats. Returns the failures."""
    alike: dict[str, list[str]] = defaultdict(list)
    for name, method in _methods(session, names).items():
        folders = {file.partition("/")[0] for file in scan_group(session.folder, name).files}
        outputs = {
            "formats": [kind for kind in FORMATS if kind in folders],
            "probabilities": "probabilities" in folders,
        }
        alike[json.dumps(method | outputs)].append(name)
    failures: dict[str, str] = {}
    for settings, group in alike.items():
        try:
            segment(
                session.library,
                _sources(session, group),
                session.folder,
                **json.loads(settings),
                scheduler=session.resources.scheduler,
                **_shared(session, listen),
            )
        except SomeScansFailed as failure:
            failures |= failure.results.failures
    return failures


def _methods(session: Session, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The method and options of the last run that labelled each scan, as far as that is known."""
    records = session.cohort.records
    methods: dict[str, dict[str, Any]] = {
        name: {"method": records[name].method} if name in records else {} for name in names
    }
    for run in read_runs(session.folder):
        with suppress(InputError):  # an earlier release's options
            choose_method(run.method, options=run.options)
            for name in methods.keys() & {s.name for s in run.scans if s.status == "labelled"}:
                methods[name] = {"method": run.method, "options": run.options}
    return methods


def _sources(session: Session, names: Sequence[str]) -> dict[str, Any]:
    return {name: session.requests[name].source for name in names}


def _shared(session: Session, listen: Listener) -> dict[str, Any]:
    options, threads = session.options, session.resources.threads
    reading = {"channel": options.channel, "series": options.series}
    return reading | {"threads": threads, "progress": listen}
