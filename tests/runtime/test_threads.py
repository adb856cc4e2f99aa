from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

import pytest
from threadpoolctl import OpenBLASController, threadpool_info, threadpool_limits

from atlasweave.runtime.errors import InputError
from atlasweave.runtime.threads import thread_count, thread_map, use_threads


def test_nested_maps_share_the_threads():
    with use_threads(4):
        assert thread_map(lambda n: (n, thread_count()), range(2)) == [(0, 2), (1, 2)]
        assert thread_map(lambda _: thread_count(), range(9)) == [1] * 9
        assert thread_count() == 4


def test_blas_keeps_to_one_thread_until_the_last_of_two_tasks_ends():
    def counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    if not counts():
        pytest.skip("this BLAS has no limit to set")
    tasks = use_threads(1), use_threads(1)
    contexts = Context(), Context()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second, threadpool_limits(2):
        OpenBLASController.clear_controlling_thread()
        first.submit(contexts[0].run, tasks[0].__enter__).result()
        second.submit(contexts[1].run, tasks[1].__enter__).result()
        first.submit(contexts[0].run, tasks[0].__exit__, None, None, None).result()
        during = second.submit(counts).result()
        second.submit(contexts[1].run, tasks[1].__exit__, None, None, None).result()
        assert (during, counts()) == ({1}, {2})


def test_a_thread_count_below_one_is_refused():
    with pytest.raises(InputError, match="at least 1"), use_threads(0):
        pass
