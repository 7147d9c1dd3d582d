"""`training_images.txt`: the content hashes of the images that a model was trained on."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from advdet.data.dataset import DetectionDataset
from advdet.runs.manifest import FLAGS_FILE
from advdet.utils.file_io import MAX_JSON_BYTES, read_text, write_text

TRAINING_IMAGES_FILE = "training_images.txt"
_UNRECORDED_PREFIX = "unrecorded:"  # starts a line that names a run instead of an image
# COCO's own file names, also with the prefix of its 2014 edition.
_COCO_FILE_NAME = re.compile(r"(?:.*[/\\_])?(\d{12})\.\w+")


@dataclass(frozen=True)
class TrainingImages:
    """The images that one or more models were trained on.

    Attributes:
        keys: Content hashes, and `coco:ID` for COCO images of which a resized copy was used.
        unrecorded_runs: Runs that stored no hashes, so that their images cannot be excluded.
    """

    keys: frozenset[str] = frozenset()
    unrecorded_runs: tuple[str, ...] = ()

    @staticmethod
    def from_dataset(dataset: DetectionDataset) -> TrainingImages:
        return TrainingImages(frozenset(dataset.compute_image_hashes()))

    @staticmethod
    def from_file(path: Path) -> TrainingImages:
        lines = read_text(path, MAX_JSON_BYTES).splitlines()
        run_lines = [line for line in lines if line.startswith(_UNRECORDED_PREFIX)]
        runs = tuple(line.removeprefix(_UNRECORDED_PREFIX) for line in run_lines)
        return TrainingImages(frozenset(lines) - {"", *run_lines}, runs)

    @staticmethod
    def from_run(directory: Path) -> TrainingImages:
        """Read the images of a run or bundled model. Any other directory has none."""
        if (path := directory / TRAINING_IMAGES_FILE).is_file():
            return TrainingImages.from_file(path)
        is_run = (directory / FLAGS_FILE).is_file()
        return TrainingImages(unrecorded_runs=(str(directory),) if is_run else ())

    @staticmethod
    def merge(parts: Iterable[TrainingImages]) -> TrainingImages:
        parts = list(parts)
        runs = dict.fromkeys(run for part in parts for run in part.unrecorded_runs)
        return TrainingImages(frozenset().union(*(part.keys for part in parts)), tuple(runs))

    def write(self, directory: Path) -> None:
        """Write one line per key and per unrecorded run into a run directory."""
        lines = [*sorted(self.keys), *(_UNRECORDED_PREFIX + run for run in self.unrecorded_runs)]
        write_text(directory / TRAINING_IMAGES_FILE, "".join(f"{line}\n" for line in lines))

    def find_members(self, dataset: DetectionDataset) -> Sequence[bool]:
        """Return whether each entry of `dataset` is one of these images."""
        if not self.keys:
            return [False] * len(dataset)
        coco_names = (_COCO_FILE_NAME.fullmatch(entry.name) for entry in dataset.entries)
        return [
            image_hash in self.keys or bool(name and f"coco:{int(name[1])}" in self.keys)
            for image_hash, name in zip(dataset.compute_image_hashes(), coco_names, strict=True)
        ]
