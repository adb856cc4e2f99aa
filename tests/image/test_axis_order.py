import numpy as np
import pytest

from atlasweave.image.axis_order import AxisOrder
from atlasweave.image.grid import Grid, transform_points
from atlasweave.image.orientation import Orientation

GRID = Grid.regular((3, 4, 5), (1, 2, 3), (7, 8, 9))
VOXELS = np.arange(60).reshape(GRID.shape)


@pytest.mark.parametrize("order", AxisOrder.all())
def test_voxels_grids_and_boxes_turn_together(order):
    turned, box = order.voxels(VOXELS), np.s_[1:3, 0:2, 2:3]
    old, new = (np.argwhere(voxels == 17)[0] for voxels in (VOXELS, turned))
    assert np.allclose(order.reindexed(GRID).to_mm(new), GRID.to_mm(old))
    assert np.allclose(order.turned(GRID).to_mm(new), order.matrix @ GRID.to_mm(old))
    assert order.turned(GRID).is_regular
    assert np.array_equal(turned[order.box(box, GRID)], order.voxels(VOXELS[box]))
    assert np.array_equal(order.inverse.voxels(turned), VOXELS)

    orientation = Orientation.of(GRID).reordered(order)
    at = orientation.grid.to_mm(np.argwhere(orientation.turn(VOXELS) == 17)[0])
    assert np.allclose(transform_points(orientation.from_world, GRID.to_mm(old)), at)


def test_an_impossible_order_is_refused():
    with pytest.raises(ValueError, match="each once"):
        AxisOrder((0, 0, 2))
