"""Small generated files, written by libraries other than the code under test."""

from itertools import permutations, product
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid
from scipy.spatial.transform import Rotation

from atlasweave.formats.datasets.cases import paired, read_case_labels, read_case_scan
from atlasweave.formats.scans import DEFAULTS

SHARED = Path(__file__).parents[3] / "shared" / "formats"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="no real sample files")

FLIP = np.diag([-1.0, -1, 1, 1])
AFFINE = np.array([[1.5, 0, 0, -20], [0, 2, 0, 310], [0, 0, 3, -400], [0, 0, 0, 1]])
ORIENTATIONS = [
    np.column_stack([order, signs])
    for order in permutations(range(3))
    for signs in product((1, -1), repeat=3)
]


def anatomy(seed=0, shape=(12, 10, 8)):
    """Intensities, and two labels that no flip maps onto themselves."""
    labels = np.zeros(shape, np.uint8)
    labels[2:7, 1:6, 1:5], labels[8:11, 6:9, 3:7] = 1, 2
    noise = np.random.default_rng(seed).integers(-50, 50, shape)
    return (noise + 300 * labels.astype(int)).astype(np.int16), labels


def oblique(seed):
    random = np.random.default_rng(seed)
    affine = np.eye(4)
    affine[:3, :3] = Rotation.random(random_state=seed).as_matrix() * random.uniform(0.5, 4, 3)
    affine[:3, 0] *= random.choice([-1, 1])
    affine[:3, 3] = random.uniform(-500, 500, 3)
    return affine


def save(path, voxels, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() in (".nrrd", ".nhdr", ".mha", ".mhd"):
        sitk.WriteImage(itk_image(voxels, affine), path, True)
    elif path.suffix == ".mgz":
        nib.save(nib.MGHImage(voxels, affine), path)
    else:
        nib.save(nib.Nifti1Image(voxels, affine, dtype=voxels.dtype), path)
    return path


def itk_image(voxels, affine=AFFINE):
    image, lps = sitk.GetImageFromArray(voxels.T), FLIP @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(lps[:3, 3].tolist())
    image.SetDirection((lps[:3, :3] / spacing).ravel().tolist())
    return image


def itk_affine(image):
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    affine[:3, 3] = image.GetOrigin()
    return FLIP @ affine


def assert_same(volume, voxels, affine=AFFINE):
    np.testing.assert_array_equal(volume.voxels, voxels)
    np.testing.assert_allclose(volume.grid.affine, affine, atol=1e-3)


def save_series(folder, voxels, affine=AFFINE, *, depths=None, number=1, seed=0, **tags):
    """A CT series in shuffled, extension-less files. Slice k lies at third index `depths[k]`."""
    folder.mkdir(parents=True, exist_ok=True)
    lps, count = FLIP @ affine, voxels.shape[2]
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    paths = []
    for k, place in enumerate(np.random.default_rng(seed).permutation(count)):
        position = lps @ [0, 0, k if depths is None else depths[k], 1]
        file = pydicom.Dataset()
        file.update(
            {
                "SpecificCharacterSet": "ISO_IR 100",
                "SOPClassUID": uid.CTImageStorage,
                "SOPInstanceUID": f"2.25.{number}{seed}{k:03}",
                "StudyInstanceUID": "2.25.7",
                "SeriesInstanceUID": f"2.25.8{number}",
                "FrameOfReferenceUID": "2.25.9",
                "Modality": "CT",
                "PatientName": "Secrét^Patient",
                "PatientID": "SECRET123",
                "SeriesDescription": "SECRET123 chest",
                "SeriesNumber": number,
                "InstanceNumber": int(place),
                "SliceThickness": 3,
                "ImagePositionPatient": position[:3].round(5).tolist(),
                "ImageOrientationPatient": (lps[:3, :2] / spacing[:2]).T.ravel().round(8).tolist(),
                "PixelSpacing": spacing[1::-1].round(8).tolist(),
                "RescaleSlope": 1,
                "RescaleIntercept": -1024,
            }
            | tags
        )
        pixels = np.ascontiguousarray(voxels[:, :, k].T + 1024, np.uint16)
        file.set_pixel_data(pixels, "MONOCHROME2", 16, generate_instance_uid=False)
        paths.append(folder / f"IM{number}{seed}{place:03}")
        file.save_as(paths[-1], enforce_file_format=True)
    return paths


def save_segments(path, layers, segments, affine=AFFINE):
    """A Slicer segmentation. `segments` holds (name, layer, value)."""
    import nrrd

    path.parent.mkdir(parents=True, exist_ok=True)
    directions = (FLIP @ affine)[:3, :3].T
    header = {"space": "left-posterior-superior", "space origin": (FLIP @ affine)[:3, 3]}
    if len(layers) > 1:
        header["kinds"] = ["list", "domain", "domain", "domain"]
        directions = np.vstack([np.full(3, np.nan), directions])
    header["space directions"] = directions
    for n, (name, layer, value) in enumerate(segments):
        fields = {"Name": name, "Layer": layer, "LabelValue": value, "Color": "1 0.2 0"}
        header |= {f"Segment{n}_{key}": str(text) for key, text in fields.items()}
    nrrd.write(str(path), np.stack(layers) if len(layers) > 1 else layers[0], header)
    return path


def load_case(dataset, case, options=DEFAULTS):
    scan = read_case_scan(dataset, case, options)
    return paired(scan, read_case_labels(dataset, case, options, scan), dataset.structures)
