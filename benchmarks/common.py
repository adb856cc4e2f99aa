"""What all benchmarks share."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

lazy import nibabel
lazy import numpy as np

lazy import atlasweave

STEP = 5


def parser_for(description, *, parts):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", nargs="?", type=Path, default=Path("../shared/data"))
    parser.add_argument("--cache", type=Path, default=Path("../atlasweave-benchmarks"))
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    return parser


def arguments(description, *, parts):
    return parser_for(description, parts=parts).parse_args()


def cached(path, compute):
    """A JSON value, computed only if the file is not there yet."""
    if not path.exists():
        text = json.dumps(compute())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".partial").write_text(text, encoding="utf-8")
        path.with_suffix(".partial").replace(path)
    return json.loads(path.read_text(encoding="utf-8"))


def timed(function, *arguments, **options):
    """A call's CPU seconds and its result."""
    start = time.process_time()
    result = function(*arguments, **options)
    return time.process_time() - start, result


def print_table(title, header, rows):
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def run(*words):
    """Run `atlasweave`. Returns its CPU seconds, wall seconds and peak memory in MB."""
    # A child's peak memory starts at its parent's, so a small process stands between.
    command = [sys.executable, __file__, *map(str, words)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def built_library(given, name):
    """The folder of a data set's library, which benchmarks share, and what building it cost."""
    folder = given.cache / "accuracy" / name

    def build():
        if (folder / "library").exists():  # a resumed build would seem cheap
            shutil.rmtree(folder / "library")
        return run("build", given.data / name, "-o", folder / "library", "-q")

    return folder / "library", cached(folder / "build.json", build)


def scans_in(folder):
    return sorted(folder.glob("[!.]*.nii.gz"))


def segmented(given, name):
    library, _ = built_library(given, name)
    folder = given.cache / "hand_work" / name / "results"
    atlasweave.segment(library, given.data / name / "imagesTs", folder, threads=1)
    return library, folder


def write_sparse(data, folder):
    """A copy of the atlases in which only every fifth axial slice is drawn."""
    shutil.copytree(data / "imagesTr", folder / "imagesTr", dirs_exist_ok=True)
    shutil.copyfile(data / "dataset.json", folder / "dataset.json")
    (folder / "labelsTr").mkdir(exist_ok=True)
    for number, file in enumerate(scans_in(data / "labelsTr")):
        image = nibabel.load(file)
        labels = np.rint(image.dataobj).astype(np.uint8)
        axis = int(np.abs(image.affine[2, :3]).argmax())
        slices = np.moveaxis(labels, axis, 0)
        slices[np.arange(len(slices)) % STEP != number % STEP] = 0
        nibabel.Nifti1Image(labels, None, image.header).to_filename(folder / "labelsTr" / file.name)
    return folder


def print_parts(description, parts):
    """Measure and print the chosen parts. Each is a title, a header, a function and data sets."""
    parser = parser_for(description, parts=list(parts))
    parser.add_argument("--sets", nargs="+", help="only these data sets")
    given = parser.parse_args()
    for part in given.parts:
        title, header, measure, names = parts[part]
        rows = []
        for name in names:
            if name in (given.sets or names):
                path = given.cache / "hand_work" / name / f"{part}.json"
                figures = cached(path, partial(measure, given, name))
                rows.append([name, *(f"{figure:.3f}" for figure in figures)])
        print_table(title, ["Data set", *header], rows)


def measured_run(words):
    started = time.perf_counter()
    command = [Path(sys.executable).with_name("atlasweave"), *words]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    return {
        "cpu_s": usage.ru_utime + usage.ru_stime,
        "wall_s": time.perf_counter() - started,
        "peak_mb": usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
    }


if __name__ == "__main__":
    print(json.dumps(measured_run(sys.argv[1:])))
