import threading
from itertools import islice

import pytest

from advdet.data.batching import PREFETCH_COUNT, iterate_image_batches, prefetch_items
from advdet.data.datasets.simulated import read_simulated
from advdet.errors import UserError

TIMEOUT_SECONDS = 30


def test_prefetch_items_preserves_order_when_loads_finish_out_of_order():
    second_is_loaded = threading.Event()

    def load_item(index):
        if index == 5:
            assert second_is_loaded.wait(TIMEOUT_SECONDS)
        second_is_loaded.set()
        return -index

    assert list(prefetch_items(load_item, range(5, 20))) == [-index for index in range(5, 20)]


def test_prefetch_items_raises_original_exception_at_its_position():
    def load_item(index):
        if index == 2:
            raise UserError("corrupt image")
        return index

    items = prefetch_items(load_item, range(9))
    assert list(islice(items, 2)) == [0, 1]
    with pytest.raises(UserError, match="corrupt image"):
        next(items)


def test_discarded_prefetch_iterator_neither_blocks_nor_keeps_loading():
    is_released, loaded_indices = threading.Event(), []

    def load_item(index):
        if index == 0 or is_released.wait(TIMEOUT_SECONDS):
            loaded_indices.append(index)

    existing_threads = set(threading.enumerate())
    items = prefetch_items(load_item, range(1000))
    next(items)
    workers = set(threading.enumerate()) - existing_threads
    del items
    assert loaded_indices == [0]
    is_released.set()
    for worker in workers:
        worker.join(TIMEOUT_SECONDS)
        assert not worker.is_alive()
    assert 1 < len(loaded_indices) <= 1 + PREFETCH_COUNT


@pytest.mark.parametrize(
    ("resize_mode", "expected"), [("letterbox", [16, 0, 48, 32]), ("stretch", [0, 0, 64, 32])]
)
def test_iterate_image_batches_applies_resize_mode(resize_mode, expected):
    batches = iterate_image_batches(read_simulated("val"), [2, 0, 1], (32, 64), 2, 0, resize_mode)
    (first, first_metadata), (last, last_metadata) = batches
    assert [row.dataset_index for row in (*first_metadata, *last_metadata)] == [2, 0, 1]
    assert [*first.valid_region.tolist(), *last.valid_region.tolist()] == [expected] * 3
