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
from atlasweave.methods.auto.clean_up import smoothed
from atlasweave.methods.auto.leave_one_out import Training, leave_one_out
from atlasweave.methods.auto.outline import apply_stages, learn_stages
from atlasweave.methods.auto.regions import fusion_mm
from atlasweave.runtime.threads import use_threads
from atlasweave.workflows.build import assemble, opened_dataset, store_cases

CASES_AND_VOTERS = {"hippocampus": (20, 16), "cardiac": (20, 16), "abdomen": (9, 8)}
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
    library = assemble(*store_cases(opened_dataset(dataset), folder), learned=False)
    most, voters = CASES_AND_VOTERS[dataset.name]
    default = AutoOptions(atlases=voters, unet=False)
    has_one_grid = fusion_mm(library.settings) == library.settings.fine_mm

    @cache
    def voted(options):
        seconds, cases = timed(leave_one_out, library, options, most)
        return seconds / len(cases), Training.of(cases)

    def measure(options):
        after_the_vote = {"corrections": 2, "revisit": True, "clean_up": True, "smoothness": 0}
        seconds, start = voted(replace(options, **after_the_vote))
        model, training = learn_stages(library, start, options)

        def finish(labelling):
            return smoothed(apply_stages(library, model, labelling, options), options.smoothness)

        seconds += timed(finish, start.cases[0].labelling)[0]
        cases = [
            replace(case, labelling=smoothed(case.labelling, options.smoothness))
            for case in training.cases
        ]
        return f"{training.with_cases(cases).mean_dice:.3f} ({seconds:.1f} s)"

    leave_one_out(library, default, 1)  # loads the kernels
    for name, changes in VARIANTS.items():
        options = replace(default, **changes)
        if has_one_grid and (options.corrections == 1 or not options.revisit):
            yield "same as default"
        elif has_one_grid and options.fine_patches:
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
    pairs = {
        path.name.split(".")[0]: (path, only(dataset / "labelsTr" / path.name)) for path in images
    }
    return f"{atlasweave.build(pairs, folder).structures[0].expected_dice:.3f}"


if __name__ == "__main__":
    given = arguments(__doc__, parts=["stages", "counts", "alone"])
    folder = given.cache / "ablation"
    if "stages" in given.parts:
        with use_threads(None):
            columns = [list(stage_figures(given.data / n, folder / n)) for n in CASES_AND_VOTERS]
        print_table("Stages", ["", *CASES_AND_VOTERS], zip(VARIANTS, *columns, strict=True))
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
        rows = [[name, alone_figure(abdomen, ORGANS[name], folder / name)] for name in ORGANS]
        print_table("One organ alone", ["Organ", "Expected Dice"], rows)
