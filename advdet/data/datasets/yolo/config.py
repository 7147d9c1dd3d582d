"""The files that declare a YOLO dataset: Ultralytics' data.yaml and Darknet's obj.data."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from advdet.data.class_names import MAX_CLASS_COUNT, read_class_names
from advdet.data.file_discovery import find_child, list_children, read_path_list
from advdet.data.splits import normalize_split_name, parse_standard_split
from advdet.errors import UserError, wrap_parse_errors
from advdet.utils import console
from advdet.utils.file_io import read_text

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
IMAGE_DIRECTORY_NAMES = ("images", "image", "imgs", "img", "jpegimages")
_STANDARD_CONFIG_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml", "obj.data")
_YAML_NULLS = ("", "~", "null", "none")
_OUTER_SEARCH_DEPTH = 3  # as in project/data.yaml, for project/datasets/raw/helmets


@dataclass(frozen=True)
class YoloConfig:
    """What a data.yaml or an obj.data declares.

    Attributes:
        path: The file, as an absolute path.
        base_directories: What its relative paths may be relative to, the most likely first.
        class_names: Empty if it declares none.
        split_locations: For each normalized split name, directories or list files, as written.
        keypoint_value_count: The values that follow the box in each row, from `kpt_shape`.
    """

    path: Path = field(compare=False)
    base_directories: tuple[Path, ...]
    class_names: tuple[str, ...]
    split_locations: dict[str, tuple[str, ...]]
    keypoint_value_count: int | None


def read_config(path: Path) -> YoloConfig:
    """Read a data.yaml or an obj.data. An unrelated YAML file declares nothing.

    Raises:
        UserError: The file is malformed.
    """
    with wrap_parse_errors(path, "a YOLO data file"):
        fields = _parse_fields(path)
        base_directories = [path.parent]
        if isinstance(root := fields.get("path"), str):
            # YOLOv5 resolves `path` from the parent of data/, and Ultralytics from datasets/.
            root = os.path.expanduser(root.replace("\\", "/"))
            parents = path.parent, path.parent.parent, path.parent / "datasets"
            base_directories = [parents[0] / root, path.parent, *(p / root for p in parents[1:])]
            base_directories.append(path.parent / Path(root).name)
        if path.suffix.lower() == ".data":
            base_directories.append(path.parent.parent)  # Darknet runs in the parent of data/
        return YoloConfig(
            path,
            tuple(base_directories),
            _parse_class_names(fields.get("names"), base_directories),
            _parse_split_locations(fields),
            _parse_keypoint_value_count(fields.get("kpt_shape")),
        )


def find_config(root: Path) -> YoloConfig | None:
    """Return the config that describes the absolute directory `root`, from in it or above it.

    Raises:
        UserError: A config is malformed, or one directory has several that disagree.
    """
    dataset_directories = list_dataset_directories(root)
    for directory in dataset_directories:
        if config := _select_config(_read_configs(directory, is_in_dataset=True)):
            return config
    for depth, directory in enumerate(dataset_directories[-1].parents[:_OUTER_SEARCH_DEPTH]):
        configs = [
            config
            for config in _read_configs(directory, is_in_dataset=False)
            if _describes_directory(config, dataset_directories[-1], is_parent=depth == 0)
        ]
        if config := _select_config(configs):
            return config
    return None


def list_dataset_directories(root: Path) -> list[Path]:
    """Return `root` and its ancestors in the same dataset: set/valid/images, set/valid, set."""
    directories = [root]
    while (name := directories[-1].name.lower()) in IMAGE_DIRECTORY_NAMES or parse_standard_split(
        name
    ):
        directories.append(directories[-1].parent)
    return directories


def iterate_candidate_paths(location: str, base_directories: Sequence[Path]) -> Iterator[Path]:
    """Yield the absolute paths that a declared path may mean, the most likely first.

    Exports hold paths from another machine (/content/set/train/images) or working directory
    (../train/images, data/obj/a.jpg). So after the path as written come its suffixes, down to the
    last that still has every component that names a split.
    """
    parts = Path(os.path.expanduser(location.replace("\\", "/"))).parts
    last_start = max(
        (index for index, part in enumerate(parts) if parse_standard_split(part)),
        default=max(len(parts) - 1, 0),
    )
    starts = list(range(last_start + 1))
    if parts[:1] == ("..",) and last_start == 1:
        starts.reverse()  # Roboflow's ../train/images is beside data.yaml
    for start in starts:
        for directory in base_directories:
            yield Path(os.path.abspath(directory.joinpath(*parts[start:])))


def resolve_location(location: str, base_directories: Sequence[Path]) -> Path | None:
    """Return the first of `iterate_candidate_paths` that exists in any letter case, or None."""
    candidates = iterate_candidate_paths(location, base_directories)
    return next(filter(None, map(_match_letter_case, candidates)), None)


def _match_letter_case(path: Path) -> Path | None:
    if os.path.exists(path):
        return path
    parent = _match_letter_case(path.parent) if path.name else None
    return parent and find_child(parent, path.name)


def _read_configs(directory: Path, is_in_dataset: bool) -> list[YoloConfig]:
    """Return the first config in `directory` that has a standard name, or else all of them."""
    paths = list(filter(Path.is_file, list_children(directory, CONFIG_SUFFIXES)))
    standard_paths = [
        path for name in _STANDARD_CONFIG_NAMES for path in paths if path.name.lower() == name
    ]
    configs = []
    for path in dict.fromkeys([*standard_paths, *paths]):
        is_standard = path in standard_paths
        try:
            config = read_config(path)
        except UserError as error:
            # Other programs' files lie above a dataset, and many binary files end in .data.
            if is_in_dataset and (is_standard or path.suffix.lower() != ".data"):
                raise
            if is_standard:
                console.log_info(f"{error} It is ignored.")
            continue
        if is_standard and (config.class_names or config.split_locations):
            return [config]
        if config.class_names:
            configs.append(config)
    return configs


def _select_config(configs: list[YoloConfig]) -> YoloConfig | None:
    configs = [config for config in configs if config.split_locations] or configs
    if any(config != configs[0] for config in configs):
        raise UserError(
            f"{' and '.join(str(config.path) for config in configs)} declare different classes or "
            f"splits; name one of them, as in yolo:{configs[0].path}."
        )
    return configs[0] if configs else None


def _describes_directory(config: YoloConfig, root: Path, is_parent: bool) -> bool:
    """Return whether a config above `root` is about it, and not about a dataset beside it."""
    locations = [location for split in config.split_locations.values() for location in split]
    paths = [
        path for text in locations if (path := resolve_location(text, config.base_directories))
    ]
    if not paths:
        return is_parent
    return any(
        path.is_relative_to(root)
        or root.is_relative_to(path)
        or (path.is_file() and any(root.name in line.split("/") for line in read_path_list(path)))
        for path in paths
    )


def _parse_fields(path: Path) -> dict[str, Any]:
    """Return the non-empty top-level fields, with keys in lower case and scalars as strings."""
    text = read_text(path)
    if path.suffix.lower() == ".data":
        pairs = (line.partition("#")[0].partition("=") for line in text.splitlines())
        fields = {key.strip(): value.strip() for key, _, value in pairs}
    else:
        try:
            fields = yaml.load(text, yaml.BaseLoader)  # so that the class `no` is not False
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            position = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
            raise ValueError(f"it is invalid YAML{position}") from error
    if not isinstance(fields, dict):
        if path.name.lower() in _STANDARD_CONFIG_NAMES:
            raise ValueError("expected fields such as `names: [person, car]`")
        return {}
    return {
        key.lower(): value
        for key, value in fields.items()
        if value and not (isinstance(value, str) and value.lower() in _YAML_NULLS)
    }


def _parse_class_names(names: Any, base_directories: Sequence[Path]) -> tuple[str, ...]:
    """Parse a list of names, a mapping from labels to names, or the path of a names file."""
    if names is None:
        return ()
    if isinstance(names, str) and Path(names).suffix:
        path = resolve_location(names, base_directories)
        return read_class_names(path) if path else ()
    if isinstance(names, dict):
        names_by_label = {int(label): name for label, name in names.items()}
        if not 0 <= min(names_by_label) <= max(names_by_label) < MAX_CLASS_COUNT:
            raise ValueError(f"the keys of `names` must be in [0, {MAX_CLASS_COUNT - 1}]")
        names = [
            names_by_label.get(label, f"class {label}") for label in range(max(names_by_label) + 1)
        ]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError("`names` must be a list, such as [person, car]")
    return tuple(names)


def _parse_split_locations(fields: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    split_locations = {}
    for key, value in fields.items():
        locations = value if isinstance(value, list) else [value]
        # CVAT declares a subset of any name as NAME: NAME.txt.
        is_named_subset = key != "names" and str(value).lower() == f"{key}.txt"
        if not (parse_standard_split(key) or is_named_subset):
            continue
        if all(isinstance(location, str) for location in locations):
            split_locations[normalize_split_name(key)] = tuple(locations)
        elif "names" in fields:
            raise ValueError(f"`{key}` must be a path or a list of paths")
    return split_locations


def _parse_keypoint_value_count(shape: Any) -> int | None:
    match shape:
        case None:
            return None
        case [keypoint_count, "2" | "3" as dimension_count]:
            return int(keypoint_count) * int(dimension_count)
    raise ValueError(f"`kpt_shape` is {shape}; expected [COUNT, 2] or [COUNT, 3]")
