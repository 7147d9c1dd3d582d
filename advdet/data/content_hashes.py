"""Hashes of file contents, cached on disk so that an unchanged file is read only once."""

import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import batched
from pathlib import Path
from typing import Any

import pooch

from advdet.data.image_io import ImageSizes, verify_image_file
from advdet.errors import UserError, wrap_parse_errors
from advdet.utils import console

HASH_LENGTH = 16  # hexadecimal digits of SHA-256
_FILES_PER_TRANSACTION = 2000  # an interrupted pass keeps its completed transactions
_LOCK_TIMEOUT_SECONDS = 10
# File times have limited resolution (2 s on FAT), so a file that changed more recently than this
# could change again with the same times. Its result is not cached.
_MIN_FILE_AGE_NS = 2_000_000_000


def compute_bytes_hash(data: bytes) -> str:
    """Return the hash that `compute_file_hash` gives for a file that contains `data`."""
    return hashlib.sha256(data).hexdigest()[:HASH_LENGTH]


def compute_file_hash(path: Path) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of a file's bytes."""
    return compute_file_hashes([path])[0]


def compute_file_hashes(paths: Iterable[Path]) -> list[str]:
    """Return `compute_file_hash` of each path, computed in parallel.

    Raises:
        UserError: A file is missing or unreadable.
    """
    results = _map_with_cache("file", _hash_file, list(paths))
    for result in results:
        if isinstance(result, UserError):
            raise result
    return results


def inspect_image_files(paths: Iterable[Path]) -> list[tuple[str, ImageSizes] | UserError]:
    """Return each image file's hash and sizes, or the error that prevents decoding it."""
    results = _map_with_cache(
        "image", lambda path: (_hash_file(path), verify_image_file(path)), list(paths)
    )
    return [
        result if isinstance(result, UserError) else (result[0], ImageSizes(*map(tuple, result[1])))
        for result in results
    ]


def get_cache_path() -> Path:
    """Return the path of the cache database, which is safe to delete."""
    return Path(pooch.os_cache("advdet")) / "content_hashes.sqlite"


def _hash_file(path: Path) -> str:
    with wrap_parse_errors(path, "a readable file"), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:HASH_LENGTH]


def _map_with_cache(namespace: str, function: Callable[[Path], Any], paths: list[Path]) -> list:
    """Return each JSON-serializable `function(path)`, or the `UserError` that it raised."""

    def call_function(path: Path) -> Any:
        try:
            return function(path)
        except UserError as error:
            return error

    results, has_logged = {}, False
    with ThreadPoolExecutor(min(16, os.process_cpu_count() or 1)) as executor:
        for batch in batched(dict.fromkeys(paths), _FILES_PER_TRANSACTION, strict=False):
            keys = {path: key for path in batch if (key := _build_cache_key(namespace, path))}
            results.update(_read_cache(keys))
            uncached = [path for path in batch if path not in results]
            if len(uncached) == _FILES_PER_TRANSACTION and not has_logged:
                console.log_info(f"Hashing {len(paths):,} files; later runs reuse the hashes.")
                has_logged = True
            results.update(zip(uncached, executor.map(call_function, uncached), strict=True))
            _write_cache(
                [
                    (*keys[path], json.dumps(results[path]))
                    for path in uncached
                    if path in keys and not isinstance(results[path], UserError)
                ]
            )
    return [results[path] for path in paths]


def _build_cache_key(namespace: str, path: Path) -> tuple[str, bytes, str] | None:
    """Return (namespace, absolute path, file version), or None if the file is not cacheable."""
    with suppress(OSError):
        status = path.stat()
        if abs(time.time_ns() - status.st_ctime_ns) >= _MIN_FILE_AGE_NS:
            version = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
            return namespace, os.fsencode(os.path.abspath(path)), repr(version)
    return None


def _connect_to_cache() -> sqlite3.Connection:
    path = get_cache_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    return sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS)


def _read_cache(keys: dict[Path, tuple[str, bytes, str]]) -> dict[Path, Any]:
    """Return the cached results. A missing, locked or corrupt cache has none."""
    query = "SELECT result FROM results WHERE namespace = ? AND path = ? AND version = ?"
    with suppress(OSError, sqlite3.Error), closing(_connect_to_cache()) as connection:
        connection.execute("BEGIN")  # one file lock for all queries
        return {
            path: json.loads(row[0])
            for path, key in keys.items()
            if (row := connection.execute(query, key).fetchone())
        }
    return {}


def _write_cache(rows: list[tuple[str, bytes, str, str]]) -> None:
    """Store results, unless the cache is unwritable."""
    if not rows:
        return
    with suppress(OSError, sqlite3.Error), closing(_connect_to_cache()) as connection, connection:
        connection.execute(
            "CREATE TABLE IF NOT EXISTS results "
            "(namespace, path, version, result, PRIMARY KEY (namespace, path)) WITHOUT ROWID"
        )
        connection.executemany("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?)", rows)
