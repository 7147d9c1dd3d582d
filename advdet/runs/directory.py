"""Run directories: created, or resumed with the same manifest, and never overwritten."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from advdet.data.entry import escape_undecodable_bytes
from advdet.errors import UserError
from advdet.runs.manifest import FLAGS_FILE, FORMAT, RunManifest, read_manifest
from advdet.runs.training_images import TRAINING_IMAGES_FILE
from advdet.utils import console
from advdet.utils.file_io import write_text

_LOCK_FILE = ".lock"
_SETUP_FILES = {FLAGS_FILE, f".partial-{FLAGS_FILE}", _LOCK_FILE}
# Users copy `run.flags` as a flagfile, so only one of these shows that a run wrote here.
_RUN_FILE_PATTERNS = (
    _LOCK_FILE,
    "results.json",
    "checkpoint.npz",
    "journal/*/worker-*.jsonl",
    "frames.jsonl",
    "*.tflite",
)


def _check_encoding(directory: Path, manifest: RunManifest) -> None:
    """Refuse a flag that neither `run.flags` nor a report could hold."""
    for name, value in {"out": str(directory), **manifest.flags}.items():
        if (escaped := escape_undecodable_bytes(value)) != value:
            raise UserError(f"--{name}={escaped} is not valid UTF-8; rename the path.")


def _check_directory(directory: Path, manifest: RunManifest) -> RunManifest | None:
    """Return the stored manifest, if the directory holds a run."""
    if not directory.exists():
        return None
    if directory.is_file():
        raise UserError(f"--out={directory} is a file; expected a directory.")
    stored = read_manifest(directory)
    has_run_files = any(any(directory.glob(pattern)) for pattern in _RUN_FILE_PATTERNS)
    other_names = sorted({path.name for path in directory.iterdir()} - _SETUP_FILES)
    if other_names and not (stored and has_run_files):
        raise UserError(
            f"--out={directory} already holds other files, such as {other_names[0]}. "
            "Use a new directory."
        )
    if stored:
        manifest.check_resumes(stored, directory)
    return stored


@contextmanager
def lock_run_directory(
    directory: Path, manifest: RunManifest, *, is_chief: bool = True
) -> Iterator[bool]:
    """Validate and lock a run directory for the duration of the context.

    Every worker validates the directory. Only the chief locks it and writes `run.flags`.

    Yields:
        Whether this call migrated the directory from format 1. Only the chief's can.

    Raises:
        UserError: The directory is locked, holds unrelated files, or holds another run; or a
            flag is not valid UTF-8.
    """
    _check_encoding(directory, manifest)
    _check_directory(directory, manifest)
    if not is_chief:
        yield False
        return
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / _LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"--out={directory} is in use by another process. Wait, or use a new directory."
        ) from None
    with lock:
        stored = _check_directory(directory, manifest)
        manifest = replace(manifest, is_migrated=bool(stored and stored.is_migrated))
        write_text(directory / FLAGS_FILE, manifest.to_text())
        if migrates := bool(stored and stored.format != FORMAT):
            console.log_info(
                f"Migrating {directory} from format 1. It keeps the preprocessing and the training "
                "images that it started with. That format compares files by name, size and labels, "
                "and adapters without their op attributes: if either changed, use a new --out."
            )
        try:
            yield migrates
        except UserError:
            # Bad input before any result leaves the directory free for the corrected command.
            names = {path.name for path in directory.iterdir()}
            if not stored and names <= {*_SETUP_FILES, TRAINING_IMAGES_FILE}:
                for name in (TRAINING_IMAGES_FILE, FLAGS_FILE):
                    (directory / name).unlink(missing_ok=True)
            raise
