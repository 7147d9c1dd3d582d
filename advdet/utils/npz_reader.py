"""Reads arrays from a .npz file with little work under the GIL, for threads that load data.

`np.load` parses every header anew, and copies each array in chunks while it holds the GIL.
"""

import io
import zipfile
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

import numpy as np

_HEADER_LENGTH_BYTES = slice(8, 10)  # in version 1 of the .npy format, which `np.savez` writes


def read_npz_arrays(path: Path, names: Iterable[str]) -> dict[str, np.ndarray]:
    """Return the numeric arrays `names` of a file that `np.savez` wrote. They are read-only.

    Raises:
        KeyError: An array is missing.
        ValueError: An array is malformed, or holds Python objects.
        zipfile.BadZipFile: The file is truncated, or an array fails its checksum.
    """
    with zipfile.ZipFile(path) as archive:
        return {name: _parse_array(archive.read(f"{name}.npy")) for name in names}


def _parse_array(data: bytes) -> np.ndarray:
    start = _HEADER_LENGTH_BYTES.stop + int.from_bytes(data[_HEADER_LENGTH_BYTES], "little")
    shape, is_fortran, dtype = _parse_header(data[:start])
    return np.frombuffer(data, dtype, offset=start).reshape(shape, order="F" if is_fortran else "C")


@lru_cache(1024)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    np.lib.format.read_magic(stream := io.BytesIO(header))
    return np.lib.format.read_array_header_1_0(stream)
