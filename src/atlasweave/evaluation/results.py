"""The scores of a cohort, and their summary."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median, stdev

from atlasweave.evaluation.scores import Score
from atlasweave.evaluation.table import Table, cell, volume_cell
from atlasweave.image.volumes import Structure


def mean_of(values: Iterable[float | None]) -> float | None:
    """The mean of the values that exist, if any do."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


@dataclass(frozen=True)
class ScanScores:
    name: str
    scores: tuple[Score, ...]
    doubts: tuple[str, ...] = ()
    seconds: float | None = None
    """How long labelling took by the clock, where it is known."""

    @property
    def mean_dice(self) -> float | None:
        return mean_of(score.dice for score in self.scores)


@dataclass(frozen=True)
class Spread:
    """Dice over a cohort. `sd` is the sample's, so one scan has none."""

    mean: float
    median: float
    sd: float | None
    worst: float
    best: float

    @classmethod
    def of(cls, dice: Sequence[float]) -> Spread:
        sd = stdev(dice) if len(dice) > 1 else None
        return cls(fmean(dice), median(dice), sd, min(dice), max(dice))


@dataclass(frozen=True)
class Summary:
    """One structure, over the scans in which either side has it. Lengths and volumes are means."""

    id: int
    name: str
    scans: int
    missed: int
    """Scans in which only the truth has it."""
    spurious: int
    """Scans in which only the prediction has it."""
    dice: Spread
    hausdorff95_mm: float | None
    mean_surface_mm: float | None
    predicted_ml: float
    true_ml: float

    @classmethod
    def of(cls, structure: Structure, scores: Sequence[Score]) -> Summary:
        return cls(
            structure.id,
            structure.name,
            len(scores),
            sum(not score.predicted_ml for score in scores),
            sum(not score.true_ml for score in scores),
            Spread.of([score.dice for score in scores]),
            mean_of(score.hausdorff95_mm for score in scores),
            mean_of(score.mean_surface_mm for score in scores),
            fmean(score.predicted_ml for score in scores),
            fmean(score.true_ml for score in scores),
        )


@dataclass(frozen=True)
class Evaluation:
    """Scores by scan. `structures` names at least every id that was scored."""

    structures: tuple[Structure, ...]
    scans: tuple[ScanScores, ...]
    notes: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    """Results that would flatter the model: those that a person corrected, and atlases."""

    @cached_property
    def by_structure(self) -> dict[Structure, dict[str, Score]]:
        """Each structure that was scored, with its scores by scan name."""
        found: dict[int, dict[str, Score]] = defaultdict(dict)
        for scan in self.scans:
            for score in scan.scores:
                found[score.id][scan.name] = score
        return {each: found[each.id] for each in self.structures if each.id in found}

    @cached_property
    def summaries(self) -> tuple[Summary, ...]:
        return tuple(
            Summary.of(structure, [*scores.values()])
            for structure, scores in self.by_structure.items()
        )

    @property
    def mean_dice(self) -> float:
        """The mean over structures of each one's mean over scans."""
        return fmean(summary.dice.mean for summary in self.summaries)

    def tables(self) -> list[Table]:
        return [self.dice_table("Dice"), self.size_table("Surface distances and volumes (means)")]

    def dice_table(self, title: str) -> Table:
        header = "Structure", "Scans", "Mean", "Median", "SD", "[worst, best]", "Missed", "Spurious"
        rows = [
            (
                each.name,
                str(each.scans),
                *map(cell, (each.dice.mean, each.dice.median, each.dice.sd)),
                f"[{each.dice.worst:.3f}, {each.dice.best:.3f}]",
                str(each.missed),
                str(each.spurious),
            )
            for each in self.summaries
        ]
        overall = "All structures", str(len(self.scans)), cell(self.mean_dice), *[""] * 5
        return Table(title, header, [*rows, overall])

    def size_table(self, title: str) -> Table:
        rows = [(each.name, *size_cells(each)) for each in self.summaries]
        return Table(title, ("Structure", *SIZE_HEADER), rows)


SIZE_HEADER = "HD95 mm", "Surface mm", "Predicted ml", "True ml"


def size_cells(figures: Score | Summary) -> tuple[str, ...]:
    return (
        cell(figures.hausdorff95_mm, ".2f"),
        cell(figures.mean_surface_mm, ".2f"),
        volume_cell(figures.predicted_ml),
        volume_cell(figures.true_ml),
    )
