from itertools import combinations

import numpy as np

from atlasweave.reviewing.colours import colour_at


def test_134_structures_have_a_colour_each():
    assert len({colour_at(n) for n in range(134)}) == 134


def test_the_first_colours_differ_without_telling_red_from_green():
    for first, second in combinations(map(colour_at, range(6)), 2):
        red, green, blue = np.subtract(first, second)
        assert np.hypot(0.3 * red + 0.7 * green, blue) > 40
