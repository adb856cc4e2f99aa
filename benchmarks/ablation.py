"""What each stage of `auto` is worth, and Dice against the number of atlases.

`stages` uses the atlases alone. Each row is out-of-fold Dice by leave-one-out, with the corrector
trained anew for that row, and the CPU seconds that the row's stages take for a scan. To save time,
the abdomen tests every second atlas, with 8 voters, and no row has the U-Net, whose worth
accuracy.py prints.

`counts` builds libraries of several sizes through the command line and scores the test scans.

`alone` keeps one abdominal organ's labels, and prints the Dice that `build` expects of it.
"""

import shutil
from dataclasses import replace
from functools import cache

import nibabel
import numpy as np
from common import arguments, cached, print_table, run, timed

import atlasweave
from atlasweave.methods.auto import AutoOptions
from atlasweave.methods.auto.finish import smoothed
from atlasweave.methods.auto.learn import learn_clean_up, learn_corrector
from atlasweave.methods.auto.rounds import revisited, rounds_of
from atlasweave.methods.auto.trials import leave_one_out, mean_dice, scores_of
from atlasweave.runtime.threads import use_threads
from atlasweave.workflows.build import assemble, checked_dataset, store_cases

TRIALS_AND_VOTERS = {"hippocampus": (20, 16), "cardiac": (20, 16), "abdomen": (9, 8)}
VARIANTS = {
    "Default": {},
    "No deformable step": {"deformable": False},
    "With patch search": {"patches": True},
    "No corrector": {"corrections": 0},
    "One round of the corrector": {"corrections": 1},
    "No second alignment": {"revisit": False},
    "No clean-up": {"clean_up": False},
    "With geodesic context": {"context_weight": 0.02},
    "With patch search on the fine grid": {"fine_patches": True},
    "With the graph cut": {"smoothness": 0.3},
    "Three voters": {"atlases": 3},
    "Three voters, no patch search": {"atlases": 3, "patches": False},
}
COUNTS = {"hippocampus": (1, 3, 5, 10, 20, 128), "cardiac": (1, 3, 5, 10), "abdomen": (1, 3, 6)}
ORGANS = {"spleen": 1, "pancreas": 11}


def stage_figures(dataset, folder):
    library = assemble(*store_cases(checked_dataset(dataset)[0], folder), learned=False)
    most, voters = TRIALS_AND_VOTERS[dataset.name]
    default, rounds = AutoOptions(atlases=voters), rounds_of(library.settings)

    @cache
    def drafted(options):
        seconds, trials = timed(leave_one_out, library, options, most)
        return seconds / len(trials), trials

    @cache
    def corrected(options):
        seconds, trials = drafted(replace(options, corrections=2, revisit=True))
        model, results, scores = learn_corrector(library, trials, options)
        return seconds + timed(correct_one, trials[0].draft, model)[0], results, scores

    def correct_one(draft, model):
        for number, network in enumerate(model.networks):
            draft = revisited(draft, library, model.revisited) if number else draft
            draft = rounds[number].corrected(draft, network)

    def measure(options):
        seconds, trials, scores = corrected(replace(options, clean_up=True, smoothness=0))
        if options.clean_up:
            _, trials, scores = learn_clean_up(trials, scores)
        if options.smoothness:
            drafts = [trial.draft for trial in trials]
            cuts = [timed(smoothed, d.beliefs[-1], d.view.fine, options.smoothness) for d in drafts]
            seconds += np.mean([cut[0] for cut in cuts])
            scores = scores_of([t.believing(cut[1]) for t, cut in zip(trials, cuts, strict=True)])
        return f"{mean_dice(scores):.3f} ({seconds:.1f} s)"

    leave_one_out(library, default, 1)  # loads the kernels
    for name, changes in VARIANTS.items():
        options = replace(default, **changes)
        if len(rounds) == 1 and (options.corrections == 1 or not options.revisit):
            yield "same as default"
        elif len(rounds) == 1 and options.fine_patches:
            yield "one grid only"
        else:
            yield cached(folder / f"{name}.json", lambda options=options: measure(options))


def count_figures(dataset, count, folder):
    images = [*sorted(dataset.glob("imagesTr/*.gz")), *sorted(dataset.glob("imagesExtra/*.gz"))]
    training = len(list(dataset.glob("imagesTr/*.gz")))
    places = np.linspace(0, max(training, count) - 1, count).round().astype(int)
    for kind in ("images", "labels"):
        (folder / "dataset" / kind).mkdir(parents=True, exist_ok=True)
        for image in (images[place] for place in places):
            source = dataset / image.parent.name.replace("images", kind) / image.name
            shutil.copyfile(source, folder / "dataset" / kind / image.name)
    library, scans, options = folder / "library", dataset / "imagesTs", ("--overwrite", "-q")
    build = run("build", folder / "dataset", "-o", library, *options)
    segment = run("segment", library, scans, "-o", folder / "results", "--threads", 1, *options)
    evaluation = atlasweave.evaluate(folder / "results", dataset / "labelsTs")
    return [
        f"{evaluation.mean_dice:.3f}",
        f"{build['cpu_s']:.0f}",
        f"{segment['cpu_s'] / len(evaluation.scans):.2f}",
        f"{segment['peak_mb']:.0f}",
    ]


def alone_figure(dataset, label, folder):
    def only(path):
        labels = nibabel.load(path)
        voxels = (np.asarray(labels.dataobj) == label).astype(np.uint8)
        return nibabel.Nifti1Image(voxels, labels.affine)

    images = sorted(dataset.glob("imagesTr/*.gz"))
    pairs = {own.name.split(".")[0]: (own, only(dataset / "labelsTr" / own.name)) for own in images}
    return f"{atlasweave.build(pairs, folder).structures[0].expected_dice:.3f}"


if __name__ == "__main__":
    given = arguments(__doc__, parts=["stages", "counts", "alone"])
    folder = given.cache / "ablation"
    if "stages" in given.parts:
        with use_threads(None):
            columns = [list(stage_figures(given.data / n, folder / n)) for n in TRIALS_AND_VOTERS]
        print_table("Stages", ["", *TRIALS_AND_VOTERS], zip(VARIANTS, *columns, strict=True))
    if "counts" in given.parts:
        rows = []
        for name, counts in COUNTS.items():
            for count in counts:
                task = given.data / name, count, folder / f"{name}-{count}"
                figures = cached(task[2] / "figures.json", lambda task=task: count_figures(*task))
                rows.append([name, count, *figures])
        header = ["Set", "Atlases", "Mean Dice", "Build, CPU s", "CPU s a scan", "Peak MB"]
        print_table("Dice against the number of atlases", header, rows)
    if "alone" in given.parts:
        abdomen = given.data / "abdomen"
        rows = [[own, alone_figure(abdomen, ORGANS[own], folder / own)] for own in ORGANS]
        print_table("One organ alone", ["Organ", "Expected Dice"], rows)
