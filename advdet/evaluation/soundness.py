"""The comparison of an attack's result with a certificate."""

import numpy as np

from advdet.certification.certificate import CertificateViolationError
from advdet.evaluation.matching import compute_object_iou
from advdet.structures.boxes import Detections, GroundTruth
from advdet.structures.records import DEFAULT_SCORE_THRESHOLD


def check_guaranteed_iou(
    attack_name: str, detections: Detections, objects: GroundTruth, bounds: np.ndarray
) -> None:
    """Raise `CertificateViolationError` unless each object has a box within its IoU bound.

    Args:
        attack_name: For the message.
        detections: [B, D] under attack. Only those at the operating threshold count.
        objects: [B, M].
        bounds: [B, M]: the IoU that the certificate guarantees, or 0.
    """
    is_confident = np.asarray(detections.scores)[..., None] >= DEFAULT_SCORE_THRESHOLD
    reached = (compute_object_iou(detections, objects) * is_confident).max(1, initial=0)
    if (is_violated := reached < bounds).any():
        raise CertificateViolationError(
            f"The certificate guarantees IoUs of {bounds[is_violated].round(3)}, and {attack_name} "
            f"left {reached[is_violated].round(3)}. Is the detector deterministic? "
            "Please report this."
        )
