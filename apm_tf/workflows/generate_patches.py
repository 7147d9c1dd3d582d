"""An attack whose images stay in memory."""

from dataclasses import dataclass

import numpy as np

from advdet.data.batching import iterate_batches
from advdet.data.registry import TEST_SPLITS
from advdet.evaluation.pseudo_labels import add_pseudo_labels
from advdet.runtime.compilation import TraceOptions, select_compute_dtype
from advdet.structures.image_detections import Found
from advdet.workflows.data_selection import load_split, remap_to_detector
from apm_tf.attacks.base import PatchedBatch
from apm_tf.config import AttackConfig
from apm_tf.detectors.handle import DetectorHandle
from apm_tf.threat_model import ThreatModel
from apm_tf.workflows.case_builder import EvaluationCaseBuilder


@dataclass(frozen=True)
class PatchResult:
    """One entry per image in each list.

    Images are at the network's resolution, without padding, since a patch does not survive
    resampling. Boxes are in their pixels.

    Attributes:
        images: The attacked images, uint8 [h, w, 3].
        clean_images: The same images without the patches.
        patch_masks: Bool [h, w]: the pixels that the attack could change.
        detections_before: On the clean images.
        detections_after: On the attacked images.
    """

    images: list[np.ndarray]
    clean_images: list[np.ndarray]
    patch_masks: list[np.ndarray]
    detections_before: list[Found]
    detections_after: list[Found]


def generate_patched_images(
    config: AttackConfig, detector: DetectorHandle, min_score: float
) -> PatchResult:
    """Run `config.attack` on the current device, and write no file.

    Args:
        config: Its `detector` is ignored.
        detector: The attacked detector.
        min_score: The lowest score of a returned detection.
    """
    threat_model, class_names = ThreatModel.from_config(config), detector.class_names
    builder = EvaluationCaseBuilder(
        detector, threat_model, [config.defense], [config.attack], config.seed
    )
    builder.compute_fingerprints()  # validates a custom attack
    dataset = load_split(config.data, config.split, TEST_SPLITS, class_names, config.images)
    dataset = remap_to_detector(dataset.take(config.limit), class_names)
    dataset = add_pseudo_labels(dataset, detector.model)
    options = TraceOptions(
        compute_dtype=select_compute_dtype(config.precision),
        allow_xla=not (builder.has_user_function or detector.runs_user_code),
    )
    (case,) = builder.build_cases(
        dataset, {}, use_local_inference=config.patch_local, trace_options=options
    )
    result = PatchResult([], [], [], [], [])
    for batch, _ in iterate_batches(case.load_batch, range(len(dataset)), config.batch_size):
        attacked = case.attack.perturb(batch).inputs
        for inputs, images, detections in (
            (attacked, result.images, result.detections_after),
            (
                PatchedBatch(batch, attacked.patch_mask),
                result.clean_images,
                result.detections_before,
            ),
        ):
            prediction = case.predictor.predict(inputs)
            for row, region in enumerate(batch.valid_region):
                image = _crop_region(prediction.get_input_image(row), region)
                images.append(np.rint(image * 255).astype(np.uint8))
                size = image.shape[1], image.shape[0]
                detections.append(
                    Found.from_detections(
                        prediction.detections, region, size, class_names, min_score, row
                    )
                )
        result.patch_masks.extend(
            map(_crop_region, attacked.patch_mask[..., 0], batch.valid_region, strict=True)
        )
    return result


def _crop_region(array: np.ndarray, region: np.ndarray) -> np.ndarray:
    left, top, right, bottom = region
    return array[top:bottom, left:right]
