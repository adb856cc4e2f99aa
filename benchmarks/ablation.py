"""What each stage of `auto` is worth, and Dice against the number of atlases.

`stages` labels a set's test scans with one option changed, and prints mean Dice and the CPU seconds
a scan, on one thread. The networks stay as they were trained. To save time, the geodesic paper's
optional stages run on the two smallest sets only.

`counts` builds libraries of several sizes through the command line and scores the test scans.

`alone` keeps one abdominal organ's labels, and prints the Dice that `build` expects of it.
"""

import shutil

import nibabel
import numpy as np
from common import arguments, built_library, cached, print_table, run

import atlasweave
from atlasweave.library.store import open_library

SETS = "hippocampus", "cardiac", "headneck", "abdomen", "wholebrain"
VARIANTS = {
    "Default": (),
    "The vote alone": ("unet=false", "corrector=false"),
    "No U-Net": ("unet=false",),
    "No corrector": ("corrector=false",),
    "No deformable step": ("deformable=false",),
    "No second alignment": ("revisit=false",),
    "No clean-up": ("clean_up=false",),
    "Three voters": ("atlases=3",),
}
PAPER_VARIANTS = {
    "With patch search": ("patches=true",),
    "With geodesic context": ("context_weight=0.02",),
    "With the graph cut": ("smoothness=0.3",),
}
COUNTS = {"hippocampus": (1, 3, 5, 10, 20, 128), "cardiac": (1, 3, 5, 10), "abdomen": (1, 3, 6)}
ORGANS = {"spleen": 1, "pancreas": 11}


def stage_figures(given, name):
    dataset, library = given.data / name, built_library(given, name)[0]
    folder = given.cache / "ablation" / name
    has_corrector = any(key.startswith("corrector") for key in open_library(library).learned.arrays)

    def measure(settings):
        words = [word for setting in settings for word in ("--set", setting)]
        words += ["-o", folder / "results", "--threads", 1, "--overwrite", "-q"]
        cost = run("segment", library, dataset / "imagesTs", *words)
        scores = atlasweave.evaluate(folder / "results", dataset / "labelsTs")
        return f"{scores.mean_dice:.3f} ({cost['cpu_s'] / len(scores.scans):.2g} s)"

    for title, settings in (VARIANTS | PAPER_VARIANTS).items():
        if title in ("No U-Net", "No corrector") and not has_corrector:
            yield "has no corrector"
        elif title in PAPER_VARIANTS and name not in SETS[:2]:
            yield ""
        else:
            yield cached(folder / f"{title}.json", lambda settings=settings: measure(settings))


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
        columns = [list(stage_figures(given, name)) for name in SETS]
        print_table("Stages", ["", *SETS], zip(VARIANTS | PAPER_VARIANTS, *columns, strict=True))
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
