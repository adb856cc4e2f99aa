"""Units, MINC and TIFF."""

import gzip
from pathlib import Path

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from formats.samples import (
    AFFINE,
    FLIP,
    anatomy,
    assert_same,
    itk_affine,
    itk_image,
    load_case,
    oblique,
)
from PIL import Image

from atlasweave.formats.datasets.cases import open_dataset
from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.scans import ReadOptions, read_scan
from atlasweave.formats.writing import ENDINGS, write_labels
from atlasweave.image.volumes import LabelMap
from atlasweave.runtime.errors import InputError

VOXELS, LABELS = anatomy()
NIBABEL_SAMPLES = Path(nib.__file__).parent / "tests" / "data"
OME = '<OME><Image><Pixels SizeZ="8" SizeT="{}" PhysicalSizeX="25" PhysicalSizeY="40" '
OME += 'PhysicalSizeZ="0.05" PhysicalSizeZUnit="mm"><Channel ID="0"/></Pixels></Image></OME>'


def save_in_units(path, affine, unit, mm):
    numbers = affine[:3] / mm
    header = {"space": "right-anterior-superior", "space units": ["UNIT"] * 3}
    header |= {"space directions": numbers[:, :3].T, "space origin": numbers[:, 3]}
    nrrd.write(str(path), VOXELS, header)
    path.write_bytes(path.read_bytes().replace(b"UNIT", unit, 3))
    return path


@pytest.mark.parametrize(
    ("unit", "mm"),
    [
        *((name.encode(), 1e-3) for name in ("microns", "Micrometres", "µm", "μm")),
        (b"\xb5m", 1e-3),
        (b"nm", 1e-6),
        (b"centimeter", 10),
        (b"millimeters", 1),
        (b"", 1),
    ],
)
def test_every_spelling_of_a_unit(tmp_path, unit, mm):
    assert_same(read_scan(save_in_units(tmp_path / "a.nrrd", AFFINE, unit, mm)).scan, VOXELS)


def test_units_of_a_file_without_a_space(tmp_path):
    header = {"spacings": [25, 40, 2], "units": ["um", "um", "mm"]}
    nrrd.write(str(tmp_path / "a.nrrd"), VOXELS, header)
    assert read_scan(tmp_path / "a.nrrd").scan.grid.spacing_mm == pytest.approx([0.025, 0.04, 2])


@pytest.mark.parametrize("ending", ENDINGS)
def test_outputs_overlay_a_scan_in_microns_and_read_back_in_mm(tmp_path, ending):
    scan = read_scan(save_in_units(tmp_path / "a.nrrd", oblique(0), b"um", 1e-3))
    path = tmp_path / f"out{ending}"
    write_labels(path, LabelMap(LABELS, scan.scan.grid), scan)
    seen = sitk.ReadImage(path)
    np.testing.assert_allclose(itk_affine(seen), itk_affine(sitk.ReadImage(scan.name)), rtol=1e-4)
    assert_same(read_labels(path).labels, LABELS, oblique(0))
    sitk.WriteImage(seen, tmp_path / f"edited{ending}")
    for source in path, tmp_path / f"edited{ending}":
        assert_same(read_labels(source, on=scan).labels, LABELS, oblique(0))


@pytest.mark.parametrize("ending", [".mnc", ".tif"])
def test_data_sets_of_minc_and_tiff_are_read_as_itk_does(tmp_path, ending):
    for folder, voxels in ("images", VOXELS), ("labels", LABELS):
        (tmp_path / folder).mkdir()
        sitk.WriteImage(itk_image(voxels, oblique(1)), tmp_path / folder / f"a{ending}")
    dataset = open_dataset(tmp_path)
    case = load_case(dataset, dataset.cases[0])
    affine = itk_affine(sitk.ReadImage(dataset.cases[0].image))
    assert_same(case.scan, VOXELS, affine)
    assert_same(case.labels, LABELS, affine)
    assert ("no slice spacing" in case.notes[0]) == (ending == ".tif")


@pytest.mark.skipif(not NIBABEL_SAMPLES.is_dir(), reason="nibabel came without its samples")
@pytest.mark.parametrize("sample", ["_1_scale.mnc", "_4d.mnc"])
def test_both_versions_from_the_minc_tools_count_in_ras(tmp_path, sample):
    old, new = (NIBABEL_SAMPLES / f"minc{version}{sample}" for version in (1, 2))
    (tmp_path / "a.mnc.gz").write_bytes(gzip.compress(old.read_bytes()))
    image = nib.load(old)
    last = image.get_fdata().reshape(-1, *image.shape[-3:])[-1]
    for path, order in (old, [0, 1, 2]), (tmp_path / "a.mnc.gz", [0, 1, 2]), (new, [2, 1, 0]):
        scan = read_scan(path, ReadOptions(channel=1)).scan
        np.testing.assert_allclose(scan.voxels, last.transpose(order), atol=1e-6)
        np.testing.assert_allclose(scan.grid.affine, image.affine[:, [*order, 3]])


def save_stack(path, description):
    first, *others = (Image.fromarray(page) for page in (VOXELS + 50).T.astype(np.uint16))
    tags = {270: description, 282: 1 / 25, 283: 1 / 40, 296: 1}
    first.save(path, save_all=True, append_images=others, tiffinfo=tags)
    return path


@pytest.mark.parametrize(
    "description", ["ImageJ=1.54\nimages=8\nslices=8\nunit=\\u00B5m\nspacing=50\n", OME.format(1)]
)
def test_a_calibrated_stack(tmp_path, description):
    scan = read_scan(save_stack(tmp_path / "a.tif", description)).scan
    assert_same(scan, VOXELS + 50, FLIP @ np.diag([0.025, 0.04, 0.05, 1]))


@pytest.mark.parametrize(
    "description",
    ["ImageJ=1.54\nimages=8\nchannels=2\nslices=4\n", OME.format(2), '{"shape": [2, 4, 10, 12]}'],
)
def test_interleaved_stacks_are_refused(tmp_path, description):
    with pytest.raises(InputError, match="mixes slices with channels"):
        read_scan(save_stack(tmp_path / "a.tif", description))
