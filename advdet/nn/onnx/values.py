"""The values that flow through an ONNX graph.

A graph is evaluated as its file defines it for one image, so every ONNX shape is static. The batch
is an additional leading axis that no operator sees, which makes any graph correct at any batch
size, whatever its `Reshape` constants assume.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

MAX_TENSOR_ELEMENTS = 2**28  # per image: 1 GiB of float32


class UnsupportedNodeError(Exception):
    """A valid node that cannot be converted. The message is a noun phrase for the feature."""


@dataclass(frozen=True, eq=False)
class OnnxValue:
    """An ONNX tensor, for each image of a batch.

    Attributes:
        data: One of three representations. A constant is a NumPy array of `shape`. A feature map
            with the `shape` (N, C, H, W) may be a tensor [B * N, H, W, C], in the compute dtype.
            Anything else is a tensor [B, *shape], where B is 1 if it is the same for all images.
        shape: The ONNX shape.
        is_channels_last: `data` has the second representation.
    """

    data: Any
    shape: tuple[int, ...]
    is_channels_last: bool = False

    @staticmethod
    def from_array(array: np.ndarray) -> OnnxValue:
        """Wrap a constant."""
        return OnnxValue(array, array.shape)

    @staticmethod
    def from_tensor(tensor: tf.Tensor) -> OnnxValue:
        """Wrap a tensor [B, *shape]."""
        return OnnxValue(tensor, tuple(tensor.shape[1:]))

    @staticmethod
    def from_channels_last(tensor: tf.Tensor, map_count: int = 1) -> OnnxValue:
        """Wrap a tensor [B * `map_count`, H, W, C]."""
        _, height, width, channels = tensor.shape
        return OnnxValue(tensor, (map_count, channels, height, width), True)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.data, np.ndarray)

    def to_list(self) -> list[Any]:
        """Return the elements of a constant, such as a shape or axes."""
        if not self.is_constant:
            raise UnsupportedNodeError("a shape or parameter that depends on the image")
        return self.data.ravel().tolist()

    def to_tensor(self, rank: int = 0) -> tf.Tensor:
        """Return [B, *shape], with leading ones in `shape` up to `rank`. Floats are float32."""
        shape = (1,) * (rank - self.rank) + self.shape
        if self.is_constant:
            return tf.constant(self.data.reshape(1, *shape))
        if not self.is_channels_last:
            return self.data if shape == self.shape else reshape_examples(self.data, shape)
        return tf.reshape(tf.transpose(promote_float(self.data), [0, 3, 1, 2]), [-1, *shape])

    def to_channels_last(self) -> tf.Tensor:
        """Return [B * N, H, W, C], for a `shape` that broadcasts to (N, C, H, W)."""
        if self.is_channels_last:
            return self.data
        if self.rank > 4:
            raise UnsupportedNodeError(f"a feature map of rank {self.rank}")
        shape = (1,) * (4 - self.rank) + self.shape
        if self.is_constant:
            return tf.constant(self.data.reshape(shape).transpose(0, 2, 3, 1))
        return tf.transpose(tf.reshape(self.data, [-1, *shape[1:]]), [0, 2, 3, 1])

    def get_data_axis(self, axis: int) -> int:
        """Return the axis of `data` for an ONNX axis, which may be negative."""
        axis = normalize_axis(axis, self.rank)
        return (0, 3, 1, 2)[axis] if self.is_channels_last else axis + 1

    def prepare_for_axes(self, axes: Sequence[int] = ()) -> OnnxValue:
        """Return an equal value whose `data` is a tensor that has each of `axes` as an axis."""
        if self.is_channels_last and all(normalize_axis(axis, 4) for axis in axes):
            return self
        return OnnxValue.from_tensor(self.to_tensor())

    def replace_data(self, tensor: tf.Tensor) -> OnnxValue:
        """Wrap a tensor that has the representation of `data`."""
        if self.is_channels_last:
            return OnnxValue.from_channels_last(tensor, self.shape[0])
        return OnnxValue.from_tensor(tensor)


type Operator = Callable[..., OnnxValue | list[OnnxValue]]


def normalize_axis(axis: int, rank: int) -> int:
    """Map an axis in [-rank, rank) to [0, rank), or raise `IndexError`."""
    return range(rank)[axis]


def check_element_count(shape: Sequence[int]) -> None:
    """Raise `UnsupportedNodeError` if `shape` exceeds `MAX_TENSOR_ELEMENTS`."""
    if math.prod(max(side, 1) for side in shape) > MAX_TENSOR_ELEMENTS:
        raise UnsupportedNodeError(
            f"a tensor of shape {list(shape)}, over the limit of {MAX_TENSOR_ELEMENTS:,} elements"
        )


def promote_float(tensor: tf.Tensor) -> tf.Tensor:
    """Cast a floating-point tensor to float32, and return any other unchanged."""
    return tf.cast(tensor, tf.float32) if tensor.dtype.is_floating else tensor


def reshape_examples(tensor: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    """Reshape [B, ...] to [B, *shape]."""
    return tf.reshape(tensor, [tensor.shape[0] or -1, *shape])


def broadcast_batch(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Tile each tensor [1, ...] to the batch size of the others."""
    batched = next((tensor for tensor in tensors if tensor.shape[0] != 1), None)
    if batched is None:
        return list(tensors)

    def tile_batch(tensor: tf.Tensor) -> tf.Tensor:
        tiled = tf.tile(tensor, [tf.shape(batched)[0]] + [1] * (tensor.shape.rank - 1))
        return tf.ensure_shape(tiled, [None, *tensor.shape[1:]])

    return [tile_batch(tensor) if tensor.shape[0] == 1 else tensor for tensor in tensors]


def unify_dtypes(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Promote to float32 if the floating-point tensors differ in precision."""
    is_mixed = len({tensor.dtype for tensor in tensors if tensor.dtype.is_floating}) > 1
    return [promote_float(tensor) if is_mixed else tensor for tensor in tensors]
