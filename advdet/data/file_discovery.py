"""Listing the files of a dataset, without duplicates or the outputs of training tools."""

import os
from collections.abc import Container, Iterable, Iterator
from functools import cache
from pathlib import Path

from advdet.errors import UserError
from advdet.utils.file_io import read_text

_MAX_LIST_BYTES = 400_000_000  # a few million paths
_RUN_MANIFEST_NAME = "run.flags"
# The subdirectories of runs/ in which Ultralytics and YOLOv5 write their plots.
_ULTRALYTICS_RUN_DIRECTORIES = frozenset(
    "detect segment pose obb classify train val test predict train-seg val-seg predict-seg".split()
)


def find_files(root: Path, suffixes: tuple[str, ...], keep_aliases: bool = False) -> list[Path]:
    """Return the sorted files at any depth below `root` that end in one of `suffixes`.

    Hidden files and directories, advdet's run directories and Ultralytics' runs/ are skipped.
    Symbolic links are followed, except to a directory that contains the link.

    Args:
        root: The directory to search.
        suffixes: In lower case. File names match in any letter case.
        keep_aliases: Return every path to a file. Splits may be made of links into one directory,
            so a reader of splits calls `remove_aliases` after it has selected one.

    Raises:
        UserError: `root` is not a directory, or a directory is unreadable.
    """
    if not root.is_dir():
        raise UserError(f"{root} does not exist, or is not a directory; check the path.")
    paths = list(_walk_directory(root, suffixes, ()))
    return paths if keep_aliases else remove_aliases(paths)


def remove_aliases(paths: list[Path], preferred_paths: Container[Path] = ()) -> list[Path]:
    """Keep one path to each file, in the original order.

    It is one of `preferred_paths` if possible, then one with the fewest links, then the first.
    """

    @cache
    def resolve_directory(directory: str) -> tuple[str, int]:
        link_count = sum(map(os.path.islink, (Path(directory), *Path(directory).parents)))
        return os.path.realpath(directory), link_count

    ranks: dict[str, tuple[bool, int, int]] = {}
    for index, path in enumerate(paths):
        directory, name = os.path.split(path)
        real_directory, link_count = resolve_directory(directory)
        is_link = os.path.islink(path)
        real_path = os.path.realpath(path) if is_link else os.path.join(real_directory, name)
        rank = path not in preferred_paths, link_count + is_link, index
        ranks[real_path] = min(rank, ranks.get(real_path, rank))
    return [paths[index] for index in sorted(index for *_, index in ranks.values())]


def read_path_list(path: Path) -> list[str]:
    """Return the distinct non-empty lines of a list file, unquoted and with forward slashes."""
    lines = (line.strip().strip('"') for line in read_text(path, _MAX_LIST_BYTES).splitlines())
    return list(dict.fromkeys(line.replace("\\", "/") for line in lines if line))


def sort_paths(paths: Iterable[Path]) -> list[Path]:
    """Sort by components, which is `Path`'s order on POSIX, but faster."""
    return sorted(paths, key=lambda path: path.parts)


def find_child(directory: Path, name: str) -> Path | None:
    """Return the child of `directory` that is called `name` in any letter case, or None."""
    if os.path.exists(directory / name):
        return directory / name
    children = list_children(directory, (name.lower(),))
    return next((child for child in children if len(child.name) == len(name)), None)


def list_children(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Return the sorted, non-hidden children that end in one of the lower-case `suffixes`.

    A directory that cannot be listed has none.
    """
    try:
        names = [name for name in os.listdir(directory) if name.lower().endswith(suffixes)]
    except OSError, ValueError:  # ValueError: a null character in the path
        return []
    return [directory / name for name in sorted(names) if not name.startswith(".")]


def _walk_directory(
    directory: Path, suffixes: tuple[str, ...], real_ancestors: tuple[Path, ...]
) -> Iterator[Path]:
    real_directory = Path(os.path.realpath(directory))
    if any(ancestor.is_relative_to(real_directory) for ancestor in real_ancestors):
        return
    children = sorted(_list_directory(directory), key=lambda child: child.name)
    child_names = {child.name for child in children}
    if real_ancestors and _is_run_output(directory, child_names):
        return
    if {_RUN_MANIFEST_NAME, "journal"} <= child_names:  # a run that is read for its saved images
        children = [child for child in children if child.name != "figures"]
    for child in children:
        if os.path.isdir(child) if child.is_symlink() else child.is_dir():
            yield from _walk_directory(
                directory / child.name, suffixes, (*real_ancestors, real_directory)
            )
        elif child.name.lower().endswith(suffixes):
            yield directory / child.name


def _list_directory(directory: Path) -> list[os.DirEntry[str]]:
    if directory.name == "lost+found":  # at the root of a volume, and readable only by root
        return []
    try:
        with os.scandir(directory) as children:
            return [child for child in children if not child.name.startswith(".")]
    except OSError as error:
        raise UserError(f"Cannot list the directory {directory}; check its permissions.") from error


def _is_run_output(directory: Path, child_names: set[str]) -> bool:
    return _RUN_MANIFEST_NAME in child_names or (
        directory.name.lower() == "runs"
        and not _ULTRALYTICS_RUN_DIRECTORIES.isdisjoint(child_names)
    )
