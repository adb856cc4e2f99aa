import pytest

from atlasweave.runtime.errors import InputError
from atlasweave.runtime.threads import thread_count, thread_map, use_threads


def test_nested_maps_share_the_threads():
    with use_threads(4):
        assert thread_map(lambda n: (n, thread_count()), range(2)) == [(0, 2), (1, 2)]
        assert thread_map(lambda _: thread_count(), range(9)) == [1] * 9
        assert thread_count() == 4


def test_a_thread_count_below_one_is_refused():
    with pytest.raises(InputError, match="at least 1"), use_threads(0):
        pass
