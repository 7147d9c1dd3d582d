import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from advdet.data.scene_geometry import SceneGeometry, normalize_plane
from fusion_tf.models.avod import box3d_ops

PLANE = tf.constant(normalize_plane(np.array([0.02, -1, -0.03, 1.7])), tf.float32)
RANGES = (-40, 40), (0, 3), (1, 70), (0.5, 6), (0.5, 6), (0.5, 3), (-7, 7)
BOXES = st.tuples(*(st.floats(*bounds) for bounds in RANGES)).map(lambda row: np.float32([row]))


def assert_same_corners(actual, expected):
    np.testing.assert_allclose(
        box3d_ops.compute_corners(actual), box3d_ops.compute_corners(expected), atol=2e-3
    )


@given(BOXES)
def test_compute_corners_follows_kitti_definition(box):
    x, y, z, length, width, height, rotation = box[0]
    local_corners = [
        (a * length / 2, up, b * width / 2)
        for up in (0, -height)
        for a, b in ((1, 1), (1, -1), (-1, -1), (-1, 1))
    ]
    expected = Rotation.from_euler("y", rotation).apply(local_corners) + (x, y, z)
    np.testing.assert_allclose(box3d_ops.compute_corners(tf.constant(box))[0], expected, atol=1e-4)


@given(BOXES)
def test_decode_corners_inverts_encode_corners(box):
    box = tf.constant(box)
    encoding, heading = box3d_ops.encode_corners(box, PLANE), box3d_ops.encode_heading(box)
    assert_same_corners(box3d_ops.decode_corners(encoding, heading, PLANE), box)


@given(BOXES, BOXES)
def test_decode_offsets_inverts_encode_offsets(box, other):
    aligned_box, anchor = (
        box3d_ops.convert_to_aligned(tf.constant(values)) for values in (box, other)
    )
    actual = box3d_ops.decode_offsets(box3d_ops.encode_offsets(aligned_box, anchor), anchor)
    np.testing.assert_allclose(actual, aligned_box, atol=1e-4)


def test_encodings_of_car_rotated_by_90_degrees_swap_length_and_width():
    car = tf.constant([[1.0, 1.5, 20, 4, 2, 1.5, np.pi / 2]])
    np.testing.assert_allclose(box3d_ops.convert_to_aligned(car), [[1, 1.5, 20, 2, 1.5, 4]])
    encoding = box3d_ops.encode_corners(car, tf.constant([0, -1, 0, 1.75]))
    np.testing.assert_allclose(encoding, [[2, 2, 0, 0, 22, 18, 18, 22, 0.25, 1.75]], atol=1e-5)


@given(BOXES)
def test_flip_horizontal_negates_x_of_corners(box):
    flipped = SceneGeometry.create_empty()._replace(cars=box).flip_horizontal().cars
    actual, expected = (
        box3d_ops.compute_corners(tf.cast(values, tf.float32))[0].numpy()
        for values in (flipped, box)
    )
    np.testing.assert_allclose(actual[[1, 0, 3, 2]], expected[:4] * (-1, 1, 1), atol=1e-4)
