import shutil
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest

import atlasweave
from atlasweave import InputError
from atlasweave.formats.scans import LoadedScan, open_volume, read_scan
from atlasweave.image.grid import Grid
from atlasweave.library.store import open_library
from atlasweave.methods import auto
from atlasweave.workflows.plausibility import check_scan, geometry_doubts

SHARED_DATA = Path(__file__).parents[3] / "shared" / "data"

THICK = [Grid.regular((216, 256, 10), (1.5, 1.5, 10)), Grid.regular((232, 256, 9), (1.4, 1.4, 10))]
FINE = [Grid.regular((512, 512, 120), (0.7, 0.7, 2.5))]


def as_mr(voxels):
    return 3 * (voxels - voxels.min())


@pytest.mark.parametrize(
    "change",
    [
        lambda hu: hu + 1024,
        lambda hu: (hu - hu.min()) / np.ptp(hu),
        lambda hu: (hu - hu.mean()) / hu.std(),
        as_mr,
    ],
)
def test_values_that_a_ct_library_cannot_see_are_refused(quick_library, phantom_scans, change):
    image = nibabel.load(phantom_scans[0])
    with pytest.raises(InputError, match=r"run from .* not the Hounsfield units \(HU\)"):
        atlasweave.segment(quick_library, (change(image.get_fdata()), image.affine))


def test_the_modality_is_compared_with_the_librarys(quick_library, phantom_scans):
    ct_library, ct = open_library(quick_library), read_scan(phantom_scans[0]).scan
    mr_library = replace(ct_library, settings=replace(ct_library.settings, hounsfield_window=None))
    mr, clipped = replace(ct, voxels=as_mr(ct.voxels)), replace(ct, voxels=ct.voxels.clip(0))
    assert check_scan(LoadedScan(ct), ct_library) == check_scan(LoadedScan(mr), mr_library) == ()
    assert "are CT's Hounsfield units" in check_scan(LoadedScan(ct), mr_library)[0]
    assert "may not be the Hounsfield units" in check_scan(LoadedScan(clipped), ct_library)[0]
    with pytest.raises(InputError, match="is MR, but the library is CT"):
        check_scan(LoadedScan(replace(clipped, modality="MR")), ct_library)


def test_stated_ct_is_refused_by_a_library_of_stated_mr(quick, phantom_dataset, tmp_path):
    dataset = shutil.copytree(phantom_dataset, tmp_path / "dataset")
    (dataset / "dataset.json").write_text('{"modality": {"0": "MRI"}}')
    library = open_library(atlasweave.build(dataset, tmp_path / "library").path)
    ct = replace(read_scan(dataset / "imagesTs/phantom04.nii.gz").scan, modality="CT")
    with pytest.raises(InputError, match="is CT, but the library is MR"):
        check_scan(LoadedScan(ct), library)


def test_an_offset_is_refused_even_where_the_window_would_show_it(quick_library, phantom_scans):
    library, ct = open_library(quick_library), read_scan(phantom_scans[0]).scan
    for_bone = replace(library, settings=replace(library.settings, hounsfield_window=(-200, 1800)))
    with pytest.raises(InputError, match="not the Hounsfield units"):
        check_scan(LoadedScan(replace(ct, voxels=ct.voxels + 1024)), for_bone)


def test_the_cause_comes_before_vaguer_doubts(quick_library, phantom_scans, monkeypatch):
    label = auto.METHODS["auto"]
    monkeypatch.setitem(auto.METHODS, "auto", lambda *task: replace(label(*task), doubts=("Odd.",)))
    voxels = nibabel.load(phantom_scans[0]).get_fdata()
    cause, vaguer = atlasweave.segment(quick_library, (voxels, np.eye(4)))[0].record.doubts
    assert "reads 1 mm" in cause and vaguer == "Odd."


@pytest.mark.parametrize(
    ("atlases", "shape", "spacing_mm", "cause"),
    [
        (THICK, (256, 208, 12), 1, "spacing was probably lost"),
        (FINE, (512, 512, 90), 1, "spacing was probably lost"),
        (THICK, (216, 256, 10), (1.5, 1.5, 1), "voxel size is far from"),
        (THICK, (216, 256, 10), (0.15, 0.15, 1), "voxel size is far from"),
        (FINE, (512, 512, 120), (1.4, 1.4, 5), "voxel size is far from"),
        (FINE, (60, 60, 20), (0.7, 0.7, 2.5), "extent is far from"),
        (FINE, (45, 45, 38), 8, "far coarser"),
    ],
)
def test_wrong_geometry_is_named(atlases, shape, spacing_mm, cause):
    (doubt,) = geometry_doubts(Grid.regular(shape, spacing_mm), atlases)
    assert cause in doubt


@pytest.mark.parametrize(
    ("atlases", "shape", "spacing_mm"),
    [
        pytest.param(THICK, (10, 256, 216), (10, 1.5, 1.5), id="another pose"),
        pytest.param(THICK, (324, 384, 100), 1, id="resampled to 1 mm"),
        pytest.param(THICK, (160, 190, 50), 1, id="resampled and cropped"),
        pytest.param(FINE, (358, 358, 150), 1, id="half the view at 1 mm"),
        pytest.param(FINE, (512, 512, 12), (0.7, 0.7, 2.5), id="a slab"),
        pytest.param(FINE, (512, 512, 360), (1, 1, 5), id="a whole body"),
        pytest.param(FINE, (512, 512, 120), (0.4, 0.4, 2), id="zoomed in"),
        pytest.param(FINE, (120, 120, 100), 3, id="downsampled"),
    ],
)
def test_other_views_and_resolutions_are_no_cause_for_doubt(atlases, shape, spacing_mm):
    assert geometry_doubts(Grid.regular(shape, spacing_mm), atlases) == ()


@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="needs the public data sets")
def test_no_real_scan_is_doubted_for_its_geometry():
    folders = [path.parent for path in SHARED_DATA.glob("*/imagesTr")]
    assert folders
    for folder in folders:
        atlases, scans = (
            [open_volume(path).grid for path in (folder / part).glob("*.nii.gz")]
            for part in ("imagesTr", "imagesTs")
        )
        assert scans and not any(geometry_doubts(grid, atlases) for grid in scans), folder
