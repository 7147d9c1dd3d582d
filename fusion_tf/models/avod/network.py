"""AVOD's four subnetworks, and the fusion of camera and BEV features in regions of interest."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from advdet.nn.graph_model import GraphModel, compute_feature_maps, gather_outputs
from advdet.utils.stateless_random import PerImageRandom, fold_in, sample_uniform
from fusion_tf.models.avod.config import (
    BEV_PYRAMID,
    CAMERA_PYRAMID,
    CROP_SIZES,
    DETECTION_STAGE,
    PROPOSAL_STAGE,
    SIZE_MULTIPLE,
)

KITTI_MEAN_RGB = (92.8403, 97.7996, 93.5843)
PATH_KEEP_PROBABILITY = 0.9  # of each view, in path drop


class AvodNetwork(keras.Model):
    """Owns the subnetworks, under the names of `AvodConfig.build_graphs`."""

    def __init__(self, subnetworks: Mapping[str, GraphModel]) -> None:
        super().__init__()
        self.subnetworks = dict(subnetworks)
        self.built = True


class DropoutState(NamedTuple):
    """The randomness of a training pass."""

    random_keys: tf.Tensor  # [B, 2]
    rate: float


class RoiFeatureExtractor:
    """Computes both views' feature maps for one batch, and runs a stage on crops of them.

    Args:
        network: The weights.
        images: [B, H, W, 3] in [0, 1].
        bev_features: [B, rows, columns, 6].
        dropout: Enables path drop and dropout; None for inference.
        batch_statistics: Normalize with the batch's statistics instead of the stored ones.
    """

    def __init__(
        self,
        network: AvodNetwork,
        images: tf.Tensor,
        bev_features: tf.Tensor,
        dropout: DropoutState | None,
        batch_statistics: bool,
    ) -> None:
        self._subnetworks, self._dropout = network.subnetworks, dropout
        camera_maps = self._subnetworks[CAMERA_PYRAMID](
            images * 255 - KITTI_MEAN_RGB, training=batch_statistics
        )
        row_count, column_count = bev_features.shape[1:3]
        top, right = -row_count % SIZE_MULTIPLE, -column_count % SIZE_MULTIPLE
        padded = tf.pad(bev_features, [[0, 0], [top, 0], [0, right], [0, 0]])
        bev_maps = self._subnetworks[BEV_PYRAMID](padded, training=batch_statistics)
        if top or right:
            bev_maps = [feature_map[:, top:, :column_count] for feature_map in bev_maps]
        self._feature_maps = {
            DETECTION_STAGE: (camera_maps[0], bev_maps[0]),
            PROPOSAL_STAGE: (camera_maps[1], bev_maps[1]),
        }
        self._camera_weight = (
            sample_camera_weight(dropout.random_keys)[:, None, None] if dropout else 0.5
        )

    def run_stage(
        self, stage: str, regions: Sequence[tf.Tensor], use_dropout: bool = True
    ) -> list[tf.Tensor]:
        """Run a stage's dense layers on the fused crops.

        Args:
            stage: `PROPOSAL_STAGE` or `DETECTION_STAGE`.
            regions: xyxy boxes [B, N, 4] in the image, and the same boxes in the BEV map.
            use_dropout: If False, no unit is dropped in training. Path drop still applies.

        Returns:
            The stage's outputs, each [B, N, C].
        """
        camera_crops, bev_crops = (
            _crop_regions(feature_map, xyxy, CROP_SIZES[stage])
            for feature_map, xyxy in zip(self._feature_maps[stage], regions, strict=True)
        )
        subnetwork = self._subnetworks[stage]
        graph, weights = subnetwork.graph, subnetwork.get_folded_weights()
        dropout = self._dropout if use_dropout else None
        dropout_outputs: dict[int, tf.Tensor] = {}  # by node, so that its consumers share one mask

        def apply_dense(index: int, x: tf.Tensor) -> tf.Tensor:
            if dropout and (source := graph.nodes[index].sources[0]):
                if source not in dropout_outputs:
                    random_keys = fold_in(dropout.random_keys, f"{stage} {source}")
                    random_values = sample_uniform(random_keys, [tf.shape(x)[1], x.shape[2]])
                    keep_mask = tf.cast(random_values >= dropout.rate, x.dtype)
                    dropout_outputs[source] = x * keep_mask / (1 - dropout.rate)
                x = dropout_outputs[source]
            return tf.nn.bias_add(
                tf.tensordot(x, weights[index].kernel[0, 0], 1), weights[index].bias
            )

        fused = bev_crops + self._camera_weight * (camera_crops - bev_crops)
        return gather_outputs(compute_feature_maps(graph, fused, apply_dense), graph.outputs)


def sample_camera_weight(random_keys: tf.Tensor) -> tf.Tensor:
    """Sample path drop: the camera's weight [B] in the mean of the kept views, 0, 0.5 or 1."""
    random = PerImageRandom(fold_in(random_keys, "paths"))
    keep_camera, keep_bev, tiebreak = (
        random.sample_bernoulli(probability)
        for probability in (PATH_KEEP_PROBABILITY, PATH_KEEP_PROBABILITY, 0.5)
    )
    kept_count = keep_camera + keep_bev
    return tf.where(kept_count > 0, keep_camera / tf.maximum(kept_count, 1), tiebreak)


def _crop_regions(feature_map: tf.Tensor, xyxy: tf.Tensor, crop_size: int) -> tf.Tensor:
    """Return flattened bilinear crops [B, N, crop_size² * C] of `feature_map` [B, H, W, C]."""
    _, height, width, channel_count = feature_map.shape
    batch_size, box_count, _ = tf.unstack(tf.shape(xyxy), 3)
    # In `crop_and_resize`, 0 and 1 are the centers of the first and last cells.
    yxyx = (tf.gather(xyxy, [1, 0, 3, 2], axis=-1) - 0.5) / ([height - 1.0, width - 1.0] * 2)
    batch_indices = tf.range(batch_size * box_count) // box_count
    crops = tf.image.crop_and_resize(
        feature_map, tf.reshape(yxyx, [-1, 4]), batch_indices, [crop_size, crop_size]
    )
    return tf.reshape(crops, [batch_size, box_count, crop_size * crop_size * channel_count])
