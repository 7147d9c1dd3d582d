"""The images on which an attack did the most harm, by the logged value `harm`."""

import heapq
import threading
from collections.abc import Callable, Iterable

from advdet.evaluation.prediction_log import ImageResult

FAILURE_EXAMPLE_COUNT = 5  # for each case
HARM_KEY = "harm"

type SelectExamplesFn = Callable[[Iterable[ImageResult]], list[ImageResult]]


def _get_rank(result: ImageResult) -> tuple[float, int]:
    return -result["notes"].get(HARM_KEY, 0), result["place"]


def select_failure_examples(results: Iterable[ImageResult]) -> list[ImageResult]:
    """Return the most harmed images, worst first. An unharmed one is never included."""
    harmed = (result for result in results if _get_rank(result)[0] < 0)
    return heapq.nsmallest(FAILURE_EXAMPLE_COUNT, harmed, _get_rank)


class FailureExampleTracker:
    """Keeps a figure of each image that `select_examples` selects so far, and of no others."""

    def __init__(
        self,
        earlier_results: Iterable[ImageResult],
        delete_figure: Callable[[int], None],
        select_examples: SelectExamplesFn = select_failure_examples,
    ) -> None:
        self._select_examples, self._examples = select_examples, select_examples(earlier_results)
        self._delete_figure, self._lock = delete_figure, threading.Lock()

    def update(self, result: ImageResult, save_figure: Callable[[], None]) -> None:
        with self._lock:
            previous_indices = {example["place"] for example in self._examples}
            self._examples = self._select_examples([*self._examples, result])
            indices = {example["place"] for example in self._examples}
            if result["place"] in indices:
                save_figure()
            for index in previous_indices - indices:
                self._delete_figure(index)
