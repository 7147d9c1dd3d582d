"""Conversion of a serving function to SavedModel, LiteRT and ONNX files."""

import tempfile
from pathlib import Path
from typing import Any

import tensorflow as tf

from advdet.errors import UserError
from advdet.runtime.compilation import TraceOptions, bind_trace_options
from advdet.utils.file_io import write_atomically
from apm_tf.deployment.serving_functions import INPUT_SPEC, ServingFn

ONNX_OPSET = 17
GRAPH_FILE = "saved_model.pb"


def trace_serving_function(function: ServingFn, input_spec: tf.TensorSpec = INPUT_SPEC) -> Any:
    """Return `function` as a `tf.function`, traced in float32 with constant network weights."""
    options = TraceOptions(on_accelerator=False, embed_weights=True)
    traced = tf.function(bind_trace_options(function, options), [input_spec], autograph=False)
    traced.get_concrete_function()
    return traced


def write_saved_model(traced_function: Any, directory: Path) -> None:
    """Write a SavedModel whose `serve` attribute and default signature are `traced_function`.

    Only the SavedModel's own files are replaced. Other files in `directory` are kept.

    Raises:
        UserError: The function captures a resource other than a variable.
    """
    module = tf.Module()
    module.captured_variables = list(traced_function.get_concrete_function().variables)
    module.serve = traced_function
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=directory.parent) as temporary:
        try:
            tf.saved_model.save(module, temporary, traced_function)
        except AssertionError as error:  # how TensorFlow reports an untracked resource
            raise UserError(
                f"Cannot write {directory}: the detector uses a TensorFlow resource that is not a "
                "variable, such as a lookup table. Omit --detector to export the defense alone."
            ) from error
        paths = [path for path in Path(temporary).rglob("*") if path.is_file()]
        # The graph comes last, so an interrupted first export cannot be loaded.
        for path in sorted(paths, key=lambda path: path.name == GRAPH_FILE):
            destination = directory / path.relative_to(temporary)
            destination.parent.mkdir(parents=True, exist_ok=True)
            path.replace(destination)


def write_litert(saved_model_directory: Path, path: Path) -> None:
    """Convert a SavedModel to LiteRT. Converting a concrete function instead silently gives NaN.

    Raises:
        UserError: LiteRT has no built-in kernel for an operation of the SavedModel.
    """
    try:
        flatbuffer = tf.lite.TFLiteConverter.from_saved_model(str(saved_model_directory)).convert()
    except Exception as error:  # the converter's exception class is not public
        raise UserError(
            f"Cannot write {path}: LiteRT lacks an operation of this detector. "
            f"Use the SavedModel {saved_model_directory}, or export the defense alone."
        ) from error
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(flatbuffer)


def write_onnx(
    traced_function: Any, path: Path, axis_names: dict[str, tuple[str, ...]] | None = None
) -> None:
    """Convert the result of `trace_serving_function` to ONNX.

    Args:
        traced_function: If its input has a static shape, the file is simplified for OpenCV.
        path: The file to write.
        axis_names: Names for the leading axes of inputs and outputs, by tensor name.

    Raises:
        UserError: An operation of the function has no conversion to ONNX.
    """
    import tf2onnx  # slow to import, as is onnx

    from apm_tf.deployment import onnx_rewriting

    (input_spec,) = traced_function.input_signature
    model, _ = tf2onnx.convert.from_function(traced_function, [input_spec], ONNX_OPSET)
    if operators := onnx_rewriting.find_unconverted_operators(model.graph, ONNX_OPSET):
        raise UserError(
            f"Cannot write {path}: the detector uses {', '.join(sorted(operators))}, which tf2onnx "
            "cannot convert. Use the SavedModel, or export the defense alone."
        )
    if input_spec.shape.is_fully_defined():
        onnx_rewriting.simplify_static_model(model)
    onnx_rewriting.name_dynamic_axes(model, axis_names or {})
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())
