import threading

import pytest

from advdet.utils.thread_pool import LOADER_THREAD_COUNT, map_in_threads


def test_map_in_threads_uses_a_thread_per_core_and_keeps_the_order():
    barrier, items = threading.Barrier(LOADER_THREAD_COUNT), range(2 * LOADER_THREAD_COUNT)

    def multiply(first, second):
        barrier.wait(60)
        return first * second

    assert map_in_threads(multiply, items, items) == [item**2 for item in items]


def test_map_in_threads_raises_the_exception_of_an_item():
    with pytest.raises(ZeroDivisionError):
        map_in_threads(lambda item: 1 / item, [1, 0, 2])
