import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from factories import write_random_image

from advdet.data import content_hashes
from advdet.data.content_hashes import compute_bytes_hash, compute_file_hash, compute_file_hashes
from advdet.errors import UserError

ABC_HASH = "ba7816bf8f01cfea"  # the SHA-256 test vector of FIPS 180-2


@pytest.fixture(autouse=True)
def cache_path(tmp_path, monkeypatch):
    """An empty cache that also accepts new files."""
    cache_path = tmp_path / "cache/hashes.sqlite"
    monkeypatch.setattr(content_hashes, "get_cache_path", lambda: cache_path)
    monkeypatch.setattr(content_hashes, "_MIN_FILE_AGE_NS", 0)
    return cache_path


@pytest.fixture
def path(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.bin")
    path.write_bytes(b"abc")
    return path


def test_compute_file_hash_matches_sha256(path):
    assert compute_file_hash(path) == compute_bytes_hash(b"abc") == ABC_HASH


def test_compute_file_hash_reads_unchanged_file_once(path, monkeypatch):
    compute_file_hash(path)
    monkeypatch.setattr(content_hashes, "_hash_file", pytest.fail)
    assert compute_file_hash(path) == ABC_HASH


def test_compute_file_hash_detects_change_at_equal_size_and_mtime(path):
    compute_file_hash(path)
    status = path.stat()
    time.sleep(0.05)  # longer than a tick of the file system's clock
    path.write_bytes(b"xyz")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert compute_file_hash(path) == compute_bytes_hash(b"xyz")


def test_compute_file_hash_does_not_cache_recently_changed_file(path, cache_path, monkeypatch):
    monkeypatch.setattr(content_hashes, "_MIN_FILE_AGE_NS", 10**12)
    compute_file_hash(path)
    assert cache_path.stat().st_size == 0


@pytest.mark.parametrize("blocking_file", ["cache", "cache/hashes.sqlite"])
def test_compute_file_hash_works_with_unusable_cache(blocking_file, path, tmp_path):
    (tmp_path / blocking_file).parent.mkdir(exist_ok=True)
    (tmp_path / blocking_file).write_text("not a database" * 100)
    assert compute_file_hash(path) == ABC_HASH


def test_compute_file_hashes_supports_concurrent_connections(tmp_path):
    paths = [tmp_path / str(index) for index in range(50)]
    for path in paths:
        path.write_text(path.name)
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(compute_file_hashes, [paths] * 8))
    assert results == [[compute_bytes_hash(path.name.encode()) for path in paths]] * 8


def test_compute_file_hashes_names_missing_file(tmp_path):
    with pytest.raises(UserError, match=r"missing\.bin does not exist"):
        compute_file_hashes([tmp_path / "missing.bin"])


def test_inspect_image_files_decodes_unchanged_image_once(tmp_path, monkeypatch):
    path = write_random_image(tmp_path / "a.png")
    expected = [(compute_bytes_hash(path.read_bytes()), ((40, 30), (40, 30)))]
    assert content_hashes.inspect_image_files([path]) == expected
    monkeypatch.setattr(content_hashes, "verify_image_file", pytest.fail)
    assert content_hashes.inspect_image_files([path]) == expected
