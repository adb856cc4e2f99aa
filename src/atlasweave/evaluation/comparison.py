"""Several methods' scores on the same scans, with paired tests."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
lazy from scipy.stats import wilcoxon

from atlasweave.evaluation.results import Evaluation
from atlasweave.evaluation.table import Table, cell


@dataclass(frozen=True)
class PairedTest:
    """A two-sided Wilcoxon signed-rank test of Dice, with one pair per subject."""

    method: str
    baseline: str
    structure: str
    pairs: int
    difference: float
    """The mean Dice of the method less that of the baseline."""
    p: float
    p_holm: float | None
    """Adjusted for the number of structures. The test over all structures stands alone."""


@dataclass(frozen=True)
class Comparison:
    methods: Mapping[str, Evaluation]
    """By display name. The first is the baseline of the printed tests."""
    folds: Sequence[Sequence[str]]
    """The names of the scans that were held out together."""
    subjects: Sequence[Sequence[str]]
    """The names of the scans that show one person."""
    notes: tuple[str, ...] = ()

    def paired_tests(self, method: str, baseline: str) -> list[PairedTest]:
        """One test per structure, then one of each subject's mean over structures."""
        ours, theirs = self.methods[method].by_structure, self.methods[baseline].by_structure
        subject_of = {name: n for n, names in enumerate(self.subjects) for name in names}
        overall: dict[int, list[float]] = defaultdict(list)
        samples = []
        for structure in (each for each in ours if each in theirs):
            gains: dict[int, list[float]] = defaultdict(list)
            for name, score in ours[structure].items():
                if name in theirs[structure]:
                    gains[subject_of[name]].append(score.dice - theirs[structure][name].dice)
            for subject, differences in gains.items():
                overall[subject].append(fmean(differences))
            samples.append((structure.name, list(map(fmean, gains.values()))))
        samples.append(("All structures", list(map(fmean, overall.values()))))
        raw = [_signed_rank_p(sample) for _, sample in samples]
        return [
            PairedTest(method, baseline, name, len(sample), fmean(sample), p, p_holm)
            for (name, sample), p, p_holm in zip(samples, raw, [*holm(raw[:-1]), None], strict=True)
        ]

    def tables(self) -> list[Table]:
        baseline, *others = self.methods
        dice = [each.dice_table(f"Dice of {name}") for name, each in self.methods.items()]
        return dice + [self._test_table(method, baseline) for method in others]

    def _test_table(self, method: str, baseline: str) -> Table:
        return Table(
            f"{method} minus {baseline} (Wilcoxon signed-rank test)",
            ("Structure", "Pairs", "Dice difference", "p", "p (Holm)"),
            [
                (
                    test.structure,
                    str(test.pairs),
                    cell(test.difference, "+.3f"),
                    cell(test.p, ".2g"),
                    cell(test.p_holm, ".2g"),
                )
                for test in self.paired_tests(method, baseline)
            ],
        )


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down adjustment for multiple tests."""
    order = np.argsort(p_values)
    steps = np.take(p_values, order) * np.arange(len(order), 0, -1)
    return np.minimum(np.maximum.accumulate(steps), 1)[np.argsort(order)].tolist()


def _signed_rank_p(differences: Sequence[float]) -> float:
    # Rounding restores the ties that subtraction blurs. The test drops zeros in any case.
    changed = [rounded for each in differences if (rounded := round(each, 12))]
    return float(wilcoxon(changed).pvalue) if len(changed) > 1 else 1.0
