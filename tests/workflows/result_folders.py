"""Reading and editing the files of `segment` as a user would."""

import csv

import nibabel
import numpy as np
import SimpleITK as sitk


def table(out):
    with (out / "volumes.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def edit(path, change):
    image = nibabel.load(path)
    nibabel.Nifti1Image(change(np.asarray(image.dataobj)), image.affine).to_filename(path)


def paint(path, index, label):
    """Set one voxel, and save the file as ITK's editors do."""
    image = sitk.ReadImage(path)
    image[index] = label
    sitk.WriteImage(image, path)


def contents(folder, *patterns):
    paths = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
    return {path: path.read_bytes() for path in paths}
