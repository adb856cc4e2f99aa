"""Time series, channels, overlapping structures and BIDS: their accuracy and their CPU time.

Times are CPU seconds through the command line, and then through the API.
"""

import tempfile
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
from commands import both_ways
from common import arguments, built_library, cached, print_table, timed

import atlasweave
from atlasweave.evaluation.phantom import phantom_cohort


def save(path, voxels, affine):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.Nifti1Image(voxels, affine).to_filename(path)


def seconds(verb, *paths, **options):
    return " / ".join(f"{each:.1f}" for each in both_ways(verb, *paths, **options))


def fractions(given, scratch):
    """The test patients' end diastole and end systole, as series of two frames."""
    data = given.data / "cardiac"
    pairs = {
        f"{file.name.split('.')[0]}_{phase}": [
            data / f"{kind}{phase}" / file.name for kind in ("images", "labels")
        ]
        for file in sorted((data / "imagesTr").iterdir())
        for phase in ("Tr", "ES")
    }
    lines = [
        f"{image.absolute()},{labels.absolute()},{name},{name[:-3]}"
        for name, (image, labels) in pairs.items()
    ]
    (scratch / "pairs.csv").write_text("\n".join(["image,labels,name,subject", *lines]))
    libraries = {
        "End diastole": built_library(given, "cardiac")[0],
        "Both phases": atlasweave.build(scratch / "pairs.csv", given.cache / "studies" / "phases"),
    }
    yield "Atlases", "Error, right ventricle", "Error, left ventricle", "Doubted"
    for title, library in libraries.items():
        errors, doubted = [], 0
        for file in sorted((data / "imagesTs").iterdir()):
            frames, truths = (
                [nib.load(data / f"{kind}{phase}" / file.name) for phase in ("Ts", "ES")]
                for kind in ("images", "labels")
            )
            voxels = np.stack([frame.get_fdata() for frame in frames], -1)
            (result,) = atlasweave.segment(library, nib.Nifti1Image(voxels, None, frames[0].header))
            sizes = np.array([[(truth.get_fdata() == n).sum() for n in (1, 3)] for truth in truths])
            curves = {curve.id: curve.fraction or 1 for curve in result.curves.values()}
            errors.append(100 * np.abs([curves[1], curves[3]] - (1 - sizes[1] / sizes[0])))
            doubted += bool(result.record.doubts)
        yield title, *np.mean(errors, axis=0).round(1).tolist(), f"{doubted} of {len(errors)}"


def frames(given, scratch):
    library, cine = built_library(given, "cardiac")[0], next(given.data.glob("oblique/cine/*"))
    atlasweave.segment(library, cine)
    yield "Frames", "CPU s"
    yield 1, seconds("segment", library, cine, output=scratch / "one", channel=0)
    yield nib.load(cine).shape[3], seconds("segment", library, cine, output=scratch / "all")


def channels(given, scratch):
    """The phantom's second channel shows only a ball, at a random place in its large organ."""
    random = np.random.default_rng(0)
    for number, (scan, labels) in enumerate(phantom_cohort(12)):
        inside = np.argwhere(labels.voxels == 1)
        offsets = np.indices(scan.grid.shape).T - inside[random.integers(len(inside))]
        ball = np.linalg.norm(offsets, axis=-1).T < 3.5
        second = (100 * ball + random.normal(0, 10, ball.shape)).astype(np.float32)
        part, affine = "Tr" if number < 8 else "Ts", scan.grid.affine
        for channel, voxels in enumerate((scan.voxels, second)):
            save(scratch / f"phantom/images{part}/p{number}_000{channel}.nii.gz", voxels, affine)
        truth = np.where(ball, np.uint16(9), labels.voxels)
        save(scratch / f"phantom/labels{part}/p{number}.nii.gz", truth, affine)
    yield "Set", "Channel", "Dice", "Build, CPU s", "Segment, CPU s"
    for data in given.data / "temporal", scratch / "phantom":
        for channel in 0, 1, None:
            folder = scratch / f"{data.name}-{channel}"
            options = {} if channel is None else {"channel": channel}
            build_s, library = timed(atlasweave.build, data, folder / "library", **options)
            atlasweave.segment(library, data / "imagesTs", **options)
            time = seconds("segment", library.path, data / "imagesTs", output=folder, **options)
            dice = atlasweave.evaluate(folder / "api", data / "labelsTs").mean_dice
            yield data.name, options.get("channel", "Both"), f"{dice:.3f}", round(build_s), time


def layouts(given, scratch):
    """Four phantoms as BIDS, with two channels and a mask for each structure and for the body."""
    yield "Voxels across", "`check`", "`evaluate`"
    for size in 48, 192:
        root = scratch / str(size)
        for number, (scan, labels) in enumerate(phantom_cohort(4, size=size)):
            stem, affine = f"sub-{number}/anat/sub-{number}", scan.grid.affine
            for suffix, voxels in ("T1w", scan.voxels), ("T2w", -scan.voxels):
                save(root / f"{stem}_{suffix}.nii.gz", voxels, affine)
            masks = {f"s{n}": labels.voxels == n for n in np.unique(labels.voxels)[1:]}
            for name, mask in (masks | {"body": scan.voxels > -500}).items():
                path = root / f"derivatives/truth/{stem}_label-{name}_mask.nii.gz"
                save(path, mask.astype(np.uint8), affine)
                save(root / f"copies/sub-{number}_T1w/{name}.nii.gz", mask.view(np.uint8), affine)
        yield size, seconds("check", root), seconds("evaluate", root / "copies", root)


def table(part, given):
    with tempfile.TemporaryDirectory() as scratch:
        return list(part(given, Path(scratch)))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (fractions, frames, channels, layouts)}
    given = arguments(__doc__, parts=list(parts))
    for name in given.parts:
        path = given.cache / "studies" / f"{name}.json"
        header, *rows = cached(path, partial(table, parts[name], given))
        print_table(name.capitalize(), header, rows)
