"""Any ONNX detector as a white box, given a function that decodes its raw outputs."""

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

import tensorflow as tf

from advdet.adapters.loading import compute_function_fingerprint
from advdet.data.preprocessing import ResizeMode
from advdet.errors import UserError
from advdet.nn.onnx.graph import OnnxGraph
from advdet.nn.onnx.model_io import read_model, write_model
from advdet.nn.onnx.network import OnnxNetwork
from apm_tf.detectors.adapters import TensorFlowDetector

type PreprocessFn = Callable[[tf.Tensor], tf.Tensor]


class OnnxDetector(TensorFlowDetector):
    """An ONNX file, converted to differentiable TensorFlow.

    Args:
        path: The ONNX file, or a network that is already converted.
        decode: Maps the outputs, one argument each, to boxes [B, N, 4] as left, top, right and
            bottom in pixels, and scores [B, N, K] in [0, 1], in TensorFlow operations. An output
            of shape [1, ...] in the file has the shape [B, ...].
        class_names: The K class names, in the order of the scores.
        image_size: The input's side length, or (H, W). Required if the file's is dynamic.
        size_multiple: Set it if the file and `decode` accept any multiples of it as H and W.
        preprocess: Maps RGB images [B, H, W, 3] in [0, 1] to the range and channel order of the
            graph's input, still as [B, H, W, 3]. By default they are unchanged.
        outputs: The names of the tensors that `decode` takes, by default the file's outputs. For
            a graph that ends in top-k or NMS, name the tensors before it.
        name: Identifies the detector in results.
        resize: The preprocessing that it was trained with: "letterbox" or "stretch".

    Attributes:
        network: A Keras model, whose `weights_by_name` has the variables by their ONNX names.

    Raises:
        UserError: The file is invalid or has an unsupported operator, or an argument is invalid.
    """

    def __init__(
        self,
        path: str | PathLike[str] | OnnxNetwork,
        decode: Callable[..., Any],
        class_names: Sequence[str],
        image_size: int | tuple[int, int] | None = None,
        size_multiple: int | None = None,
        *,
        preprocess: PreprocessFn | None = None,
        outputs: Sequence[str] | None = None,
        name: str | None = None,
        resize: ResizeMode = "letterbox",
    ) -> None:
        network = path if isinstance(path, OnnxNetwork) else _read_network(Path(path), outputs)
        preprocess_fn: PreprocessFn = preprocess or tf.identity
        self.network, self._decode_fn, self._preprocess_fn = network, decode, preprocess_fn
        source, (height, width) = network.graph.source, network.input_size
        if image_size is None and not (height and width):
            raise UserError(f"{source} has a dynamic input size; pass image_size.")
        if size_multiple and (height or width):
            raise UserError(f"{source} has a fixed input size; drop size_multiple={size_multiple}.")
        super().__init__(
            lambda images: decode(*network.call(preprocess_fn(images))),
            class_names,
            image_size or (height or 0, width or 0),
            size_multiple,
            name=name,
            resize=resize,
        )
        if self.image_size != (height or self.image_size[0], width or self.image_size[1]):
            raise UserError(
                f"{source} has the fixed input size {width} x {height}, and the image size is "
                f"{image_size}; omit it, or export the model at that size or with dynamic axes."
            )
        network.get_plan(self.image_size)

    def resize_input(self, image_size: tuple[int, int]) -> Self:
        """Return a copy for another (height, width). A fixed input pads smaller images."""
        height, width = self._fixed_size or image_size
        if image_size[0] > height or image_size[1] > width:
            raise UserError(
                f"{self.network.graph.source} has the fixed input size {width} x {height}, below "
                f"the required {image_size[1]} x {image_size[0]}; export it with dynamic axes."
            )
        return super().resize_input(image_size)

    def compute_fingerprint(self) -> str:
        """Return the network's fingerprint, and 8 hex digits over `preprocess` and `decode`."""
        image_size = self._fixed_size or self.image_size
        output_shapes = self.network.get_output_shapes(image_size)

        def run_user_functions(images: tf.Tensor) -> Any:
            outputs = (tf.zeros([tf.shape(images)[0], *shape]) for shape in output_shapes)
            return self._preprocess_fn(images), self._decode_fn(*outputs)

        values, structure = compute_function_fingerprint(run_user_functions, image_size).split(".")
        return (
            f"{self.network.compute_fingerprint()}.{int(values[:8], 16) ^ int(structure, 16):08x}"
        )

    def save_onnx(self, path: str | PathLike[str]) -> None:
        """Write the original file, including any top-k or NMS, with the current weights."""
        write_model(Path(path).expanduser(), self.network.to_model())


def _read_network(path: Path, output_names: Sequence[str] | None) -> OnnxNetwork:
    if isinstance(output_names, str):
        raise UserError(f"outputs must be a list of tensor names, received {output_names!r}.")
    graph = OnnxGraph.from_model(read_model(path.expanduser()), path)
    return OnnxNetwork(graph.extract_subgraph(output_names or graph.output_names)).freeze()
