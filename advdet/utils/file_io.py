"""File access that all readers and writers share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from advdet.errors import UserError, wrap_parse_errors

MAX_TEXT_BYTES = 4_000_000  # for a cfg, a label file or a flagfile
MAX_JSON_BYTES = 4_000_000_000  # COCO's largest file has 470 MB


def check_file_size(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> Path:
    """Return `path`, or raise `UserError` if the file is larger than `max_bytes`."""
    if (byte_count := path.stat().st_size) > max_bytes:
        raise UserError(
            f"{path} has {byte_count:,} bytes, and the limit for such a file is {max_bytes:,}."
        )
    return path


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read UTF-8 text, with or without a byte-order mark, and with any line ending.

    Raises:
        UserError: The file is unreadable, is not UTF-8, or is larger than `max_bytes`.
    """
    with wrap_parse_errors(path, "UTF-8 text"):
        return check_file_size(path, max_bytes).read_text(encoding="utf-8-sig")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success, so that `path` is never partial."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{path.name}")
    try:
        yield temporary_path
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically, creating the parent directories."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
