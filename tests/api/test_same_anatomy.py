"""The same anatomy gets the same labels, however it was scanned and saved."""

from itertools import permutations, product

import nibabel
import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

import atlasweave
from atlasweave.evaluation.phantom import phantom_cohort

SAME = 0.95
SIZE = 40


class Subject:
    """A small library, a further scan, and the labels that the clean scan gets."""

    def __init__(self, folder, modality, stored=lambda voxels: voxels):
        *atlases, (scan, truth) = phantom_cohort(4, seed=1, size=SIZE, modality=modality)
        pairs = {
            str(n): ((stored(image.voxels), image.grid.affine), (labels.voxels, image.grid.affine))
            for n, (image, labels) in enumerate(atlases)
        }
        self.library = atlasweave.build(pairs, folder)
        self.voxels, self.affine, self.truth = scan.voxels, scan.grid.affine, truth.voxels
        self.clean = self.labels(stored(self.voxels))

    def labels(self, voxels, affine=None):
        scan = voxels, self.affine if affine is None else affine
        return atlasweave.segment(self.library, scan)[0].labels


@pytest.fixture(scope="module")
def ct(tmp_path_factory):
    return Subject(tmp_path_factory.mktemp("ct"), "ct")


@pytest.fixture(scope="module")
def mr(tmp_path_factory):
    return Subject(tmp_path_factory.mktemp("mr"), "mr")


def dice(first, second):
    """The mean over the structures of either."""
    masks = [(first == n, second == n) for n in np.union1d(first, second) if n]
    return np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in masks])


def clipped(voxels):
    return voxels.clip(-125, 275)


def test_the_clean_scans_are_labelled_well(ct, mr):
    assert dice(ct.clean, ct.truth) > 0.8 and dice(mr.clean, mr.truth) > 0.8


def test_any_axis_order_gives_identical_labels(ct):
    orders = list(product(permutations(range(3)), product((1, -1), repeat=3)))
    for n in np.random.default_rng(0).choice(48, 4, replace=False):
        turn = np.transpose(orders[n])
        image = nibabel.Nifti1Image(ct.voxels, ct.affine).as_reoriented(turn)
        labels = ct.labels(np.asarray(image.dataobj), image.affine)
        assert np.array_equal(labels, nibabel.apply_orientation(ct.clean, turn))


def test_a_far_origin_gives_identical_labels(ct):
    moved = from_matvec(np.eye(3), [700.3, -450.1, 1200]) @ ct.affine
    assert np.array_equal(ct.labels(ct.voxels, moved), ct.clean)


def test_oblique_axes(ct):
    turn = from_matvec(Rotation.from_euler("xz", [8, -11], degrees=True).as_matrix())
    assert dice(ct.labels(ct.voxels, turn @ ct.affine), ct.clean) >= SAME


def test_mr_scaled_by_ten_thousand(mr):
    assert dice(mr.labels(mr.voxels * 10_000), mr.clean) >= SAME


@pytest.mark.parametrize(("kind", "value"), [("mr", 1e6), ("ct", 30_000)])
def test_hot_voxels_and_metal(kind, value, request):
    subject = request.getfixturevalue(kind)
    voxels = subject.voxels.copy()
    voxels.flat[np.random.default_rng(0).choice(np.flatnonzero(subject.truth == 0), 8)] = value
    assert dice(subject.labels(voxels), subject.clean) >= SAME


def outside_circle(shape):
    x, y = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape[:2]), indexing="ij")
    return (np.hypot(x, y) > 1.1)[..., None]


@pytest.mark.parametrize("padding", [-2000, -3024, np.nan])
def test_ct_padded_outside_the_circle(ct, padding):
    voxels = np.where(outside_circle(ct.voxels.shape), padding, ct.voxels)
    assert dice(ct.labels(voxels), ct.clean) >= SAME


def test_clipped_ct_against_full_range_atlases(ct):
    assert dice(ct.labels(clipped(ct.voxels)), ct.clean) >= SAME


def test_full_range_ct_against_clipped_atlases(tmp_path):
    subject = Subject(tmp_path, "ct", clipped)
    assert dice(subject.labels(subject.voxels), subject.clean) >= SAME


@pytest.mark.parametrize("kind", ["ct", "mr"])
def test_unmeasured_voxels_get_no_label_and_spare_the_rest(kind, request):
    subject = request.getfixturevalue(kind)
    voxels = subject.voxels.copy()
    voxels[..., :2] = np.nan
    voxels[tuple(np.argwhere(subject.truth == 1)[::150].T)] = np.inf
    labels, known = subject.labels(voxels), np.isfinite(voxels)
    assert not labels[~known].any() and dice(labels, subject.clean * known) >= SAME


@pytest.mark.parametrize("half", ["upper", "lower"])
def test_half_the_region_gets_what_is_in_view_and_nothing_else(ct, half):
    middle = int(np.argwhere(ct.truth)[:, 2].mean())
    span = slice(middle, None) if half == "upper" else slice(middle)
    labels, truth = ct.labels(ct.voxels[..., span]), ct.truth[..., span]
    for label in (1, 2, 3, 5, 8):
        if (truth == label).sum() > 0.3 * (ct.truth == label).sum():
            assert dice(labels == label, truth == label) > 0.75, label
        elif not (truth == label).any():
            assert not (labels == label).any(), label


def test_three_times_the_region(ct):
    depth = ct.voxels.shape[2]
    voxels = np.pad(ct.voxels, ((0, 0), (0, 0), (depth, depth)), "edge")
    assert dice(ct.labels(voxels), np.pad(ct.clean, ((0, 0), (0, 0), (depth, depth)))) >= SAME
