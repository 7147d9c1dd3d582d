"""One pool of threads that load data. Pillow, NumPy and file reads release the GIL."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

MAX_LOADER_THREADS = 32
LOADER_THREAD_COUNT = min(os.process_cpu_count() or 1, MAX_LOADER_THREADS)

_POOL = ThreadPoolExecutor(LOADER_THREAD_COUNT, thread_name_prefix="loader")


def map_in_threads[T](function: Callable[..., T], *iterables: Iterable[Any]) -> list[T]:
    """Return `list(map(function, *iterables))`, computed on a thread per core.

    All callers share the threads, in the order of their calls. So `function` must not call this,
    since it would wait for its own thread. An exception cancels the items that have not started.
    """
    return list(_POOL.map(function, *iterables))
