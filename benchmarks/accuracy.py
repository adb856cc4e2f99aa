"""Build, segment and evaluate each data set through the command line, with default settings.

Prints Dice on the test scans' own grids, the Dice that `build` expected, how well confidence
tracks Dice, and each command's CPU time and peak memory. Libraries and results stay in the cache;
delete them to measure again.
"""

import numpy as np
from common import arguments, built_library, cached, print_table, run
from scipy.stats import spearmanr

import atlasweave

SETS = ["hippocampus", "cardiac", "abdomen", "headneck", "wholebrain"]


def measure(given, name):
    dataset, (library, build) = given.data / name, built_library(given, name)
    folder, scans = library.parent, dataset / "imagesTs"
    results, afresh = folder / "results", ("--threads", 1, "--overwrite", "-q")
    words = "segment", library, scans, "-o", results, *afresh
    segment = cached(folder / "segment.json", lambda: run(*words))
    run("evaluate", results, dataset / "labelsTs", "-o", folder / "scores", "--overwrite")

    evaluation = atlasweave.evaluate(results, dataset / "labelsTs")
    records = {result.name: result.record for result in atlasweave.segment(library, scans, results)}
    rows, pairs, within = [], [], []
    for structure in atlasweave.info(library).structures:
        scores = {
            scan.name: score
            for scan in evaluation.scans
            for score in scan.scores
            if score.id == structure.id
        }
        points = [
            (found.confidence or 0, score.dice)
            for name, score in scores.items()
            for found in records[name].structures
            if found.id == structure.id
        ]
        dice = [score.dice for score in scores.values()]
        distances = [s.hausdorff95_mm for s in scores.values() if s.hausdorff95_mm is not None]
        pairs += points
        within.append(spearmanr(points).statistic)
        figures = np.mean(dice), np.median(dice), min(dice), structure.expected_dice
        rows.append([structure.name, *(f"{x:.3f}" for x in figures), f"{np.median(distances):.1f}"])
    header = ["Structure", "Mean", "Median", "Worst", "Expected by `build`", "Median HD95, mm"]
    print_table(f"{dataset.name}: mean Dice {evaluation.mean_dice:.3f}", header, rows)
    print(
        f"\nConfidence against Dice, rank correlation: {spearmanr(pairs).statistic:.2f} over all, "
        f"{np.nanmean(within):.2f} within a structure. "
        f"Flagged: {sum(bool(record.doubts) for record in records.values())} of {len(records)}.\n"
        f"build: {build['cpu_s']:.0f} CPU s, {build['wall_s']:.0f} s, {build['peak_mb']:.0f} MB. "
        f"segment: {segment['cpu_s'] / len(records):.2f} CPU s a scan, {segment['peak_mb']:.0f} MB."
    )


if __name__ == "__main__":
    given = arguments(__doc__, parts=SETS)
    for name in given.parts:
        measure(given, name)
