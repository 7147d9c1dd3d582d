"""One small camera-LiDAR model, written as a user would, in TensorFlow and in PyTorch.

Each cell of 32 x 32 pixels predicts a box from its mean color and the mean height of nearby points.
"""

import numpy as np
import tensorflow as tf
import torch

CELL_SIDE, IMAGE_SIZE = 32, (96, 256)
CENTERS = (np.mgrid[:3, :8][::-1].reshape(2, -1).T.astype("f") + 0.5) * CELL_SIDE  # [24, 2]
ANCHORS = np.hstack([CENTERS - CELL_SIDE / 2, CENTERS + CELL_SIDE / 2])
KERNEL = np.random.default_rng(0).normal(size=(4, 7)).astype("f")


def run_tensorflow_model(images, points, pixels, point_mask):
    colors = tf.reshape(tf.nn.avg_pool2d(images, CELL_SIDE, CELL_SIDE, "VALID"), [-1, 24, 3])
    distances = tf.reduce_sum(tf.square(pixels[:, None] - CENTERS[:, None]), -1)
    weights = tf.where(point_mask[:, None], tf.exp(-distances / CELL_SIDE**2), 0.0)
    heights = weights @ points[..., 2:] / (tf.reduce_sum(weights, -1, keepdims=True) + 1)
    outputs = tf.concat([colors, heights], -1) @ KERNEL
    return ANCHORS + 4 * tf.tanh(outputs[..., :4]), outputs[..., 4:]


class TorchModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = torch.nn.Parameter(torch.tensor(KERNEL))

    def forward(self, images, clouds, projections):
        colors = torch.nn.functional.avg_pool2d(images, CELL_SIDE).flatten(2).transpose(1, 2)
        heights = []
        for cloud, projection in zip(clouds, projections, strict=True):
            uvw = cloud @ projection[:, :3].T + projection[:, 3]
            pixels = uvw[:, :2] / uvw[:, 2:].clamp(min=1e-3)
            distances = (pixels - torch.tensor(CENTERS)[:, None]).square().sum(-1)
            weights = torch.exp(-distances / CELL_SIDE**2)
            heights.append(weights @ cloud[:, 2:] / (weights.sum(-1, keepdim=True) + 1))
        outputs = torch.cat([colors, torch.stack(heights)], -1) @ self.kernel
        return torch.tensor(ANCHORS) + 4 * outputs[..., :4].tanh(), outputs[..., 4:]
