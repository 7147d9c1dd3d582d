"""Views: copies of an image, each with one fixed rectangle set to gray."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from advdet.data.preprocessing import PAD_VALUE
from advdet.runtime.compilation import get_trace_options
from advdet.runtime.gradients import custom_gradient
from advdet.structures.boxes import Detections, RawPredictions, rasterize_boxes

MAX_VIEW_COUNT = 256
MAX_BATCHED_VIEWS = 4  # up to this many, a gradient stores their activations


def erase_rectangles(images: tf.Tensor, rectangles: tf.Tensor) -> tf.Tensor:
    """Set each of `rectangles` [R, 4], as xyxy, to gray in `images` [..., R or 1, H, W, 3]."""
    # A selection, so that no erased pixel can reach the result, not even by rounding.
    return tf.where(
        rasterize_boxes(rectangles[:, None], images.shape[-3:-1]), PAD_VALUE / 255, images
    )


@dataclass(frozen=True)
class ViewSet:
    """The erased rectangles, which do not depend on the image.

    Attributes:
        rectangles: One per view, as xyxy in fractions of the network input.

    Raises:
        ValueError: There is no rectangle or too many, or one is empty or outside the input.
    """

    rectangles: tuple[tuple[float, ...], ...]

    def __post_init__(self) -> None:
        corners = np.array(self.rectangles, float)
        if corners.shape[1:] != (4,) or not 0 < len(corners) <= MAX_VIEW_COUNT:
            raise ValueError(f"expected 1 to {MAX_VIEW_COUNT} rectangles of 4 numbers")
        low, high = corners[:, :2], corners[:, 2:]
        if not ((low >= 0) & (low < high) & (high <= 1)).all():
            raise ValueError("each rectangle must have an area, and lie in [0, 1]")

    def __len__(self) -> int:
        return len(self.rectangles)

    def to_pixels(self, image_size: tuple[int, int]) -> np.ndarray:
        """Return the rectangles [V, 4] as int32 xyxy, for an input of (height, width)."""
        return np.rint(np.array(self.rectangles) * (image_size[::-1] * 2)).astype(np.int32)


def find_covering_views(rectangles: np.ndarray, patch_boxes: np.ndarray) -> np.ndarray:
    """Return [V] bool: the views that erase every pixel of every patch.

    Args:
        rectangles: [V, 4] integer xyxy.
        patch_boxes: [P, 4] integer xyxy. A box without area is no patch.
    """
    boxes = patch_boxes[(patch_boxes[:, 2:] > patch_boxes[:, :2]).all(1)]
    outer = rectangles[:, None]
    return ((outer[..., :2] <= boxes[:, :2]) & (outer[..., 2:] >= boxes[:, 2:])).all((1, 2))


def detect_in_views(
    detect: Callable[[tf.Tensor], Detections], images: tf.Tensor, rectangles: np.ndarray
) -> Detections:
    """Apply `detect` to each view of `images` [B, H, W, 3], and return [B, V, D] detections."""
    if get_trace_options().embed_weights:  # other runtimes are faster on a batch than on a loop
        return Detections(*_batch_views(detect, images, rectangles))
    dtypes = Detections(tf.float32, tf.int32, tf.float32)
    if get_trace_options().on_accelerator:
        return Detections(*_map_views(detect, images, rectangles, dtypes))

    def detect_image(image: tf.Tensor) -> Detections:
        return Detections(*(x[0] for x in _map_views(detect, image[None], rectangles, dtypes)))

    # One image's feature maps stay in a CPU's cache.
    return tf.map_fn(detect_image, images, fn_output_signature=dtypes, parallel_iterations=1)


def predict_in_views(
    predict: Callable[[tf.Tensor], RawPredictions], images: tf.Tensor, rectangles: np.ndarray
) -> RawPredictions:
    """Apply `predict` to each view, and return [B, V N] predictions, ordered by view.

    `predict` may receive several views of each image in one batch, ordered by image. With more than
    `MAX_BATCHED_VIEWS`, the gradient with respect to `images` recomputes one view at a time, so
    that memory does not grow with V, and skips views that the loss does not read. There is then no
    gradient with respect to weights.
    """
    if rectangles.shape[0] <= MAX_BATCHED_VIEWS:
        return RawPredictions(*map(merge_view_axis, _batch_views(predict, images, rectangles)))

    @custom_gradient
    def predict_all(images: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Any]]:
        def compute_gradient(*upstream: tf.Tensor, variables: Any = None) -> Any:
            def add_view_gradient(
                index: tf.Tensor, total: tf.Tensor
            ) -> tuple[tf.Tensor, tf.Tensor]:
                weights = [tf.gather(tf.convert_to_tensor(u), index, axis=1) for u in upstream]

                def backpropagate() -> tf.Tensor:
                    with tf.GradientTape(watch_accessed_variables=False) as tape:
                        tape.watch(images)
                        outputs = predict(
                            erase_rectangles(images, tf.gather(rectangles, index)[None])
                        )
                    return total + tape.gradient(list(outputs), images, weights)

                is_used = tf.reduce_any([tf.reduce_any(weight != 0) for weight in weights])
                return index + 1, tf.cond(is_used, backpropagate, lambda: total)

            _, total = tf.while_loop(
                lambda index, _: index < rectangles.shape[0],
                add_view_gradient,
                (0, tf.zeros_like(images)),
                parallel_iterations=1,
            )
            return (total, [None] * len(variables)) if variables else total

        dtypes = RawPredictions(tf.float32, tf.float32)
        return _map_views(predict, tf.stop_gradient(images), rectangles, dtypes), compute_gradient

    return RawPredictions(*map(merge_view_axis, predict_all(images)))


def merge_view_axis(tensor: tf.Tensor) -> tf.Tensor:
    """Reshape [B, V, N, ...] to [B, V N, ...]."""
    sizes = _list_sizes(tensor)
    return tf.reshape(tensor, [sizes[0], sizes[1] * sizes[2], *sizes[3:]])


def _batch_views(
    function: Callable[[tf.Tensor], Any], images: tf.Tensor, rectangles: np.ndarray
) -> list[tf.Tensor]:
    """Return each output of `function` as [B, V, ...], computing all views in one batch."""
    views = erase_rectangles(images[:, None], tf.convert_to_tensor(rectangles))
    outputs = function(tf.reshape(views, [-1, *images.shape[1:]]))
    return [tf.reshape(x, [-1, rectangles.shape[0], *_list_sizes(x)[1:]]) for x in outputs]


def _list_sizes(tensor: tf.Tensor) -> list[int | tf.Tensor]:
    return [size or tf.shape(tensor)[axis] for axis, size in enumerate(tensor.shape)]


def _map_views(
    function: Callable[[tf.Tensor], Any], images: tf.Tensor, rectangles: np.ndarray, dtypes: Any
) -> list[tf.Tensor]:
    """Return each output of `function` as [B, V, ...], computing one view at a time."""
    outputs = tf.map_fn(
        lambda rectangle: function(erase_rectangles(images, rectangle[None])),
        tf.convert_to_tensor(rectangles),
        fn_output_signature=dtypes,
        parallel_iterations=1,
    )
    return [tf.experimental.numpy.swapaxes(output, 0, 1) for output in outputs]
