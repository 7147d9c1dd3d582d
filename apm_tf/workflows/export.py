"""`export`."""

from pathlib import Path
from typing import cast

from advdet.data.preprocessing import ResizeMode
from advdet.detectors.base import check_image_size
from advdet.errors import UserError
from advdet.runs.directory import lock_run_directory
from advdet.runs.manifest import RunManifest
from apm_tf.config import ExportConfig
from apm_tf.defenses.registry import load_defense
from apm_tf.deployment.exporter import check_exportable, export_defense, export_pipeline
from apm_tf.detectors.handle import DetectorHandle
from apm_tf.threat_model import ThreatModel
from apm_tf.workflows.inputs import keep_stored_resize_mode

DEFAULT_IMAGE_SIZE = (320, 320)  # what `pretrained` was trained at


def export_models(config: ExportConfig) -> Path:
    """Write the defense alone and, given a detector, the whole pipeline.

    Returns:
        The output directory.

    Raises:
        UserError: The defense or the detector cannot be exported, or `static_shapes` is set
            without a detector.
    """
    if config.static_shapes and not config.detector:
        raise UserError("--static_shapes applies to pipeline.onnx; add --detector, or drop it.")
    config = keep_stored_resize_mode(config)
    output_directory, handle = config.output_directory, load_defense(config.defense)
    model = None
    if config.detector:
        detector = DetectorHandle.from_config(config)
        model, resize_mode, defense_fingerprint = handle.attach(detector, ThreatModel())
        size, fingerprint = model.image_size, f"{detector.fingerprint},{defense_fingerprint}"
    else:
        height, width = handle.training_record.get("image_size", DEFAULT_IMAGE_SIZE)
        size = (config.image_size, config.image_size) if config.image_size else (height, width)
        check_image_size(size, 1)
        trained_mode = handle.training_record.get("resize", "letterbox")
        resize_mode = cast("ResizeMode", config.resize or trained_mode)
        fingerprint = str(handle.compute_fingerprint(size))
    if config.static_shapes and handle.view_defense:
        raise UserError(
            f"--static_shapes omits NMS and the merge, on which the certificate of {handle.name} "
            "rests; drop the flag."
        )
    check_exportable(handle.defense, model)
    manifest = RunManifest.from_config(config, {"weights": fingerprint, "resize_mode": resize_mode})
    with lock_run_directory(output_directory, manifest):
        if handle.defense:
            export_defense(handle.defense, size, resize_mode, output_directory)
        if model:
            export_pipeline(
                model,
                resize_mode,
                config.min_score,
                output_directory,
                static_shapes=bool(config.static_shapes),
            )
    return output_directory
