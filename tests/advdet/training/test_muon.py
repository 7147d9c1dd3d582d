import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from advdet.training.muon import Muon, orthogonalize_matrix


@given(st.integers(0, 1000))
def test_orthogonalize_matrix_keeps_singular_vectors(seed):
    matrix = np.random.default_rng(seed).normal(size=(27, 8)).astype(np.float32)
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    projected = left.T @ orthogonalize_matrix(tf.constant(matrix)).numpy() @ right.T
    np.testing.assert_allclose(projected, np.diag(projected.diagonal()), atol=1e-3)
    np.testing.assert_allclose(projected.diagonal(), 1, atol=0.35)


def test_muon_rejects_unstacked_kernel():
    kernel = keras.Variable(np.zeros((3, 3, 2, 4), np.float32), name="kernel")
    with pytest.raises(ValueError, match=r"unstacked variable 'kernel' of shape \(3, 3, 2, 4\)"):
        Muon().build([kernel])
