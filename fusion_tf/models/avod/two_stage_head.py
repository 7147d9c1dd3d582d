"""AVOD's two stages: from anchors to proposals, and from proposals to 3D boxes."""

from typing import NamedTuple

import tensorflow as tf

from advdet.attacks.losses import MASKED_LOG_SCORE
from advdet.detectors.postprocessing import compute_nms_indices
from advdet.structures.boxes import compute_sizes
from advdet.utils.stateless_random import fold_in
from fusion_tf.data.depth_maps import unpack_calibrations
from fusion_tf.models.avod import box3d_ops
from fusion_tf.models.avod.bev import BevMap
from fusion_tf.models.avod.config import DETECTION_STAGE, PROPOSAL_STAGE, AvodConfig
from fusion_tf.models.avod.losses import (
    ANCHOR_SAMPLER,
    OFFSET_LOSS_WEIGHT,
    PROPOSAL_SAMPLER,
    sample_boxes,
)
from fusion_tf.models.avod.network import RoiFeatureExtractor

PROPOSAL_NMS_IOU = 0.8
MAX_BOX_FRACTION = 0.8  # a box that exceeds this fraction of the image's width or height is dropped


class AvodInputs(NamedTuple):
    """AVOD's inputs other than the images."""

    bev: BevMap
    random_keys: tf.Tensor  # [B, 2] int32
    to_point_cloud: tf.Tensor  # [B, 4, 4] from the camera frame
    plane: tf.Tensor  # [B, 1, 4]
    calibrations: tf.Tensor  # [B, 25], as in `PointCloudBatch`
    valid_region: tf.Tensor  # [B, 4] float32 xyxy
    cars: tf.Tensor  # [B, M, 7] ground truth, which only the losses read

    def project_to_image(self, boxes: tf.Tensor) -> tf.Tensor:
        """Return the xyxy bounds [B, N, 4] of the projected corners of `boxes` [B, N, 7]."""
        batch_size = tf.shape(boxes)[0]
        corners = tf.reshape(box3d_ops.compute_corners(boxes), [batch_size, -1, 3])
        rotated = tf.matmul(corners, self.to_point_cloud[:, :3, :3], transpose_b=True)
        projected = unpack_calibrations(self.calibrations).project(
            rotated + self.to_point_cloud[:, None, :3, 3]
        )
        x, y = (tf.reshape(values, [batch_size, -1, 8]) for values in (projected.x, projected.y))
        bounds = [
            reduce(values, -1) for reduce in (tf.reduce_min, tf.reduce_max) for values in (x, y)
        ]
        return tf.stack(bounds, -1)

    def clip_boxes(self, xyxy: tf.Tensor) -> tf.Tensor:
        """Clip `xyxy` [B, N, 4] to the valid region."""
        low, high = (
            tf.tile(corner, [1, 2])[:, None] for corner in tf.split(self.valid_region, 2, -1)
        )
        return tf.minimum(tf.maximum(xyxy, low), high)


class AvodOutputs(NamedTuple):
    """The second stage's boxes before NMS, and both stages' losses."""

    boxes_3d: tf.Tensor  # [B, N, 7]
    xyxy: tf.Tensor  # [B, N, 4] in the image
    log_scores: tf.Tensor  # [B, N]; `MASKED_LOG_SCORE` for padding and dropped boxes
    loss_terms: dict[str, tf.Tensor]  # each [B]


def apply_batched_nms(
    boxes: tf.Tensor, scores: tf.Tensor, max_count: int, iou_threshold: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Apply NMS in each frame to the `boxes` [B, N, 4] with `scores` above `MASKED_LOG_SCORE`.

    Returns:
        The indices [B, max_count] by descending score, and a mask that is False for padding.
    """

    def apply_nms(frame: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        indices, count = compute_nms_indices(*frame, iou_threshold, MASKED_LOG_SCORE, max_count)
        return indices, tf.range(max_count) < count

    frames = tf.stop_gradient(boxes), tf.stop_gradient(scores)
    signature = tf.TensorSpec([max_count], tf.int32), tf.TensorSpec([max_count], tf.bool)
    return tf.map_fn(apply_nms, frames, fn_output_signature=signature)


class TwoStageHead:
    """The region proposal network and the detection network, for one batch."""

    def __init__(
        self, config: AvodConfig, extractor: RoiFeatureExtractor, inputs: AvodInputs
    ) -> None:
        self._config, self._extractor, self._inputs = config, extractor, inputs

    def run(self, training: bool) -> AvodOutputs:
        """Run both stages. With `training`, there are more proposals, and they have no gradient."""
        inputs, plane = self._inputs, self._inputs.plane
        anchors, occupied = self._select_occupied_anchors()
        proposals, valid = self._generate_proposals(anchors, occupied, training)
        logits, offsets, heading = self._run_stage(DETECTION_STAGE, proposals)
        corners = offsets + box3d_ops.encode_corners(
            box3d_ops.convert_from_aligned(proposals), plane
        )

        random_keys = fold_in(inputs.random_keys, "proposals")
        sampled = sample_boxes(proposals, valid, inputs.cars, PROPOSAL_SAMPLER, random_keys)
        corner_targets = box3d_ops.encode_corners(sampled.matched_cars, plane)
        heading_targets = box3d_ops.encode_heading(sampled.matched_cars)
        corner_loss = sampled.compute_regression_loss(sampled.gather(corners), corner_targets)
        heading_loss = sampled.compute_regression_loss(sampled.gather(heading), heading_targets)
        objectness_loss, offset_loss = self._compute_anchor_losses(anchors, occupied)
        loss_terms = {
            "box": OFFSET_LOSS_WEIGHT * (offset_loss + corner_loss) + heading_loss,
            "objectness": objectness_loss,
            "class": sampled.compute_class_loss(sampled.gather(logits)),
        }

        boxes_3d = box3d_ops.decode_corners(corners, heading, plane)
        unclipped = inputs.project_to_image(boxes_3d)
        xyxy = inputs.clip_boxes(unclipped)
        max_size = MAX_BOX_FRACTION * compute_sizes(inputs.valid_region)[:, None]
        valid &= tf.reduce_all(
            (compute_sizes(xyxy) > 0) & (compute_sizes(unclipped) <= max_size), -1
        )
        log_scores = tf.where(valid, tf.nn.log_softmax(logits)[..., 1], MASKED_LOG_SCORE)
        return AvodOutputs(boxes_3d, xyxy, log_scores, loss_terms)

    def _select_occupied_anchors(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Return aligned boxes [B, N, 6] on the ground, and a mask that is False for padding."""
        occupied = self._inputs.bev.occupied
        max_count = tf.reduce_max(tf.math.count_nonzero(occupied, 1, dtype=tf.int32))
        flags, indices = tf.math.top_k(tf.cast(occupied, tf.int32), tf.maximum(max_count, 1))
        x, z, *sizes = tf.unstack(tf.gather(self._config.anchors, indices), 5, -1)
        y = box3d_ops.compute_y(self._inputs.plane, x, 0.0, z)
        return tf.stack([x, y, z, *sizes], -1), flags > 0

    def _generate_proposals(
        self, anchors: tf.Tensor, occupied: tf.Tensor, training: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return aligned boxes [B, P, 6], and a mask that is False for padding."""
        # All anchors are ranked without a gradient. Only the selected ones are run with one.
        outputs = self._run_stage(PROPOSAL_STAGE, anchors, use_dropout=False)
        logits, offsets = map(tf.stop_gradient, outputs)
        indices, valid = apply_batched_nms(
            box3d_ops.compute_bev_boxes(box3d_ops.decode_offsets(offsets, anchors)),
            tf.where(occupied, logits[..., 1] - logits[..., 0], MASKED_LOG_SCORE),
            self._config.get_proposal_count(training),
            PROPOSAL_NMS_IOU,
        )
        anchors, offsets = (tf.gather(x, indices, batch_dims=1) for x in (anchors, offsets))
        if not training:
            _, offsets = self._run_stage(PROPOSAL_STAGE, anchors)
        return box3d_ops.decode_offsets(offsets, anchors), valid

    def _compute_anchor_losses(
        self, anchors: tf.Tensor, valid: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the first stage's objectness loss and offset loss, each [B]."""
        random_keys = fold_in(self._inputs.random_keys, "anchors")
        sampled = sample_boxes(anchors, valid, self._inputs.cars, ANCHOR_SAMPLER, random_keys)
        anchors = sampled.gather(anchors)
        logits, offsets = self._run_stage(PROPOSAL_STAGE, anchors)
        aligned_cars = box3d_ops.convert_to_aligned(sampled.matched_cars)
        targets = box3d_ops.encode_offsets(aligned_cars, anchors)
        return sampled.compute_class_loss(logits), sampled.compute_regression_loss(offsets, targets)

    def _run_stage(
        self, stage: str, aligned_boxes: tf.Tensor, use_dropout: bool = True
    ) -> list[tf.Tensor]:
        row_count, column_count = self._config.bev_shape
        grid_boxes = box3d_ops.compute_bev_boxes(aligned_boxes) / self._config.cell_size
        left, near, right, far = tf.unstack(grid_boxes, 4, -1)
        bev_regions = tf.stack(
            [left + column_count / 2, row_count - far, right + column_count / 2, row_count - near],
            -1,
        )
        image_regions = self._inputs.project_to_image(box3d_ops.convert_from_aligned(aligned_boxes))
        return self._extractor.run_stage(stage, (image_regions, bev_regions), use_dropout)
