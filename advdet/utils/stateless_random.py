"""Stateless random sampling. An image's samples depend on its key, not on its batch or device."""

import zlib
from collections.abc import Sequence

import tensorflow as tf


def hash_name(name: str) -> int:
    """Return a non-negative int32 hash of `name` that is the same in every process."""
    return zlib.crc32(name.encode()) >> 1


def fold_in(random_keys: tf.Tensor, stream_id: str | int | tf.Tensor) -> tf.Tensor:
    """Derive the keys of an independent random stream.

    Args:
        random_keys: [B, 2] int32.
        stream_id: A name or an integer. It is part of the seed, so changing it changes results.

    Returns:
        [B, 2] int32.
    """
    integer_id = hash_name(stream_id) if isinstance(stream_id, str) else stream_id
    base, stream = tf.unstack(random_keys, 2, -1)
    # The multiplication wraps around, and makes nested calls depend on their order.
    return tf.stack([base, tf.bitwise.bitwise_xor(stream * 1_000_003, integer_id)], -1)


def sample_uniform(random_keys: tf.Tensor, shape: Sequence[int | tf.Tensor]) -> tf.Tensor:
    """Sample [B, *shape] in [0, 1) from `random_keys` [B, 2].

    Increasing `shape[0]` appends samples and leaves the earlier ones unchanged.
    """
    static_shape = [size if isinstance(size, int) else None for size in shape]
    return tf.map_fn(
        lambda key: tf.random.stateless_uniform(shape, key),
        random_keys,
        fn_output_signature=tf.TensorSpec(static_shape),
    )


class PerImageRandom:
    """A random stream for each image. Every method call consumes one sample [B].

    Args:
        random_keys: [B, 2] int32.
        max_sample_count: The maximum number of calls.
    """

    def __init__(self, random_keys: tf.Tensor, max_sample_count: int = 32) -> None:
        samples = sample_uniform(random_keys, [max_sample_count])
        self._samples = iter(tf.unstack(samples, max_sample_count, 1))

    def sample_uniform(self, low: float = 0.0, high: float = 1.0) -> tf.Tensor:
        """Sample [B] uniformly from [low, high)."""
        return low + (high - low) * next(self._samples)

    def sample_log_uniform(self, low: float, high: float) -> tf.Tensor:
        """Sample [B] from [low, high), with a uniformly distributed logarithm."""
        return low * (high / low) ** self.sample_uniform()

    def sample_bernoulli(self, probability: float | tf.Tensor) -> tf.Tensor:
        """Sample [B] float32 that is 1 with `probability`, and otherwise 0."""
        return tf.cast(self.sample_uniform() < probability, tf.float32)

    def sample_choice(self, *options: tuple[float, tf.Tensor]) -> tf.Tensor:
        """Select each image's row from one of the (relative weight, tensor [B, ...]) options."""
        weights, tensors = zip(*options, strict=True)
        boundaries = tf.cumsum(tf.constant(weights, tf.float32))[:-1] / sum(weights)
        option_indices = tf.searchsorted(boundaries, self.sample_uniform())
        return tf.gather(tf.stack(tensors, 1), option_indices, batch_dims=1)
