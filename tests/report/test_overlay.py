from io import BytesIO
from itertools import permutations, product

import numpy as np
import pytest
from PIL import Image

from atlasweave.evaluation.phantom import STRUCTURES, phantom_cohort
from atlasweave.image.grid import Grid
from atlasweave.image.volumes import LabelMap, Scan, Structure
from atlasweave.report.framing import display_window
from atlasweave.report.overlay import draw_overlay, overlay_jpeg

RED, GREEN = (255, 0, 0), (0, 255, 0)


def outlines(picture, colour):
    """The (row, column) of each pixel of a colour, in each of the three panels."""
    return [np.argwhere(each) for each in np.hsplit((np.array(picture) == colour).all(axis=2), 3)]


def test_a_cube_is_square_in_every_plane_despite_thick_slices():
    voxels = np.zeros((60, 30, 12), np.uint8)
    voxels[20:40, 10:20, 4:8] = 1
    labels = LabelMap(voxels, Grid.regular(voxels.shape, (1, 2, 5)))
    panels = outlines(draw_overlay(None, labels, [Structure(1, "cube", RED)]), RED)
    sides = np.array([np.ptp(pixels, axis=0) for pixels in panels])
    assert sides.min() > 100
    assert np.ptp(sides) <= 2


def test_right_is_on_the_left_with_front_and_head_up():
    voxels = np.zeros((20, 20, 20), np.uint32)
    voxels[2:18, 2:18, 2:18] = 1
    voxels[12:17, 12:17, 12:17] = 614454277  # right, anterior, superior
    structures = [Structure(1, "body", GREEN), Structure(614454277, "corner", RED)]
    labels = LabelMap(voxels, Grid.regular(voxels.shape, 1))
    for pixels in outlines(draw_overlay(None, labels, structures, side=100), RED):
        assert pixels.max() < 50


def test_all_axis_orders_give_one_picture():
    [(scan, labels)] = phantom_cohort(1, size=24)
    expected = np.array(draw_overlay(scan, labels, STRUCTURES, side=64))
    for order, flips in product(permutations(range(3)), product([1, -1], repeat=3)):
        cut = tuple(slice(None, None, flip) for flip in flips)
        voxels = [each.voxels[cut].transpose(order) for each in (scan, labels)]
        grid = Grid(voxels[0].shape, (scan.grid.affine * [*flips, 1])[:, [*order, 3]])
        turned = Scan(voxels[0], grid), LabelMap(voxels[1], grid)
        assert np.array_equal(draw_overlay(*turned, STRUCTURES, side=64), expected)


@pytest.mark.parametrize("at", [(0, 0, 0), (131, 77, 5), (199, 199, 9)])
def test_a_single_voxel_is_found_in_a_large_scan(at):
    voxels = np.zeros((200, 200, 10), np.uint8)
    voxels[at] = 1
    labels = LabelMap(voxels, Grid.regular(voxels.shape, 1))
    assert all(map(len, outlines(draw_overlay(None, labels, [Structure(1, "", RED)]), RED)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, 7])
@pytest.mark.parametrize("label", [0, 9])
def test_blank_scans_and_empty_or_unnamed_labels_still_give_a_picture(value, label):
    grid = Grid.regular((4, 5, 1), 1)
    scan = Scan(np.full(grid.shape, value, np.float32), grid)
    labels = LabelMap(np.full(grid.shape, label, np.uint8), grid)
    assert Image.open(BytesIO(overlay_jpeg(scan, labels, (), truth=labels))).size[1] == 360


def test_the_report_steps_through_the_scans_own_slices():
    voxels = np.zeros((6, 40, 40), np.uint8)  # sagittal slices, each with a label of its own
    voxels[:, 5:35, 5:35] = np.arange(1, 7)[:, None, None]
    labels = LabelMap(voxels, Grid.regular(voxels.shape, (5, 1, 1)))
    structures = [Structure(n, "", (40 * n,) * 3) for n in range(1, 7)]
    picture = np.array(Image.open(BytesIO(overlay_jpeg(None, labels, structures))))
    greys = picture[90::180, 90:540:180, 0].ravel().astype(int)
    assert len(greys) == 6 and (np.diff(greys) < -5).all()


def test_the_window_saturates_neither_labels_nor_the_bright_tissue_beside_them():
    muscle, fat = np.random.default_rng(0).normal([[100], [900]], 10, (2, 1000))
    is_muscle = np.arange(2000) < 1000
    low, high = display_window(np.append(muscle, fat), is_muscle, is_ct=False)
    assert low < 85 and high > fat.max()
    lung, bone = muscle - 900, fat + 300
    assert display_window(np.append(lung, bone), is_muscle, is_ct=True)[0] < -815
    low, high = display_window(np.append(muscle, bone), is_muscle, is_ct=True)
    assert high - low < 400
