"""Random access to TFRecord files, which TensorFlow reads only sequentially."""

import os
import struct
from pathlib import Path
from typing import NamedTuple

from advdet.errors import wrap_parse_errors

_HEADER = struct.Struct("<Q4x")  # the record's length, and the length's CRC
_FOOTER_BYTES = 4  # the record's CRC


class TFRecordLocation(NamedTuple):
    """The byte range of one record."""

    path: Path
    offset: int
    length: int

    def read_bytes(self) -> bytes:
        """Return the record without its header and footer."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.length)


def index_tfrecord_file(path: Path) -> list[TFRecordLocation]:
    """Locate the records of an uncompressed file, by reading only their headers.

    Raises:
        UserError: The file is missing or truncated.
    """
    records = []
    with wrap_parse_errors(path, "a complete TFRecord file", struct.error), path.open("rb") as file:
        file_size = path.stat().st_size
        while header := file.read(_HEADER.size):
            records.append(TFRecordLocation(path, file.tell(), *_HEADER.unpack(header)))
            if file.seek(records[-1].length + _FOOTER_BYTES, os.SEEK_CUR) > file_size:
                raise ValueError(f"it ends inside record {len(records)}")
    return records
