"""The peer: ANTs' programs, from PATH, on one thread and with ANTsPy's default settings.

Install them with `micromamba create -p ants -c conda-forge ants`, and add `ants/bin` to PATH.
Images are files. Times are the programs' CPU seconds, reading and writing included.
"""

import os
import resource
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import SimpleITK as sitk

_ENVIRONMENT = {"ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": "1", "ANTS_RANDOM_SEED": "1"}
_STAGES = {
    "Affine": [("Affine[0.25]", ",regular,0.2", "2100x1200x1200x10", "3x2x1x0", "6x4x2x1")],
    "SyN": [
        ("Affine[0.25]", ",regular,0.2", "2100x1200x1200x0", "3x2x1x0", "4x2x2x1"),
        ("SyN[0.2,3,0]", "", "[40x20x0,1e-7,8]", "2x1x0", "4x2x1"),
    ],
}
"""Each stage's transform, sampling of the metric, iterations, smoothing and shrink factors."""


@dataclass(frozen=True)
class Registration:
    """A mapping from the target's points to the source's. Its files lie in `folder`."""

    target: Path
    folder: Path
    transforms: tuple[Path, ...]
    """In the order that a point passes through them: SyN's field, if any, and the affine."""
    cpu_s: float

    @property
    def warped(self):
        """The file of the source on the target's grid."""
        return self.folder / "warped.nii"

    def labels(self, source_labels):
        """The file of the source's labels on the target's grid."""
        output = self.folder / "labels.nii"
        self._apply("-i", source_labels, "-n", "NearestNeighbor", "-u", "int", "-o", output)
        return output

    def field(self):
        """The file of the whole mapping, as an ITK displacement field on the target's grid."""
        output = self.folder / "field.nii"
        self._apply("-o", f"[{output},1]")
        return output

    def _apply(self, *words):
        chain = [word for path in self.transforms for word in ("-t", path)]
        _run("antsApplyTransforms", "-d", 3, "-r", self.target, *chain, *words)


def register(source, target, folder, *, kind="SyN"):
    """Register by "SyN" or "Affine", with Mattes information, from the centres of mass."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    words = ["-d", 3, "--float", 1, "-u", 0, "-z", 1, "-r", f"[{target},{source},1]"]
    for transform, sampling, iterations, smoothing, shrink in _STAGES[kind]:
        words += ["-m", f"mattes[{target},{source},1,32{sampling}]", "-t", transform]
        words += ["-c", iterations, "-s", smoothing, "-f", shrink]
    cpu_s = _run("antsRegistration", *words, "-o", f"[{folder / 'ants-'},{folder / 'warped.nii'}]")
    field = [folder / "ants-1Warp.nii.gz"] if kind == "SyN" else []
    return Registration(Path(target), folder, (*field, folder / "ants-0GenericAffine.mat"), cpu_s)


def joint_label_fusion(scan, atlases, output, folder, *, voxel_mm=None, search_radius=3):
    """Label a scan from (image, labels) pairs by SyN and joint label fusion. Returns CPU seconds.

    Intensities are scaled to 0..1, and labels are fused wherever any atlas has one.
    """
    started = _children_cpu_s()
    target = _prepared(scan, folder / "target.nii", voxel_mm)
    voters, union = [], 0
    for n, (image, labels) in enumerate(atlases):
        source = _prepared(image, folder / "source.nii", voxel_mm)
        registration = register(source, target, folder / f"atlas{n}")
        warped_labels = registration.labels(labels)
        voters += ["-g", registration.warped, "-l", warped_labels]
        union = (sitk.ReadImage(warped_labels) > 0) | union
    mask, fused = folder / "mask.nii", folder / "fused.nii"
    sitk.WriteImage(union, mask)
    settings = "-a", 0.01, "-b", 4, "-p", 2, "-m", "PC", "-s", search_radius
    _run("antsJointFusion", "-d", 3, "-t", target, "-x", mask, *voters, *settings, "-o", fused)
    back = "-r", scan, "-n", "GenericLabel", "-u", "int"
    _run("antsApplyTransforms", "-d", 3, "-i", fused, *back, "-o", output)
    return _children_cpu_s() - started


def _prepared(image, output, voxel_mm):
    if voxel_mm:
        spacing, linear, floats = "x".join([str(voxel_mm)] * 3), 0, 6
        _run("ResampleImage", 3, image, output, spacing, 0, linear, floats)
    _run("ImageMath", 3, output, "Normalize", output if voxel_mm else image)
    return output


def _run(program, *words):
    if not shutil.which(program):
        raise SystemExit(f"{program} is not on PATH. Install conda-forge's package ants.")
    started = _children_cpu_s()
    subprocess.run([program, *map(str, words)], env=os.environ | _ENVIRONMENT, check=True)
    return _children_cpu_s() - started


def _children_cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
