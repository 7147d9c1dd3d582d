"""3D boxes and AVOD's encodings of them, in meters, with x right, y down and z forward.

A box is [..., 7], as in `SceneGeometry.cars`. An aligned box is [..., 6]: the bottom center's x, y
and z, and the sizes along those axes. A plane is [..., 4] and broadcasts against the boxes.
"""

import math

import tensorflow as tf

from advdet.structures.boxes import convert_centers_to_xyxy

RIGHT_ANGLE = math.pi / 2
MAX_LOG_SCALE = 5.0  # keeps exp() finite under attack
# The four bottom corners, as multiples of the length and of the width.
_LENGTH_FACTORS, _WIDTH_FACTORS = (0.5, 0.5, -0.5, -0.5), (0.5, -0.5, -0.5, 0.5)


def compute_height(plane: tf.Tensor, x: tf.Tensor, y: tf.Tensor, z: tf.Tensor) -> tf.Tensor:
    """Return the height of the point (x, y, z) above the normalized `plane`."""
    a, b, c, d = tf.unstack(plane, 4, -1)
    return a * x + b * y + c * z + d


def compute_y(plane: tf.Tensor, x: tf.Tensor, height: tf.Tensor | float, z: tf.Tensor) -> tf.Tensor:
    """Return the y at which the point (x, y, z) is `height` above `plane`."""
    return (height - compute_height(plane, x, 0.0, z)) / plane[..., 1]


def convert_to_aligned(boxes: tf.Tensor) -> tf.Tensor:
    """Return aligned boxes, by rounding each rotation to a multiple of 90 degrees."""
    return tf.gather(_normalize_rotation(boxes), [0, 1, 2, 3, 5, 4], axis=-1)


def convert_from_aligned(aligned_boxes: tf.Tensor) -> tf.Tensor:
    """Return boxes [..., 7] with a rotation of 0."""
    x, y, z, dx, dy, dz = tf.unstack(aligned_boxes, 6, -1)
    return tf.stack([x, y, z, dx, dz, dy, tf.zeros_like(x)], -1)


def compute_corners(boxes: tf.Tensor) -> tf.Tensor:
    """Return [..., 8, 3]: the four bottom corners, then the four top corners."""
    x, z = (tf.concat([values] * 2, -1) for values in _compute_bev_corners(boxes))
    y = boxes[..., 1:2] - boxes[..., 5:6] * ([0.0] * 4 + [1.0] * 4)
    return tf.stack([x, y, z], -1)


def compute_bev_boxes(aligned_boxes: tf.Tensor) -> tf.Tensor:
    """Return [..., 4]: the minimum x and z, and the maximum x and z."""
    return convert_centers_to_xyxy(aligned_boxes[..., 0:3:2], aligned_boxes[..., 3::2])


def compute_bev_bounds(boxes: tf.Tensor) -> tf.Tensor:
    """Return [..., 4]: the minimum x and z, and the maximum x and z, of rotated boxes."""
    corners = tf.stack(_compute_bev_corners(boxes), -1)
    return tf.concat([tf.reduce_min(corners, -2), tf.reduce_max(corners, -2)], -1)


def encode_offsets(aligned_boxes: tf.Tensor, anchors: tf.Tensor) -> tf.Tensor:
    """Return [..., 6]: the translation in units of the anchor's size, and the log size ratios."""
    position, size = tf.split(aligned_boxes, 2, -1)
    anchor_position, anchor_size = tf.split(anchors, 2, -1)
    translation = (position - anchor_position) / anchor_size
    return tf.concat([translation, tf.math.log(tf.maximum(size, 1e-3) / anchor_size)], -1)


def decode_offsets(offsets: tf.Tensor, anchors: tf.Tensor) -> tf.Tensor:
    """Invert `encode_offsets`."""
    translation, log_scale = tf.split(offsets, 2, -1)
    anchor_position, anchor_size = tf.split(anchors, 2, -1)
    position = anchor_position + translation * anchor_size
    return tf.concat([position, anchor_size * tf.exp(tf.minimum(log_scale, MAX_LOG_SCALE))], -1)


def encode_corners(boxes: tf.Tensor, plane: tf.Tensor) -> tf.Tensor:
    """Return [..., 10]: four corners' x, their z, and the bottom and top heights above `plane`."""
    x, y, z, _, _, height, _ = tf.unstack(boxes, 7, -1)
    heights = [compute_height(plane, x, face_y, z) for face_y in (y, y - height)]
    return tf.concat([*_compute_bev_corners(_normalize_rotation(boxes)), tf.stack(heights, -1)], -1)


def encode_heading(boxes: tf.Tensor) -> tf.Tensor:
    """Return [..., 2]: the rotation's cosine and sine."""
    return tf.stack([tf.cos(boxes[..., 6]), tf.sin(boxes[..., 6])], -1)


def decode_corners(encoding: tf.Tensor, heading: tf.Tensor, plane: tf.Tensor) -> tf.Tensor:
    """Invert `encode_corners`, for four corners that need not form a rectangle.

    Args:
        encoding: [..., 10], as from `encode_corners`.
        heading: [..., 2], as from `encode_heading`. It only selects which face is the front.
        plane: The ground plane.

    Returns:
        The boxes [..., 7] that enclose the corners.
    """
    x, z, heights = tf.split(encoding, [4, 4, 2], -1)
    # The two segments that join the midpoints of opposite edges, each [..., 2] in x and z.
    midline1, midline2 = (
        tf.stack([tf.reduce_sum(values * factors, -1) for values in (x, z)], -1)
        for factors in (_LENGTH_FACTORS, _WIDTH_FACTORS)
    )
    is_longer = tf.reduce_sum(tf.square(midline1) - tf.square(midline2), -1, keepdims=True) >= 0
    axis_x, axis_z = tf.split(tf.where(is_longer, midline1, midline2), 2, -1)
    rotation = -tf.atan2(axis_z, axis_x + 1e-9)
    cos, sin = tf.cos(rotation), tf.sin(rotation)
    local_x, length = _compute_center_and_range(x * cos - z * sin)
    local_z, width = _compute_center_and_range(x * sin + z * cos)
    center_x = (local_x * cos + local_z * sin)[..., 0]
    center_z = (local_z * cos - local_x * sin)[..., 0]
    bottom, top = (
        compute_y(plane, center_x, height, center_z) for height in tf.unstack(heights, 2, -1)
    )
    position = tf.stack([center_x, bottom, center_z], -1)
    boxes = tf.concat([position, length, width, tf.abs(bottom - top)[..., None], rotation], -1)
    heading_angle = tf.atan2(heading[..., 1], heading[..., 0])
    turn_counts = tf.round((heading_angle - boxes[..., 6]) / RIGHT_ANGLE)
    return _add_quarter_turns(boxes, tf.stop_gradient(turn_counts))


def _add_quarter_turns(boxes: tf.Tensor, turn_counts: tf.Tensor) -> tf.Tensor:
    """Describe the same volumes with `turn_counts` right angles added to the rotation."""
    x, y, z, length, width, height, rotation = tf.unstack(boxes, 7, -1)
    is_odd = turn_counts % 2 == 1
    length, width = tf.where(is_odd, width, length), tf.where(is_odd, length, width)
    return tf.stack([x, y, z, length, width, height, rotation + turn_counts * RIGHT_ANGLE], -1)


def _normalize_rotation(boxes: tf.Tensor) -> tf.Tensor:
    """Describe the same volumes with a rotation within 45 degrees of 0."""
    return _add_quarter_turns(boxes, -tf.round(boxes[..., 6] / RIGHT_ANGLE))


def _compute_bev_corners(boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the bottom corners' x and z, each [..., 4]."""
    x, _, z, length, width, _, rotation = tf.split(boxes, 7, -1)
    local_x, local_z = length * _LENGTH_FACTORS, width * _WIDTH_FACTORS
    cos, sin = tf.cos(rotation), tf.sin(rotation)
    return x + local_x * cos + local_z * sin, z - local_x * sin + local_z * cos


def _compute_center_and_range(values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return (min + max) / 2 and max - min over the last axis, each [..., 1]."""
    low, high = tf.reduce_min(values, -1, keepdims=True), tf.reduce_max(values, -1, keepdims=True)
    return (low + high) / 2, high - low
