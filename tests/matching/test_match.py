import csv

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from scipy import ndimage

from atlasweave.alignment.affine import rotation_about
from atlasweave.evaluation.phantom import phantom_cohort
from atlasweave.formats.landmarks import read_landmarks, write_landmarks
from atlasweave.image.grid import Grid, affine_of, transform_points
from atlasweave.image.resample import Warp, warp_labels, warp_scan
from atlasweave.image.volumes import Scan
from atlasweave.matching.options import PRESETS, MatchOptions
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.threads import use_threads
from atlasweave.workflows.match import match

LPS = np.array([-1, -1, 1])
(SCAN, LABELS), (OTHER, OTHER_LABELS) = phantom_cohort(2, size=40)
VOXEL_MM = SCAN.grid.spacing_mm.max()
POINTS = SCAN.grid.to_mm(np.argwhere(LABELS.voxels)[::50])


def in_memory(volume):
    return volume.voxels, volume.grid.affine


def moved(header=None):
    """The scan turned, far away and in another axis order; and the way back."""
    header = rotation_about(1, 10) @ np.eye(3)[[2, 0, 1]] * [1, -1, 1] if header is None else header
    grid = Grid((40, 40, 40), affine_of(header * SCAN.grid.extent_mm.mean() / 40, 300))
    turn = rotation_about(2, 15)
    truth = affine_of(turn, SCAN.grid.centre_mm - turn @ grid.centre_mm)
    return warp_scan(SCAN, grid, Warp(truth)), truth


def error_mm(mapping, truth):
    return np.linalg.norm(mapping(transform_points(np.linalg.inv(truth), POINTS)) - POINTS, axis=1)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder, (target, truth) = tmp_path_factory.mktemp("match"), moved()
    ids = LABELS.voxels.astype(np.int32) * 100_000
    for name, voxels, grid in (
        ("source", SCAN.voxels, SCAN.grid),
        ("labels", ids, SCAN.grid),
        ("target", target.voxels, target.grid),
    ):
        nibabel.save(nibabel.Nifti1Image(voxels, grid.affine), folder / f"{name}.nii")
    write_landmarks(folder / "points.fcsv", {"first": POINTS[0], "last": POINTS[-1]})
    found = match(
        folder / "source.nii",
        folder / "target.nii",
        folder / "out",
        labels=folder / "labels.nii",
        landmarks=folder / "points.fcsv",
    )
    return folder, found, truth


def test_a_known_motion_is_recovered(written):
    _, found, truth = written
    assert error_mm(found.to_source, truth).mean() < VOXEL_MM / 2
    assert error_mm(lambda p: transform_points(found.affine, p), truth).mean() < VOXEL_MM / 2
    assert not found.doubts


def test_simpleitk_reproduces_the_warp_and_the_labels(written):
    folder, _, _ = written
    field = sitk.ReadImage(folder / "out/field.nii.gz", sitk.sitkVectorFloat64)
    transform, target = (
        sitk.DisplacementFieldTransform(field),
        sitk.ReadImage(folder / "target.nii"),
    )

    def both(source, ours, *how):
        theirs = sitk.Resample(sitk.ReadImage(folder / source), target, transform, *how)
        return map(sitk.GetArrayFromImage, (theirs, sitk.ReadImage(folder / "out" / ours)))

    theirs, ours = both("source.nii", "warped.nii.gz", sitk.sitkLinear, float(SCAN.voxels.min()))
    assert np.quantile(np.abs(theirs - ours), 0.999) < 0.003 * np.ptp(SCAN.voxels)
    theirs, ours = both("labels.nii", "labels.nii.gz", sitk.sitkNearestNeighbor)
    assert ours.max() == 800_000 and (theirs == ours).mean() > 0.999


def test_simpleitk_reads_the_affine(written):
    folder, found, _ = written
    theirs = sitk.ReadTransform(folder / "out/affine.tfm").TransformPoint(POINTS[0] * LPS)
    np.testing.assert_allclose(theirs * LPS, transform_points(found.affine, POINTS[0]), atol=1e-6)


def test_landmarks_are_carried_by_the_inverse(written):
    folder, found, _ = written
    carried = read_landmarks(folder / "out/landmarks.fcsv")
    assert list(carried) == ["first", "last"]
    np.testing.assert_allclose(found.to_source(list(carried.values())), POINTS[[0, -1]], atol=0.01)


def test_the_table_agrees_with_the_supervoxel_maps_and_the_truth(written):
    folder, found, truth = written
    with (folder / "out/matches.csv").open() as file:
        _, *rows = csv.reader(file)
    table = np.array(rows, float)
    best = table[np.argsort(-table[:, 8])[:50]]
    misses = np.linalg.norm(transform_points(truth, best[:, 1:4]) - best[:, 5:8], axis=1)
    assert np.median(misses) < found.pairing.source.scale.supervoxel_mm
    for side, first in ("target", 0), ("source", 4):
        image = nibabel.load(folder / f"out/{side}-supervoxels.nii.gz")
        numbers = np.asarray(image.dataobj)
        centres = ndimage.center_of_mass(np.ones(numbers.shape), numbers, best[:, first])
        gaps = transform_points(image.affine, centres) - best[:, first + 1 : first + 4]
        assert np.abs(gaps).mean() < VOXEL_MM / 2
    assert len(Image.open(folder / "out/matches.png").getcolors(2**24)) > 100


def test_a_changed_result_is_not_overwritten(tmp_path):
    (tmp_path / "affine.tfm").write_text("mine")
    with pytest.raises(InputError, match="overwrite"):
        match(in_memory(SCAN), in_memory(OTHER), tmp_path)
    assert (tmp_path / "affine.tfm").read_text() == "mine"


@pytest.mark.parametrize(
    "options", [PRESETS["paper"], PRESETS["thorough"], MatchOptions(model="rigid")]
)
def test_other_options_recover_it_too(options):
    target, truth = moved()
    found = match(in_memory(SCAN), in_memory(target), options=options)
    assert error_mm(lambda p: transform_points(found.affine, p), truth).mean() < VOXEL_MM
    if options.model == "rigid":
        linear = found.affine[:3, :3]
        np.testing.assert_allclose(linear @ linear.T, np.eye(3), atol=1e-6)


def test_a_sheared_target_gets_its_field_and_labels():
    target, truth = moved(np.array([[1, 0, 0], [0, 1, 0.25], [0, 0, 1]]))
    found = match(in_memory(SCAN), in_memory(target), labels=in_memory(LABELS))
    true = warp_labels(LABELS, target.grid, Warp(truth), outside=0).voxels
    assert (found.labels.voxels == true)[true > 0].mean() > 0.8
    points = target.grid.to_mm(np.argwhere(true))
    gaps = points + found.field()[true > 0] - found.to_source(points)
    assert np.abs(gaps).mean() < 0.05 * VOXEL_MM


def test_labels_cross_between_patients_alike_on_any_threads():
    def carried(threads):
        with use_threads(threads):
            return match(in_memory(SCAN), in_memory(OTHER), labels=in_memory(LABELS)).labels.voxels

    alone, true = carried(1), OTHER_LABELS.voxels
    assert (alone == true)[true > 0].mean() > 0.7
    assert np.array_equal(alone, carried(3))


@pytest.mark.parametrize("shape", [(40, 40, 40), (2, 3, 2)])
def test_unrelated_scans_are_doubted(shape, tmp_path):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 3000, shape), 2)
    (doubt,) = match(in_memory(SCAN), (noise, SCAN.grid.affine), tmp_path).doubts
    assert "nothing in common" in doubt


def test_simpleitk_undoes_the_field_with_its_inverse(written):
    folder, _, _ = written
    forward, backward = (
        sitk.DisplacementFieldTransform(sitk.ReadImage(folder / name, sitk.sitkVectorFloat64))
        for name in ("out/field.nii.gz", "out/inverse-field.nii.gz")
    )
    back = [forward.TransformPoint(backward.TransformPoint(p)) for p in (POINTS * LPS).tolist()]
    assert np.linalg.norm(back - POINTS * LPS, axis=1).mean() < 0.03 * VOXEL_MM


def test_the_jacobian_is_the_fields_and_has_no_fold(tmp_path):
    found = match(in_memory(SCAN), in_memory(OTHER), tmp_path)
    slopes = np.stack(np.gradient(found.field(), axis=(0, 1, 2)), axis=-1)
    expected = np.linalg.det(np.eye(3) + slopes @ OTHER.grid.inverse[:3, :3])
    written = nibabel.load(tmp_path / "jacobian.nii.gz").get_fdata()
    assert expected.min() > 0 and written.min() > 0
    assert np.median(np.abs(written / expected - 1)) < 0.05 < expected.std()


@pytest.mark.parametrize("kind", ["inverted", "MR to CT"])
def test_another_contrast_is_matched(kind):
    target, truth = moved()
    source, voxels = SCAN, 3000 - target.voxels
    if kind == "MR to CT":
        source, voxels = phantom_cohort(2, size=40, modality="mr")[0][0], target.voxels
    found = match(in_memory(source), (voxels, target.grid.affine))
    assert error_mm(found.to_source, truth).mean() < VOXEL_MM / 2


def test_a_header_in_any_pose_is_matched():
    turn = affine_of(rotation_about(0, 130) @ rotation_about(1, 70), 50)
    found = match(in_memory(SCAN), (SCAN.voxels, turn @ SCAN.grid.affine))
    assert error_mm(found.to_source, np.linalg.inv(turn)).mean() < 0.1 * VOXEL_MM
    assert not found.doubts


def test_a_mirrored_header_is_followed_and_reported():
    mirror = np.diag([-1.0, 1, 1, 1])
    found = match(in_memory(SCAN), (SCAN.voxels, mirror @ SCAN.grid.affine))
    assert error_mm(found.to_source, mirror).mean() < 0.1 * VOXEL_MM
    assert "mirror images" in found.doubts[0]


def test_a_motion_deep_inside_a_lung_is_followed():
    random, grid = np.random.default_rng(0), Grid.regular((56, 56, 56), 4)
    radii = np.linalg.norm(np.indices(grid.shape).T - 27.5, axis=-1) / 28
    texture = ndimage.gaussian_filter(random.normal(size=grid.shape), 1.2)
    texture /= texture.std()
    voxels = np.select([radii < 0.8, radii < 0.97], [-780 + 90 * texture, 40 + 60 * texture], -1000)
    shifts = np.exp(-((radii[..., None] / 0.4) ** 2)) * [8, 0, 5]
    truth = Warp(np.eye(4), shifts.astype(np.float32), grid)
    target = warp_scan(Scan(voxels.astype(np.float32), grid), grid, truth)
    found, points = (
        match((voxels, grid.affine), in_memory(target)),
        grid.to_mm(np.argwhere(radii < 0.2)),
    )
    assert np.linalg.norm(found.to_source(points) - truth.apply(points), axis=1).mean() < 1.5
