"""Random search (Andriushchenko et al., 2020), which is unaffected by gradient masking."""

from collections.abc import Callable

import tensorflow as tf

from advdet.attacks.pgd import OptimizationResult
from advdet.utils.stateless_random import fold_in, sample_uniform

# The side of a proposed square decays geometrically. Both are fractions of sqrt(patch area).
INITIAL_SIDE_FRACTION, FINAL_SIDE_FRACTION = 0.6, 0.08


def minimize_with_random_search(
    loss_fn: Callable[[tf.Tensor], tf.Tensor],
    initial_images: tf.Tensor,
    patch_mask: tf.Tensor,
    random_keys: tf.Tensor,
    query_count: int | tf.Tensor,
) -> OptimizationResult:
    """Minimize a per-image loss by proposing squares of saturated colors.

    Args:
        loss_fn: Maps images [B, H, W, 3] to losses [B].
        initial_images: [B, H, W, 3] in [0, 1].
        patch_mask: [B, H, W, 1] bool, the pixels that may change.
        random_keys: [B, 2].
        query_count: The number of proposals. Each is accepted if it lowers the loss.

    Returns:
        The images with the lowest loss, that loss [B], and whether no proposal was accepted [B].
    """
    batch_size, height, width, _ = tf.unstack(tf.shape(initial_images), 4)
    cumulative_mask = tf.cumsum(tf.reshape(tf.cast(patch_mask, tf.float32), [batch_size, -1]), 1)
    patch_area = cumulative_mask[:, -1:]
    image_shape = initial_images.shape
    result_shapes = OptimizationResult(image_shape, image_shape[:1], image_shape[:1])

    def ensure_shapes(result: OptimizationResult) -> OptimizationResult:
        return tf.nest.map_structure(tf.ensure_shape, result, result_shapes)

    def run_query(
        query_index: tf.Tensor, best: OptimizationResult
    ) -> tuple[tf.Tensor, OptimizationResult]:
        samples = sample_uniform(fold_in(random_keys, query_index), [4])
        position, color = tf.split(samples, [1, 3], 1)
        # [B, 1]: the flat index of a pixel in the patch.
        center = tf.searchsorted(cumulative_mask, position * patch_area)
        progress = tf.cast(query_index / query_count, tf.float32)
        decay = (FINAL_SIDE_FRACTION / INITIAL_SIDE_FRACTION) ** progress
        radius = tf.cast(tf.sqrt(patch_area) * INITIAL_SIDE_FRACTION * decay / 2, tf.int32)
        row_mask = tf.abs(tf.range(height) - center // width) <= radius
        column_mask = tf.abs(tf.range(width) - center % width) <= radius
        square_mask = patch_mask & row_mask[:, :, None, None] & column_mask[:, None, :, None]
        proposal = tf.where(square_mask, tf.round(color)[:, None, None], best.parameters)
        loss = loss_fn(tf.ensure_shape(proposal, image_shape))
        return query_index + 1, ensure_shapes(best.keep_lower_loss(proposal, loss))

    initial_result = OptimizationResult(
        initial_images, loss_fn(initial_images), tf.fill([batch_size], True)
    )
    _, result = tf.while_loop(
        lambda query_index, _: query_index < query_count,
        run_query,
        (0, ensure_shapes(initial_result)),
        (tf.TensorShape([]), result_shapes),
        parallel_iterations=1,
    )
    return result
