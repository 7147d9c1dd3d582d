"""Downloads of named detectors and datasets, cached under $ADVDET_DATA."""

import os
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import pooch

from advdet.errors import UserError
from advdet.utils import console


def get_data_directory() -> Path:
    """Return $ADVDET_DATA, or else advdet's directory in the user's cache."""
    return Path(os.environ.get("ADVDET_DATA") or pooch.os_cache("advdet")).expanduser()


def download_if_missing(
    relative_path: str, urls: str | Sequence[str], sha256: str | None = None
) -> Path:
    """Return a file or directory in the data directory, downloading it first if it is missing.

    Args:
        relative_path: Its path in the data directory. A .zip must extract to that name.
        urls: One URL, or mirrors of the same file, which are tried in order.
        sha256: The hex checksum that the download must have, from any mirror.

    Raises:
        UserError: Every URL failed. No partial file remains.
    """
    path = get_data_directory() / relative_path
    if path.exists():
        return path
    pooch.get_logger().setLevel("ERROR")
    failures = []
    for url in [urls] if isinstance(urls, str) else urls:
        console.log_info(f"Downloading {url}")
        try:
            _download(url, sha256, path)
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            failures.append(f"{url} ({_describe_failure(error)})")
        else:
            return path
    raise UserError(f"Could not download {' or '.join(failures)}; fetch it and put it at {path}.")


def _download(url: str, sha256: str | None, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as temporary_directory:
        downloaded_path = pooch.retrieve(url, sha256, "download", temporary_directory)
        if url.endswith(".zip"):
            with zipfile.ZipFile(downloaded_path) as archive:
                archive.extractall(temporary_directory)
            downloaded_path = Path(temporary_directory, path.name)
        os.replace(downloaded_path, path)


def _describe_failure(error: Exception) -> str:
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP status {response.status_code}"
    if isinstance(error, OSError):  # the HTTP client's errors are OSErrors without a strerror
        return str(error.strerror or "connection failed")
    if isinstance(error, zipfile.BadZipFile):
        return "not a zip archive"
    return "wrong checksum" if "SHA256" in str(error) else "invalid URL"
