"""Each image's result, appended as it arrives, so that an evaluation resumes and shards merge."""

import json
import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict

type BoxRow = tuple[float, float, float, float, int, float]

_FILE_PATTERN = "worker-*.jsonl"
_INDEX_PATTERN = re.compile(r'\{"place": (\d+),')


class ImageResult(TypedDict):
    """One line of the log. The keys are a file format. Boxes are xyxy in the image's own pixels."""

    place: int  # the index in the dataset
    truth: list[BoxRow]  # box, label, crowd
    detections: list[BoxRow]  # box, label, score
    notes: dict[str, Any]  # the values of the attack and the metrics


def _summarize_result(result: ImageResult) -> ImageResult:
    values = {k: None if isinstance(v, list | dict) else v for k, v in result["notes"].items()}
    return ImageResult(place=result["place"], truth=result["truth"], detections=[], notes=values)


@dataclass(frozen=True)
class PredictionLog:
    """One case's results: a JSON-lines file for each worker.

    Attributes:
        worker_index: Selects the file that `append` writes. Iteration reads every file.
        excluded_indices: Images that iteration skips.
        variant: The (group, name) under which each image's values hold the detections to read.
    """

    directory: Path
    worker_index: int = 0
    excluded_indices: frozenset[int] = frozenset()
    variant: tuple[str, str] | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock, compare=False)
    _summaries_by_state: dict[Any, list[ImageResult]] = field(default_factory=dict, compare=False)

    def append(self, result: ImageResult) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        path = self.directory / f"worker-{self.worker_index}.jsonl"
        with self._lock, path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps(result))  # also ends a line that a kill truncated

    def select_variant(self, variant: tuple[str, str] | None) -> PredictionLog:
        return replace(self, variant=variant)

    def read_summaries(self) -> list[ImageResult]:
        """Return the results without detections, and with `None` for each logged list or dict.

        They are cached until a file changes, since parsing the detections is slow.
        """
        stats = [path.stat() for path in sorted(self.directory.glob(_FILE_PATTERN))]
        state = self.excluded_indices, *((stat.st_size, stat.st_mtime_ns) for stat in stats)
        if state not in self._summaries_by_state:
            self._summaries_by_state.clear()
            self._summaries_by_state[state] = list(map(_summarize_result, self))
        return self._summaries_by_state[state]

    def expand_summaries(self, summaries: Iterable[ImageResult]) -> list[ImageResult]:
        """Return the whole result of each of `summaries`."""
        indices = [summary["place"] for summary in summaries]
        other_indices = {summary["place"] for summary in self.read_summaries()} - set(indices)
        results = replace(self, excluded_indices=self.excluded_indices | other_indices)
        return sorted(results, key=lambda result: indices.index(result["place"]))

    def sum_values(self, keys: Sequence[str]) -> Counter[str]:
        """Return the sum over all images of each logged value. A missing one counts as 0."""
        totals = Counter[str]()
        for result in self.read_summaries():
            totals.update({key: int(result["notes"].get(key, 0)) for key in keys})
        return totals

    def delete_files(self) -> None:
        for path in self.directory.glob(_FILE_PATTERN):
            path.unlink()

    def __iter__(self) -> Iterator[ImageResult]:
        visited = set(self.excluded_indices)
        for path in sorted(self.directory.glob(_FILE_PATTERN)):
            with path.open(encoding="utf-8") as file:
                for line in file:
                    if (match := _INDEX_PATTERN.match(line)) and int(match[1]) in visited:
                        continue  # without parsing it
                    with suppress(json.JSONDecodeError):
                        result = json.loads(line)
                        if result["place"] not in visited:
                            visited.add(result["place"])
                            yield self._apply_variant(result)

    def _apply_variant(self, result: ImageResult) -> ImageResult:
        """An image that logged no such variant keeps its own detections."""
        if self.variant:
            group, name = self.variant
            result["detections"] = result["notes"].get(group, {}).get(name, result["detections"])
        return result
