"""Windows into feature maps: one size for the batch, and a position for each image."""

from dataclasses import dataclass
from functools import cached_property

import tensorflow as tf


@dataclass(frozen=True, eq=False)
class Window:
    """A rectangle that lies inside its feature map. Pairs are (row, column), in cells."""

    origin: tf.Tensor  # [B, 2] int32
    size: tf.Tensor  # [2] int32; a tensor, so that one trace serves every size
    expected_size: tuple[int, int]  # an estimate of `size` for planning; results never depend on it
    map_size: tuple[int, int]  # height, width

    @staticmethod
    def create_clamped(
        origin: tf.Tensor,
        size: tf.Tensor,
        expected_size: tuple[int, ...],
        map_size: tuple[int, ...],
    ) -> Window:
        """Create a window shifted into the map, keeping every cell of the map that it covered.

        Args:
            origin: [B, 2] int32, possibly outside the map.
            size: [2] int32, limited to `map_size`.
            expected_size: A static estimate of `size`.
            map_size: The feature map's (height, width).
        """
        size = tf.minimum(size, map_size)
        origin = tf.clip_by_value(origin, 0, map_size - size)
        rows, columns = (min(pair) for pair in zip(expected_size, map_size, strict=True))
        return Window(origin, size, (rows, columns), (map_size[0], map_size[1]))

    @property
    def expected_area_fraction(self) -> float:
        return self.expected_size[0] * self.expected_size[1] / (self.map_size[0] * self.map_size[1])

    def compute_affected_window(self, radius: int, stride: int) -> Window:
        """Return the output cells that read this window; cell o reads stride * o +- radius."""
        radius = max(radius, stride - 1)  # so that the result, scaled back, contains this window
        margin = 2 * radius + stride - 1
        return Window.create_clamped(
            (self.origin + (stride - 1 - radius)) // stride,
            (self.size + margin) // stride,
            tuple((side + margin) // stride for side in self.expected_size),
            tuple(side // stride for side in self.map_size),
        )

    def scale(self, factor: int) -> Window:
        """Return this window in a map that is upsampled by `factor`."""
        if factor == 1:
            return self
        (rows, columns), (height, width) = self.expected_size, self.map_size
        expected_size, map_size = (
            (rows * factor, columns * factor),
            (height * factor, width * factor),
        )
        return Window(self.origin * factor, self.size * factor, expected_size, map_size)

    def merge(self, other: Window) -> Window:
        """Return the smallest window that contains this one and `other`."""
        if other is self:
            return self
        origin = tf.minimum(self.origin, other.origin)
        end = tf.maximum(self.origin + self.size, other.origin + other.size)
        expected_size = tuple(map(max, self.expected_size, other.expected_size, strict=True))
        return Window.create_clamped(
            origin, tf.reduce_max(end - origin, 0), expected_size, self.map_size
        )

    @cached_property
    def indices(self) -> tf.Tensor:
        """[B, h, w, 3]: the batch index, row and column of each cell."""
        batch_indices = tf.range(tf.shape(self.origin)[0])[:, None, None, None] * [1, 0, 0]
        rows = tf.range(self.size[0])[:, None, None] * [0, 1, 0]
        columns = tf.range(self.size[1])[:, None] * [0, 0, 1]
        return batch_indices + self._origin_indices + rows + columns

    @cached_property
    def _origin_indices(self) -> tf.Tensor:
        return tf.pad(self.origin, [[0, 0], [1, 0]])[:, None, None]

    def compute_relative_indices(self, outer_window: Window | None) -> tf.Tensor:
        """Return `indices` relative to the origin of `outer_window`."""
        return self.indices if outer_window is None else self.indices - outer_window._origin_indices


def crop_window(feature_map: tf.Tensor, window: Window | None) -> tf.Tensor:
    """Gather [B, h, w, C] from a map [B, H, W, C]. A window of `None` is the full map."""
    return feature_map if window is None else tf.gather_nd(feature_map, window.indices)


@dataclass(frozen=True)
class WindowedTensor:
    """A feature map that changes only inside `window`, and equals `base` elsewhere."""

    base: tf.Tensor  # [B, H, W, C]
    window: Window | None = None


class WindowScatter:
    """Extends a window's values to `outer_window`, which contains it, with the base values."""

    def __init__(self, windowed_tensor: WindowedTensor, outer_window: Window | None) -> None:
        self._indices = None
        if windowed_tensor.window is not None and windowed_tensor.window is not outer_window:
            self._indices = windowed_tensor.window.compute_relative_indices(outer_window)
            self._background = crop_window(windowed_tensor.base, outer_window)

    def __call__(self, window_values: tf.Tensor) -> tf.Tensor:
        if self._indices is None:
            return window_values
        return tf.tensor_scatter_nd_update(self._background, self._indices, window_values)
