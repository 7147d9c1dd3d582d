"""Detection datasets: ordered entries that are loaded on demand."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
from PIL import Image

from advdet.data.class_names import assign_category_ids, match_classes
from advdet.data.content_hashes import compute_bytes_hash, compute_file_hashes, inspect_image_files
from advdet.data.entry import DatasetEntry, KittiAnnotation, Modality, Sample
from advdet.data.image_io import check_stated_size
from advdet.errors import UserError
from advdet.utils import console

MAX_VALIDATION_SIZE = 32
_MAX_REPORTED_IMAGE_COUNT = 20


@dataclass(frozen=True)
class DetectionDataset:
    """An ordered, immutable collection of images and their classes.

    Attributes:
        entries: The images.
        class_names: Indexed by label.
        category_ids: Maps each scored label to its id in result files.
        label_source: "labels", "simulated", "detector" (its clean output) or "none".
        split: The split that was read, normalized, or None if the source declares no splits.
        uses_detector_class_names: The data has labels but no class names, so `class_names` are
            the detector's.
        unannotated_labels: Classes that the source lists and no object has, if known.
    """

    entries: tuple[DatasetEntry, ...]
    class_names: tuple[str, ...]
    category_ids: dict[int, int]
    label_source: str = "labels"
    split: str | None = None
    uses_detector_class_names: bool = False
    unannotated_labels: frozenset[int] = frozenset()

    @staticmethod
    def from_entries(
        entries: Iterable[DatasetEntry],
        class_names: Sequence[str],
        label_source: str = "labels",
        split: str | None = None,
    ) -> DetectionDataset:
        """Build a dataset from a source that has no category ids."""
        category_ids = dict(enumerate(assign_category_ids(class_names)))
        return DetectionDataset(
            tuple(entries), tuple(class_names), category_ids, label_source, split
        )

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def class_indices(self) -> tuple[int, ...]:
        """The scored labels, in ascending order."""
        return tuple(sorted(self.category_ids))

    @cached_property
    def png_names(self) -> list[str]:
        """A distinct relative path for each image, which cannot escape the output directory."""
        names, used_stems = [], set()
        for index, entry in enumerate(self.entries):
            components = [part for part in re.split(r"[/\\]", entry.name) if part.strip(".")]
            stem = os.path.splitext("/".join(components))[0]
            while stem.casefold() in used_stems:
                stem += f"-{index}"
            used_stems.add(stem.casefold())
            names.append(f"{stem}.png")
        return names

    def take(self, count: int | None) -> DetectionDataset:
        """Return the first `count` entries, or all if `count` is None."""
        return replace(self, entries=self.entries[:count])

    def select_entries(self, indices: Iterable[int]) -> DetectionDataset:
        """Return the entries at `indices`, in that order."""
        return replace(self, entries=tuple(self.entries[index] for index in indices))

    def sample_entries(self, count: int, seed: int) -> DetectionDataset:
        """Return at most `count` random entries, in their original order."""
        return self.select_entries(
            sorted(np.random.default_rng(seed).permutation(len(self))[:count])
        )

    def split_validation(
        self, seed: int, max_size: int = MAX_VALIDATION_SIZE
    ) -> tuple[DetectionDataset, DetectionDataset]:
        """Return disjoint training and validation datasets, each in the original order.

        The validation dataset is a random 10% of the images: at least 1, at most `max_size`.

        Raises:
            UserError: The dataset has fewer than 2 images.
        """
        if len(self) < 2:
            raise UserError(
                f"A validation split requires at least 2 images, received {len(self)}. "
                "Add images or set --val_data."
            )
        validation_size = min(max(len(self) // 10, 1), max_size)
        indices = np.random.default_rng(seed).permutation(len(self))
        return (
            self.select_entries(sorted(indices[validation_size:])),
            self.select_entries(sorted(indices[:validation_size])),
        )

    def concatenate(self, datasets: Sequence[DetectionDataset]) -> DetectionDataset:
        """Append `datasets`, which must have the same classes.

        A dataset with 1/n² of the largest one's images is repeated n times.
        """
        if not datasets:
            return self
        all_datasets = [self, *datasets]
        max_size = max(map(len, all_datasets))
        entries = tuple(
            replace(entry, name=f"{dataset_index}.{copy_index}/{entry.name}")
            for dataset_index, dataset in enumerate(all_datasets)
            for copy_index in range(round((max_size / len(dataset)) ** 0.5))
            for entry in dataset.entries
        )
        return replace(self, entries=entries)

    def remap_classes(self, class_names: Sequence[str]) -> DetectionDataset:
        """Relabel with indices into `class_names`, dropping the objects of other classes.

        Where several categories match one name, the id is that of the first annotated one:
        Roboflow's exports start with a root category that has no objects.

        Raises:
            UserError: No class matches.
        """
        matches = match_classes(self.class_names, class_names)
        if not matches:
            raise UserError(
                f"The detector has none of the data's classes ({', '.join(self.class_names[:5])}); "
                "name its classes with --class_names, or run finetune."
            )
        lookup = np.array([matches.get(old, -1) for old in range(len(self.class_names))], np.int32)
        # Later items overwrite earlier ones. The order of the keys is part of the fingerprint.
        scored_labels = [old for old in reversed(self.category_ids) if old in matches]
        category_ids = {matches[old]: self.category_ids[old] for old in scored_labels}
        annotated_ids = {
            matches[old]: self.category_ids[old]
            for old in scored_labels
            if old not in self.unannotated_labels
        }
        return replace(
            self,
            entries=tuple(
                replace(entry, load=partial(_load_relabeled_sample, entry, lookup))
                for entry in self.entries
            ),
            class_names=tuple(class_names),
            category_ids=category_ids | annotated_ids,
            unannotated_labels=frozenset(category_ids.keys() - annotated_ids.keys()),
        )

    def compute_image_hashes(self) -> list[str]:
        """Return each image's content hash, which does not depend on its name or path.

        Raises:
            UserError: Image files are corrupt or do not have their stated size. All are reported.
        """
        file_hashes = _hash_image_files([entry for entry in self.entries if entry.image_path])
        return [
            file_hashes[entry.image_path]
            if entry.image_path
            else (entry.compute_image_hash or partial(_hash_loaded_image, entry))()
            for entry in self.entries
        ]

    def compute_fingerprint(self, modality: Modality = Modality.IMAGE) -> str:
        """Return "STRUCTURE.CONTENT", which identifies what a run reads at `modality`.

        STRUCTURE is 16 hexadecimal digits over the classes and the entries' names and checksums.
        CONTENT is 8 over the bytes of the images, annotations and point clouds. Simulated data has
        no ".CONTENT".

        Raises:
            UserError: A file is corrupt or unreadable.
        """
        return self._combine_fingerprint(self.entries, self._compute_contents(modality), modality)

    def compute_entry_fingerprints(self, modality: Modality = Modality.IMAGE) -> list[str]:
        """Return, for each entry, the fingerprint of a dataset that has only that entry."""
        return [
            self._combine_fingerprint([entry], [content], modality)
            for entry, content in zip(self.entries, self._compute_contents(modality), strict=True)
        ]

    def _compute_contents(self, modality: Modality) -> list[bytes]:
        """Return the bytes that each entry contributes to the content part of the fingerprint."""
        image_hashes = self.compute_image_hashes()
        entry_paths = [
            entry.annotation_paths
            + (entry.point_cloud_paths if modality >= Modality.POINT_CLOUD else ())
            for entry in self.entries
        ]
        all_paths = [path for paths in entry_paths for path in paths]
        file_hashes = dict(zip(all_paths, compute_file_hashes(all_paths), strict=True))
        return [
            "".join([image_hash, *(file_hashes[path] for path in paths)]).encode()
            + entry.checksum
            + _serialize_kitti_annotations(entry.kitti_annotations or ())
            for entry, image_hash, paths in zip(
                self.entries, image_hashes, entry_paths, strict=True
            )
        ]

    def _combine_fingerprint(
        self, entries: Sequence[DatasetEntry], contents: Sequence[bytes], modality: Modality
    ) -> str:
        digest = hashlib.sha256(repr((self.class_names, self.category_ids)).encode())
        for entry in entries:
            digest.update(repr(entry.name).encode() + entry.checksum)
            if modality >= Modality.POINT_CLOUD:
                digest.update(entry.compute_point_cloud_checksum())
            if modality >= Modality.BOXES_3D:
                digest.update(entry.compute_geometry_checksum())
        structure = digest.hexdigest()[:16]
        if all(entry.is_simulated for entry in entries):
            return structure
        return f"{structure}.{compute_bytes_hash(b''.join(contents))[:8]}"


def compute_pixel_hash(image: Image.Image) -> str:
    """Return the content hash of a decoded image."""
    return compute_bytes_hash(repr(image.size).encode() + image.tobytes())


def _hash_loaded_image(entry: DatasetEntry) -> str:
    return compute_pixel_hash(entry.load().image)


def _hash_image_files(entries: Sequence[DatasetEntry]) -> dict[Path, str]:
    """Return the hash of each `image_path`, after checking that every one will load."""
    stated_sizes = {entry.image_path: entry.stated_size for entry in entries if entry.image_path}
    hashes, errors, unrotated_paths = {}, {}, []
    for path, result in zip(stated_sizes, inspect_image_files(stated_sizes), strict=True):
        if isinstance(result, UserError):
            errors[path] = result
            continue
        hashes[path], sizes = result
        if (stated_size := stated_sizes[path]) and stated_size != sizes.upright:
            unrotated_paths.append(path)
            try:
                check_stated_size(path, sizes, stated_size)
            except UserError as error:
                errors[path] = error
    if errors:
        raise UserError(_summarize_image_errors(errors))
    if unrotated_paths:
        _warn_about_ignored_orientation(unrotated_paths[0])
    return hashes


@cache  # once per process, although a run hashes its dataset several times
def _warn_about_ignored_orientation(path: Path) -> None:
    console.log_info(
        f"The annotations state the unrotated size of images such as {path}, so their EXIF "
        "rotation is ignored. If the boxes were drawn on the upright images, exchange the stated "
        "width and height."
    )


def _summarize_image_errors(errors: dict[Path, UserError]) -> str:
    (_, first_error), *other_errors = errors.items()
    if not other_errors:
        return f"{first_error} Repair or remove this image."
    other_paths = [str(path) for path, _ in other_errors[:_MAX_REPORTED_IMAGE_COUNT]]
    if omitted_count := len(other_errors) - len(other_paths):
        other_paths.append(f"and {omitted_count:,} more")
    return (
        f"{len(errors):,} images are unusable; repair or remove them. {first_error} "
        f"The others: {', '.join(other_paths)}."
    )


def _serialize_kitti_annotations(annotations: Sequence[KittiAnnotation]) -> bytes:
    return b"".join(
        object_type.encode() + np.array([truncation, occlusion, *xyxy], float).tobytes()
        for object_type, truncation, occlusion, xyxy in annotations
    )


def _load_relabeled_sample(entry: DatasetEntry, lookup: np.ndarray) -> Sample:
    image, annotations = entry.load()
    labels = lookup[annotations.labels]
    return Sample(image, annotations._replace(labels=labels).select_rows(labels >= 0))
