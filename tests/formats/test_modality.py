import json
from dataclasses import replace

import numpy as np
import pytest
from formats.samples import SHARED, anatomy, load_case, needs_shared, save
from scipy import ndimage

from atlasweave.evaluation.phantom import phantom_cohort
from atlasweave.formats.datasets.cases import open_dataset
from atlasweave.formats.scans import ReadOptions, read_scan
from atlasweave.image.modality import is_hounsfield

[(CT, _)], [(MR, _)] = (phantom_cohort(1, size=32, modality=kind) for kind in ("ct", "mr"))
NOISE = np.random.default_rng(0).standard_normal(CT.voxels.shape)


def judged(voxels, modality=None):
    return is_hounsfield(replace(CT, voxels=np.float32(voxels), modality=modality))


def standardised(voxels):
    return (voxels - voxels.mean()) / voxels.std()


def test_ct_is_recognised_as_users_prepare_it():
    whole = CT.voxels
    no_air = np.where(whole < -200, np.nan, whole)
    padded = [np.pad(whole, 9, constant_values=value) for value in (0, -2000, -3024, -8192)]
    for voxels in whole, whole.clip(-125, 275), no_air, whole + 30 * NOISE, *padded:
        assert judged(voxels) and judged(voxels, "CT") and not judged(voxels, "MR")


@pytest.mark.parametrize("modality", [None, "CT"])
def test_ct_on_another_scale_is_not_in_hounsfield_units(modality):
    offset = CT.voxels + 1024
    padded = np.pad(offset, 4, constant_values=-2000)
    for voxels in offset, padded, offset / offset.max(), standardised(offset), offset * np.nan:
        assert not judged(voxels, modality)


@pytest.mark.parametrize("brightest", [300, 1000, 4000])
def test_mr_with_negative_values_is_not_ct(brightest):
    scaled = MR.voxels * brightest / MR.voxels.max()
    masked = np.pad(scaled * (scaled > brightest / 8), 4)
    noisy = masked + np.random.default_rng(1).normal(0, brightest / 10, masked.shape)
    ringing = ndimage.shift(masked, 0.5, order=5)
    for voxels in noisy, ringing, standardised(scaled), 100 * standardised(scaled):
        assert voxels.min() < 0 and not judged(voxels)


def test_a_crop_without_fat_or_air_needs_a_statement():
    assert judged(30 + 12 * NOISE, "CT") and not judged(30 + 12 * NOISE)


@pytest.mark.parametrize(
    ("description", "channel", "modality"),
    [
        ({"modality": {"0": "CT", "note": "portal venous"}}, None, "CT"),
        ({"modality": "ct"}, 1, "CT"),
        ({"modality": ["MRI"]}, None, "MR"),
        ({"channel_names": {"0": "T1w", "1": "FLAIR"}}, None, "MR"),
        ({"channel_names": {"0": "PET", "1": "CT_venous"}}, 1, "CT"),
        ({"channel_names": {"0": "PET", "1": "CT"}}, 0, None),
        ({"channel_names": {"0": "nonCT"}}, None, None),
        ({"channel_names": {"0": "zscore"}}, None, None),
        ({}, None, None),
    ],
)
def test_a_cases_scan_has_the_modality_of_dataset_json(tmp_path, description, channel, modality):
    for folder, voxels in zip(("images", "labels"), anatomy(), strict=True):
        save(tmp_path / folder / "a.nii", voxels)
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    dataset = open_dataset(tmp_path, ReadOptions(channel))
    assert load_case(dataset, dataset.cases[0]).scan.modality == modality


@needs_shared
def test_real_scans():
    assert is_hounsfield(read_scan(SHARED / "slicer/CTChest4.nrrd").scan)
    assert not is_hounsfield(read_scan(SHARED / "nibabel/anatomical.nii").scan)
