"""Merges the calls that several sequential tasks make into batches."""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple

type BatchFn = Callable[[list[Any]], Sequence[Any]]  # gives one result for each argument

_task_index: ContextVar[int] = ContextVar("task_index")


class _Call(NamedTuple):
    task_index: int
    batch_fn: BatchFn
    argument: Any
    future: Future[Any]


class CallBatcher:
    """Runs tasks as coroutines: each has a thread, but only one runs at a time.

    Once every unfinished task waits in `call`, the largest group of calls with one key runs.

    Args:
        batch_sizes: The only sizes of a batch. They include 1, so nothing is padded.
    """

    def __init__(self, batch_sizes: Sequence[int]) -> None:
        self._batch_sizes = batch_sizes
        self._condition = threading.Condition()  # held by the task that runs
        self._calls_by_key: dict[Hashable, list[_Call]] = {}
        self._runnable_count = 0
        self._error: BaseException | None = None

    def run_tasks[T](self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """Return each task's result. An exception in one ends the others at their next `call`."""

        def run_task(index: int) -> T:
            with self._condition, _task_index.set(index):
                try:
                    return tasks[index]()
                except BaseException as error:
                    self._error = self._error or error
                    raise
                finally:
                    self._suspend_task()

        self._runnable_count = len(tasks)
        with ThreadPoolExecutor(len(tasks)) as pool:
            with self._condition:  # no task ends before all have a thread, so none is reused
                results = pool.map(run_task, range(len(tasks)))
            try:
                return list(results)
            except KeyboardInterrupt as error:
                self._error = error
                raise

    def call(self, key: Hashable, batch_fn: BatchFn, argument: Any) -> Any:
        """Return the result for `argument`. Calls with an equal `key` must have the same effect."""
        call = _Call(_task_index.get(), batch_fn, argument, Future())
        self._calls_by_key.setdefault(key, []).append(call)
        self._suspend_task()
        self._condition.wait_for(call.future.done)
        return call.future.result()

    def _suspend_task(self) -> None:
        self._runnable_count -= 1
        self._calls_by_key = {key: group for key, group in self._calls_by_key.items() if group}
        if self._runnable_count or not self._calls_by_key:
            return
        for group in self._calls_by_key.values():
            group.sort(key=lambda call: call.task_index)  # threads resume in any order
        group = min(self._calls_by_key.values(), key=lambda g: (-len(g), g[0][0]))
        size = max(size for size in self._batch_sizes if size <= len(group))
        calls, group[:] = group[:size], group[size:]
        try:
            if self._error:
                raise self._error
            results = calls[0].batch_fn([call.argument for call in calls])
        except BaseException as error:  # each of the calls raises it
            for call in calls:
                call.future.set_exception(error)
        else:
            for call, result in zip(calls, results, strict=True):
                call.future.set_result(result)
        self._runnable_count = size
        self._condition.notify_all()
