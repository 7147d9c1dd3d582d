"""Attacks that continue over several updates, so that a few steps each sum to a strong attack.

This is free adversarial training (Shafahi et al., 2019), with other images between the replays.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from advdet.data.batching import ImageBatch

_FRESH_INDEX_OFFSET = 1 << 30  # keeps fresh examples apart from the replayed ones


class ReplayBatch(NamedTuple):
    """The argument of `TrainingPhase.prepare_inputs` in a phase with replay."""

    replayed_batch: ImageBatch
    fresh_batch: ImageBatch  # other images, new at each step
    offsets: tf.Tensor  # [B, ...]: the perturbation after the previous replay; zeros at the first
    progress: tf.Tensor  # [B]: the completed fraction of each image's replays


class ReplayResult(NamedTuple):
    """The result of `TrainingPhase.prepare_inputs` in a phase with replay."""

    loss_inputs: Any  # the argument of `TrainingPhase.loss_fn`
    offsets: tf.Tensor  # [B, ...]: stored for the next replay of the same images


@dataclass(frozen=True)
class ReplayConfig:
    """How a phase replays its images.

    Attributes:
        shape: The shape of one image's offsets.
        replay_count: The number of times that each image is used.
        replay_interval: The number of updates from one use of an image to the next.
    """

    shape: tuple[int, ...]
    replay_count: int
    replay_interval: int = 16


class PerturbationBuffer:
    """The offsets of the images that are being replayed, with one slot per image.

    A position is `step * batch_size + index in the batch`. It uses slot `position % slot_count`.
    """

    def __init__(self, config: ReplayConfig, batch_size: int) -> None:
        self._replay_count = config.replay_count
        self._slot_count = config.replay_interval * batch_size
        with tf.device("/CPU:0"):
            self.offsets = tf.Variable(tf.zeros([self._slot_count, *config.shape], tf.float16))

    def get_example_indices(self, positions: np.ndarray) -> list[np.ndarray]:
        """Return the loader indices [B] of the replayed examples, and of the fresh ones."""
        previous_image_counts, _ = self._count_previous_uses(positions)
        replayed_indices = previous_image_counts * self._slot_count + positions % self._slot_count
        return [replayed_indices, positions + _FRESH_INDEX_OFFSET]

    def build_batch(
        self, replayed_batch: ImageBatch, fresh_batch: ImageBatch, positions: np.ndarray
    ) -> ReplayBatch:
        """Combine the batches of `get_example_indices(positions)` with their stored offsets."""
        _, replay_indices = self._count_previous_uses(positions)
        offsets = tf.cast(tf.gather(self.offsets, positions % self._slot_count), tf.float32).numpy()
        offsets[replay_indices == 0] = 0
        progress = (replay_indices / self._replay_count).astype(np.float32)
        return ReplayBatch(replayed_batch, fresh_batch, offsets, progress)

    def store_offsets(self, positions: np.ndarray, offsets: tf.Tensor) -> None:
        """Store `offsets` [B, ...] in the slots of `positions` [B], as float16."""
        slot_indices = positions[:, None] % self._slot_count
        self.offsets.scatter_nd_update(slot_indices, tf.cast(offsets, tf.float16))

    def _count_previous_uses(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each slot's count of previous images, and of replays of its current image."""
        stagger = positions % self._slot_count % self._replay_count  # slots change images in turn
        return np.divmod(positions // self._slot_count + stagger, self._replay_count)
