"""Scans and atlases in any pose, and under any shading."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import atlasweave
from atlasweave.evaluation.phantom import phantom_cohort
from atlasweave.image.grid import affine_of
from atlasweave.image.resample import Warp, warp_labels, warp_scan
from atlasweave.localisation.poses import all_poses, degrees_between, stack_poses

CASES = phantom_cohort(5, seed=2, size=40, modality="mr")
SCAN, TRUTH = CASES[4]
MIRROR = np.diag([-1.0, 1, 1, 1])


def random_turn(seed):
    return affine_of(Rotation.random(rng=seed).as_matrix(), 100)


def built(folder, turns, ids=range(9)):
    pairs = {}
    for n, ((scan, labels), turn) in enumerate(zip(CASES, turns, strict=False)):
        affine, kept = turn @ scan.grid.affine, labels.voxels * np.isin(labels.voxels, ids)
        pairs[str(n)] = (scan.voxels, affine), (kept, affine)
    return atlasweave.build(pairs, folder)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return built(tmp_path_factory.mktemp("library"), [np.eye(4)] * 4)


@pytest.fixture(scope="module")
def usual_dice(library):
    return outcome(library)[0]


def outcome(library, voxels=SCAN.voxels, affine=SCAN.grid.affine, truth=TRUTH.voxels):
    """Mean Dice, and the doubts."""
    result = atlasweave.segment(library, (voxels, affine))[0]
    dice = atlasweave.evaluate((result.labels, affine), (truth, affine)).mean_dice
    return dice, " ".join(result.record.doubts)


@pytest.mark.parametrize("seed", range(3))
def test_a_turned_header_costs_nothing(library, usual_dice, seed):
    dice, doubts = outcome(library, affine=random_turn(seed) @ SCAN.grid.affine)
    assert dice > usual_dice - 0.02 and not doubts


def test_anatomy_that_lies_askew_in_its_voxels_is_found(library):
    turn, centre = (
        Rotation.from_rotvec([60, -110, 45], degrees=True).as_matrix(),
        SCAN.grid.centre_mm,
    )
    warp, grid = Warp(affine_of(turn, centre - turn @ centre)), SCAN.grid.with_spacing(6.0)
    scan, truth = warp_scan(SCAN, grid, warp), warp_labels(TRUTH, grid, warp, outside=0)
    assert outcome(library, scan.voxels, grid.affine, truth.voxels)[0] > 0.8


def test_a_mirrored_header_is_labelled_by_its_anatomy_and_reported(library, usual_dice):
    dice, doubts = outcome(library, affine=MIRROR @ SCAN.grid.affine)
    assert dice > usual_dice - 0.02 and "mirror image" in doubts


@pytest.mark.parametrize("ids", [range(9), (1, 2)], ids=["by labels", "by images"])
def test_atlases_may_each_lie_otherwise(tmp_path, ids):
    turns = [np.eye(4), random_turn(5), np.eye(4), random_turn(6) @ MIRROR]
    truth = TRUTH.voxels * np.isin(TRUTH.voxels, ids)
    assert outcome(built(tmp_path, turns, ids), truth=truth)[0] > 0.88


def test_strong_shading_costs_little(library, usual_dice):
    field = np.exp(np.linspace(-1.5, 1.5, SCAN.grid.shape[1]))[:, None]
    assert outcome(library, SCAN.voxels * field)[0] > usual_dice - 0.03


def test_no_rotation_is_far_from_a_pose_that_is_tried():
    poses = [pose for pose in all_poses() if np.linalg.det(pose) > 0]
    turns = Rotation.random(100, rng=0).as_matrix()
    assert max(min(degrees_between(turn, pose) for pose in poses) for turn in turns) < 35


def test_stacks_are_tried_parallel_in_both_directions_and_from_both_sides():
    poses = np.array(stack_poses(0, 2))
    kinds = np.column_stack([poses[:, 2, 0], np.linalg.det(poses)]).round(6)
    assert np.unique(kinds, axis=0, return_counts=True)[1].tolist() == [12] * 4


def test_a_slight_asymmetry_flags_a_mirrored_scan_and_no_other(tmp_path):
    def nearly_symmetric(scan, labels):
        """One half and its mirror image, with a faint mark on one side only."""
        voxels = np.maximum(scan.voxels, scan.voxels[::-1])
        organ = (labels.voxels == 1) | (labels.voxels[::-1] == 1)
        voxels[: len(voxels) // 2] *= np.where(organ, 0.85, 1)[: len(voxels) // 2]
        return (voxels, scan.grid.affine), (organ.astype(np.uint8), scan.grid.affine)

    *atlases, ((voxels, affine), (truth, _)) = (
        nearly_symmetric(*case) for case in phantom_cohort(9, seed=1, size=32, modality="mr")
    )
    library = atlasweave.build({str(n): atlas for n, atlas in enumerate(atlases)}, tmp_path)
    assert "mirror" not in outcome(library, voxels, affine, truth)[1]
    assert "mirror image fits" in outcome(library, voxels, MIRROR @ affine, truth)[1]
