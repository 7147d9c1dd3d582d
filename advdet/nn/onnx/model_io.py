"""Reading and writing ONNX files. Reading runs no code, and stays in the file's directory."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from advdet.errors import UserError, wrap_parse_errors
from advdet.utils.file_io import check_file_size, write_atomically

MAX_FILE_BYTES = 2**31 - 1  # protobuf's limit for one message
MAX_NODE_COUNT = 20_000  # YOLO26n has 384 nodes
MAX_STORED_ELEMENTS = 500_000_000  # as float32, they fit in `MAX_FILE_BYTES`


def read_model(path: Path) -> onnx.ModelProto:
    """Read an ONNX file, and inline its external data.

    Raises:
        UserError: The file is missing, corrupt or oversized, or it refers to external data
            outside its directory.
    """
    with wrap_parse_errors(path, "an ONNX file"):
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise ValueError("it is not a regular file")
        model = _parse_model(check_file_size(path, MAX_FILE_BYTES).read_bytes(), path)
        for tensor in _list_external_tensors(model):
            _inline_external_data(tensor, path)
    return model


def deserialize_model(content: bytes, source: Path) -> onnx.ModelProto:
    """Parse a serialized model that has no external data. Errors name `source`."""
    with wrap_parse_errors(source, "an ONNX model"):
        model = _parse_model(content, source)
        if _list_external_tensors(model):
            raise ValueError("it refers to external data")
    return model


def _parse_model(content: bytes, source: Path) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError as error:
        raise ValueError("it is truncated, corrupt or in another format") from error
    if not (model.graph.node and model.graph.output):
        raise ValueError("it has no graph")
    if (node_count := len(model.graph.node)) > MAX_NODE_COUNT:
        raise UserError(f"{source} has {node_count:,} nodes, and the limit is {MAX_NODE_COUNT:,}.")
    shapes = [tensor.dims for tensor in _iterate_tensors(model)]
    if any(side < 0 for shape in shapes for side in shape):
        raise ValueError("a tensor has a negative dimension")
    if (element_count := sum(map(math.prod, shapes))) > MAX_STORED_ELEMENTS:
        raise UserError(
            f"{source} declares {element_count:,} weights, and the limit is "
            f"{MAX_STORED_ELEMENTS:,}."
        )
    return model


def _iterate_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield the tensors of the main graph. Subgraphs are never read."""
    yield from model.graph.initializer
    for node in model.graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def _list_external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [t for t in _iterate_tensors(model) if t.data_location == onnx.TensorProto.EXTERNAL]


def _inline_external_data(tensor: onnx.TensorProto, model_path: Path) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    directory = model_path.parent.resolve()
    data_path = (directory / entries["location"]).resolve()  # which follows symbolic links
    if not data_path.is_relative_to(directory):
        raise UserError(
            f"{model_path} refers to the external data {entries['location']!r}, outside its "
            "directory; export it with the data beside it."
        )
    if not data_path.is_file():
        raise UserError(
            f"{model_path} needs its external data {entries['location']!r}; copy that file to "
            f"{directory}."
        )
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    byte_count = math.prod(tensor.dims) * dtype.itemsize
    with data_path.open("rb") as file:
        file.seek(int(entries.get("offset", 0)))
        tensor.raw_data = file.read(byte_count)
    if len(tensor.raw_data) != byte_count:
        raise ValueError(f"its external data {entries['location']!r} is truncated")
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def replace_initializers(
    model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]
) -> onnx.ModelProto:
    """Return a copy of `model` whose initializers have `arrays`' values, in their own dtypes."""
    updated = onnx.ModelProto()
    updated.CopyFrom(model)
    for tensor in updated.graph.initializer:
        if tensor.name in arrays:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            array = arrays[tensor.name].astype(dtype)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    return updated


def write_model(path: Path, model: onnx.ModelProto) -> None:
    """Atomically write `model` as one file."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())
