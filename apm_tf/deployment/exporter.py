"""Export of a defense, or of a defended detector, to files that run without advdet."""

from pathlib import Path
from typing import Any

from advdet.adapters.loading import calls_python
from advdet.certification.objectseeker import ObjectSeeker
from advdet.data.preprocessing import ResizeMode
from advdet.errors import UserError
from advdet.utils import console
from advdet.utils.file_io import write_text
from apm_tf.defenses.base import Defense
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.defenses.hard_mask import HardMaskDefense
from apm_tf.defenses.masknet import SoftMaskDefense
from apm_tf.deployment import converters, serving_functions
from apm_tf.detectors.adapters import DetectorAdapter, NumPyDetector, TorchDetector

DEFENSE_NAME = "masknet"
PIPELINE_NAME = "pipeline"
CLASSES_FILE = "classes.txt"
_DEFENSE_HINT = "Set --defense to pretrained, or to the directory of a hardened or paper run."


def check_exportable(defense: Defense | None, defended_detector: DefendedDetector | None) -> None:
    """Check that the exported files would run in a new process. Nothing is written.

    Args:
        defense: The defense to export, if any.
        defended_detector: The pipeline to export, if any.

    Raises:
        UserError: Both are None, `defense` is not a soft or hard mask, or the detector calls
            Python.
    """
    if defense is None and defended_detector is None:
        raise UserError(f"There is no mask to export, and no --detector. {_DEFENSE_HINT}")
    # Subclasses are excluded: SAC needs the true patch sizes.
    if defense is not None and type(defense) not in (SoftMaskDefense, HardMaskDefense):
        raise UserError(
            f"A defense of type {type(defense).__name__} cannot be exported. {_DEFENSE_HINT}"
        )
    if defended_detector and isinstance(defended_detector.detector, ObjectSeeker):
        raise UserError("objectseeker cannot be exported; certified can.")
    if defended_detector is None or not isinstance(defended_detector.detector, DetectorAdapter):
        return
    detector = defended_detector.detector
    if isinstance(detector, NumPyDetector | TorchDetector):
        raise UserError(
            f"A {type(detector).__name__} cannot be exported. Omit --detector to export the "
            "defense alone."
        )
    function = serving_functions.build_pipeline_function(
        DefendedDetector(None, detector), min_score=0.5
    )
    if calls_python(converters.trace_serving_function(function).get_concrete_function()):
        raise UserError(
            "The detector cannot be exported: it calls Python (tf.py_function or "
            "tf.numpy_function), which no file can store. Use only TensorFlow operations, or omit "
            "--detector to export the defense alone."
        )


def export_defense(
    defense: Defense, image_size: tuple[int, int], resize_mode: ResizeMode, output_directory: Path
) -> None:
    """Write `masknet/`, `masknet.tflite` and `masknet.onnx`, and print their paths.

    Args:
        defense: A `SoftMaskDefense` or a `HardMaskDefense`.
        image_size: The height and width at which the files' result equals that of `defense`.
        resize_mode: How an image is fitted to `image_size`.
        output_directory: Created if needed. Files with other names are kept.

    Raises:
        UserError: `defense` has another type.
    """
    check_exportable(defense, None)
    assert isinstance(defense, SoftMaskDefense | HardMaskDefense)
    function = serving_functions.build_defense_function(defense, image_size, resize_mode)
    traced_function = converters.trace_serving_function(function)
    _write_saved_model(traced_function, output_directory / DEFENSE_NAME)
    _write_litert(output_directory / DEFENSE_NAME)
    _write_onnx(traced_function, output_directory / f"{DEFENSE_NAME}.onnx")


def export_pipeline(
    defended_detector: DefendedDetector,
    resize_mode: ResizeMode,
    min_score: float,
    output_directory: Path,
    *,
    static_shapes: bool = False,
) -> None:
    """Write `classes.txt`, `pipeline/`, `pipeline.tflite` and `pipeline.onnx`, and print paths.

    Args:
        defended_detector: The detector and its defense, if any.
        resize_mode: How an image is fitted to the detector's input.
        min_score: The files return detections with at least this score, in 0..1.
        output_directory: Created if needed. Files with other names are kept.
        static_shapes: As for `export_onnx_pipeline`.

    Raises:
        UserError: `check_exportable` fails, or a format cannot represent the detector. A failure
            of LiteRT or ONNX does not prevent the other file.
    """
    check_exportable(defended_detector.defense, defended_detector)
    function = serving_functions.build_pipeline_function(defended_detector, min_score, resize_mode)
    traced_function = converters.trace_serving_function(function)
    class_lines = "".join(f"{name}\n" for name in defended_detector.class_names)
    write_text(output_directory / CLASSES_FILE, class_lines)
    _write_saved_model(traced_function, output_directory / PIPELINE_NAME)
    errors = []
    try:
        _write_litert(output_directory / PIPELINE_NAME)
    except UserError as error:
        errors.append(str(error))
    try:
        onnx_path = output_directory / f"{PIPELINE_NAME}.onnx"
        export_onnx_pipeline(
            defended_detector, resize_mode, min_score, onnx_path, static_shapes=static_shapes
        )
    except UserError as error:
        errors.append(str(error))
    if errors:
        raise UserError(" ".join(errors))


def export_onnx_pipeline(
    defended_detector: DefendedDetector,
    resize_mode: ResizeMode,
    min_score: float,
    path: Path,
    *,
    static_shapes: bool = False,
) -> None:
    """Write the defense and the detector as one ONNX file, and print its path.

    Args:
        defended_detector: A pipeline that passes `check_exportable`.
        resize_mode: How an image is fitted to the detector's input.
        min_score: The file returns detections with at least this score, in 0..1.
        path: The file to write.
        static_shapes: Take one image at the detector's input size, and omit resizing and NMS.
            `resize_mode` and `min_score` then have no effect.

    Raises:
        UserError: An operation of the detector has no conversion to ONNX.
    """
    if static_shapes:
        function = serving_functions.build_static_pipeline_function(defended_detector)
        input_spec = serving_functions.build_static_input_spec(defended_detector.image_size)
        _write_onnx(converters.trace_serving_function(function, input_spec), path)
    else:
        function = serving_functions.build_batch_pipeline_function(
            defended_detector, min_score, resize_mode
        )
        traced = converters.trace_serving_function(function, serving_functions.BATCH_INPUT_SPEC)
        _write_onnx(traced, path, serving_functions.BATCH_AXIS_NAMES)


def _write_saved_model(traced_function: Any, directory: Path) -> None:
    with console.suppress_native_stderr():
        converters.write_saved_model(traced_function, directory)
    console.print_result(f"SavedModel: {directory}")


def _write_litert(saved_model_directory: Path) -> None:
    """Write the LiteRT file beside the SavedModel, under the same name."""
    path = saved_model_directory.with_suffix(".tflite")
    with console.suppress_native_stderr():
        converters.write_litert(saved_model_directory, path)
    console.print_result(f"LiteRT: {path}")


def _write_onnx(
    traced_function: Any, path: Path, axis_names: dict[str, tuple[str, ...]] | None = None
) -> None:
    with console.suppress_native_stderr():
        converters.write_onnx(traced_function, path, axis_names)
    console.print_result(f"ONNX: {path}")
