"""Leave-one-out and k-fold comparison of methods."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from atlasweave.evaluation.comparison import Comparison
from atlasweave.evaluation.folds import LEAVE_ONE_OUT, same_person, split
from atlasweave.evaluation.results import Evaluation, ScanScores
from atlasweave.formats.files import listed
from atlasweave.formats.scans import DEFAULTS, ReadOptions
from atlasweave.methods.registry import DEFAULT_PRESET, Method, choose_method
from atlasweave.report.outputs import COMPARISON, write_comparison
from atlasweave.results.folder import output_folder, publishing
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.execution import on_cluster, spread
from atlasweave.workflows.build import opened_dataset, store_cases
from atlasweave.workflows.cohort import scans_at_once
from atlasweave.workflows.crossval_case import CaseScores, CrossvalCase, Fold

WORK_FOLDER = "crossval-work"
_FOLDS_WHEN_LEARNING = 5


@dataclass(frozen=True)
class Variant:
    """A method with a preset and changed options, under a name to show."""

    method: str
    preset: str = DEFAULT_PRESET
    options: Mapping[str, object] = field(default_factory=dict)
    name: str = ""

    @property
    def title(self) -> str:
        changes = [f"{option}={value}" for option, value in self.options.items()]
        details = ", ".join([self.preset] * (self.preset != DEFAULT_PRESET) + changes)
        return self.name or (f"{self.method} ({details})" if details else self.method)


def crossval(
    dataset: Path,
    variants: Sequence[Variant],
    *,
    folds: int | None = None,
    only: Collection[str] = (),
    seed: int = 0,
    options: ReadOptions = DEFAULTS,
    output: Path | None = None,
    overwrite: bool = False,
) -> Comparison:
    """Label each scan of a data set from the scans of the other folds, with each method.

    All methods share the folds: 5 by default if one of them is `auto`, and otherwise one per
    subject, as with `folds=0`. `only` names the scans to test; the rest still serve as atlases.
    With an `output` folder, per-atlas work and finished cases are kept for the next run.
    """
    methods = _methods(variants)
    if folds is None:
        learns = any(method.learns for method in methods.values())
        folds = _FOLDS_WHEN_LEARNING if learns else LEAVE_ONE_OUT
    if folds < 2 and folds != LEAVE_ONE_OUT:
        raise InputError(f"Use 2 folds or more, or 0 for leave-one-out, not {folds}.")
    opened = opened_dataset(dataset, options)
    notes: list[str] = []
    subjects = {case.name: case.subject for case in opened.cases}
    if unknown := sorted(set(only) - set(subjects)):
        raise InputError(f"{dataset}: it has no {listed(unknown)}. It has {listed([*subjects])}.")

    results = (
        publishing(output, COMPARISON, overwrite=overwrite, inputs=[dataset])
        if output
        else nullcontext()
    )
    with results as draft, _workplace(output) as work:
        atlases, structures = store_cases(opened, work, options, warn=notes.extend)
        people = same_person(atlases, subjects)
        held_out = split(people, folds, seed=seed)
        fold_of: dict[str, Fold] = {}
        for names in held_out:
            fold = Fold(
                tuple(atlas for atlas in atlases if atlas.name not in names), structures, seed
            )
            fold_of |= dict.fromkeys(names, fold)
        tested = [atlas for atlas in atlases if atlas.name in (only or subjects)]
        cases = {
            title: [
                CrossvalCase(method, fold_of[atlas.name], atlas, work / "cases") for atlas in tested
            ]
            for title, method in methods.items()
        }
        outcomes = _finish([case for method_cases in cases.values() for case in method_cases])

        evaluations = {}
        for title, method_cases in cases.items():
            scans = [outcomes[case.file].scan for case in method_cases]
            evaluations[title] = Evaluation(structures, tuple(map(_where_labelled, scans)))
            if unscored := sum(not score.true_ml for scan in scans for score in scan.scores):
                notes.append(
                    f"Not scored: {title} drew {unscored} of the structures that scans lack."
                )
        comparison = Comparison(evaluations, held_out, people, tuple(notes))
        if draft:
            first = [outcomes[case.file] for case in next(iter(cases.values()))]
            jpegs = {outcome.scan.name: outcome.jpeg for outcome in first}
            files = [path for case in opened.cases for path in (case.image, case.labels)]
            inputs = [dataset, *(file.parent for file in files)]
            write_comparison(draft, comparison, jpegs, settings=methods, seed=seed, inputs=inputs)
    return comparison


def _methods(variants: Sequence[Variant]) -> dict[str, Method]:
    if not variants:
        raise InputError("Name at least one method to cross-validate.")
    methods: dict[str, Method] = {}
    for variant in variants:
        method = choose_method(variant.method, preset=variant.preset, options=variant.options)
        if methods.setdefault(variant.title, method) != method:
            raise InputError(f"Two methods are called '{variant.title}'. Name them apart.")
    return methods


@contextmanager
def _workplace(output: Path | None) -> Iterator[Path]:
    if output:
        with output_folder(output / WORK_FOLDER):
            yield output.absolute() / WORK_FOLDER
    elif on_cluster():
        raise InputError("On a cluster, name a folder that all workers share with -o.")
    else:
        # Windows cannot delete a file that is still mapped.
        with TemporaryDirectory(prefix="atlasweave-", ignore_cleanup_errors=True) as folder:
            yield Path(folder)


def _finish(cases: Sequence[CrossvalCase]) -> dict[Path, CaseScores]:
    """Run what no earlier run has. Each fold learns once, and only if a case still needs it."""
    distinct = {case.file: case for case in cases}
    outcomes = {file: stored for file, case in distinct.items() if (stored := case.stored())}
    batches: dict[Fold | None, list[CrossvalCase]] = defaultdict(list)
    for file, case in distinct.items():
        if file not in outcomes:
            batches[case.fold if case.method.learns else None].append(case)
    for number, (fold, batch) in enumerate(batches.items(), 1):
        run = partial(CrossvalCase.run, library=fold.library(learned=True) if fold else None)
        title = "Testing" + f", part {number} of {len(batches)}" * (len(batches) > 1)
        at_once = scans_at_once([case.held_out for case in batch])
        finished = spread(title, run, batch, at_once=at_once)
        outcomes.update(zip([case.file for case in batch], finished, strict=True))
    return outcomes


def _where_labelled(scan: ScanScores) -> ScanScores:
    """An atlas abstains on a structure that it lacks, which may be there but unlabelled."""
    return replace(scan, scores=tuple(score for score in scan.scores if score.true_ml))
