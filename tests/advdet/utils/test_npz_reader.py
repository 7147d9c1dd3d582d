import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as array_strategies

from advdet.utils.npz_reader import read_npz_arrays

DTYPES = st.sampled_from([bool, np.uint8, np.int32, np.float16, np.float64])
SHAPES = array_strategies.array_shapes(min_dims=0, min_side=0)


@given(array_strategies.arrays(DTYPES, SHAPES))
def test_read_npz_arrays_inverts_savez(tmp_path, array):
    np.savez(tmp_path / "a.npz", rows=array, columns=array.T, unread=array)
    arrays = read_npz_arrays(tmp_path / "a.npz", ["rows", "columns"])
    assert list(arrays) == ["rows", "columns"]
    np.testing.assert_array_equal(arrays["rows"], array, strict=True)
    np.testing.assert_array_equal(arrays["columns"], array.T, strict=True)


def test_read_npz_arrays_rejects_objects(tmp_path):
    np.savez(tmp_path / "a.npz", objects=np.array([{}]))
    with pytest.raises(ValueError, match="OBJECT"):
        read_npz_arrays(tmp_path / "a.npz", ["objects"])


def test_read_npz_arrays_detects_changed_bytes(tmp_path):
    np.savez(path := tmp_path / "a.npz", values=np.frombuffer(b"original", np.uint8))
    path.write_bytes(path.read_bytes().replace(b"original", b"modified"))
    with pytest.raises(zipfile.BadZipFile):
        read_npz_arrays(path, ["values"])
