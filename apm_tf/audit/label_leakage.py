"""Controls for label leakage: a patch on every object tells a defense where the objects are."""

from dataclasses import replace

import numpy as np

from advdet.data.batching import ImageBatch
from advdet.structures.boxes import compute_iou
from advdet.structures.records import DEFAULT_SCORE_THRESHOLD
from apm_tf.audit.scoring import ScoredImage
from apm_tf.threat_model import ThreatModel

PLACEMENT_ATTEMPTS = 30


def sample_half_of_patches(
    threat_model: ThreatModel, batch: ImageBatch, rng: np.random.Generator
) -> np.ndarray:
    """Return the patch boxes [B, P, 4] at random positions, each kept with probability 0.5."""
    boxes = replace(threat_model, place="random").compute_patch_boxes(batch).numpy()
    return boxes * (rng.random((*boxes.shape[:2], 1)) < 0.5)


def sample_decoy_boxes(
    patch_boxes: np.ndarray, batch: ImageBatch, rng: np.random.Generator
) -> np.ndarray:
    """Return one image's `patch_boxes` [P, 4] moved onto the background, where they fit: [D, 4]."""
    low, high = np.reshape(batch.valid_region, (2, 2))
    occupied, decoys = np.asarray(batch.ground_truth.xyxy[0]), []
    for size in patch_boxes[:, 2:] - patch_boxes[:, :2]:
        if size.all():
            corners = rng.integers(low, high - size + 1, (PLACEMENT_ATTEMPTS, 2))
            candidates = np.concatenate([corners, corners + size], 1, dtype=np.float32)
            decoy = candidates[~compute_iou(candidates[:, None], occupied).numpy().any(1)][:1]
            decoys += decoy.tolist()
            occupied = np.concatenate([occupied, decoy])
    return np.array(decoys, np.int32).reshape(-1, 4)


def count_false_positives_at(boxes: np.ndarray, result: ScoredImage) -> int:
    """Count the false positives above the score threshold that cover the center of a box."""
    xyxy, _, scores = (np.asarray(column[0]) for column in result.detections)
    is_counted = result.payload.matches.is_false_positive[0] & (scores >= DEFAULT_SCORE_THRESHOLD)
    xyxy, centers = xyxy[is_counted, None], (boxes[:, :2] + boxes[:, 2:]) / 2
    return int(((xyxy[..., :2] <= centers) & (centers <= xyxy[..., 2:])).all(2).any(1).sum())
