"""Validation of the points, boxes and camera matrices that Python callers pass."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from advdet.data.point_cloud import MAX_POINTS
from advdet.errors import UserError


def convert_to_points(points: ArrayLike) -> np.ndarray:
    """Return the first three columns of `points` [N, 3 or more] as float32.

    Raises:
        UserError: `points` is not a numeric array of that shape, or N exceeds `MAX_POINTS`.
    """
    array = _convert_to_array("points", points, np.float32)
    if array.ndim != 2 or array.shape[1] < 3 or len(array) > MAX_POINTS:
        raise UserError(
            f"points has shape {array.shape}; expected [N, 3] or more columns, "
            f"with N at most {MAX_POINTS:,}."
        )
    return array[:, :3]


def convert_to_boxes(boxes: ArrayLike) -> np.ndarray:
    """Return `boxes` [M, 4] as float64.

    Raises:
        UserError: `boxes` is not a numeric array of that shape, or M is 0.
    """
    array = _convert_to_array("boxes", boxes, float)
    if array.ndim != 2 or array.shape[1] != 4 or not len(array):
        raise UserError(f"boxes has shape {array.shape}; expected [M, 4], with M at least 1.")
    return array


def convert_to_camera_matrices(
    projection: ArrayLike, to_camera: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """Return `projection` [3, 4] and `to_camera` [4, 4] as float64.

    Raises:
        UserError: A matrix has another shape or a non-finite value, its first three columns are
            singular, or the last row of `to_camera` is not (0, 0, 0, 1).
    """
    projection = _convert_to_matrix("projection", projection, (3, 4))
    to_camera = _convert_to_matrix("to_camera", to_camera, (4, 4))
    if not np.allclose(to_camera[3], (0, 0, 0, 1), atol=1e-5):
        raise UserError(
            f"to_camera has the last row {to_camera[3].tolist()}; expected [0, 0, 0, 1]. "
            "Transpose it if it multiplies row vectors."
        )
    return projection, to_camera


def _convert_to_matrix(name: str, value: ArrayLike, shape: tuple[int, int]) -> np.ndarray:
    matrix = _convert_to_array(name, value, float)
    expected = f"expected a {shape[0]} x {shape[1]} matrix of finite numbers"
    if matrix.shape != shape:
        raise UserError(f"{name} has shape {matrix.shape}; {expected}.")
    if not np.isfinite(matrix).all():
        raise UserError(f"{name} contains NaN or infinity; {expected}.")
    if (rank := np.linalg.matrix_rank(matrix[:3, :3])) < 3:
        raise UserError(f"{name}[:3, :3] has rank {rank}; expected rank 3.")
    return matrix


def _convert_to_array(name: str, value: ArrayLike, dtype: DTypeLike) -> np.ndarray:
    try:
        return np.asarray(value, dtype)
    except (TypeError, ValueError, NotImplementedError) as error:  # the last: a symbolic tensor
        raise UserError(
            f"{name} has type {type(value).__name__} and cannot be converted to a numeric array; "
            "pass a NumPy array."
        ) from error
