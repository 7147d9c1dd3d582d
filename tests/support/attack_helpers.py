"""Small victims, and functions that run patch attacks on them."""

import numpy as np
import tensorflow as tf
from factories import IMAGE_SIDE, build_tiny_detector, build_tiny_soft_mask, load_simulated_dataset

from advdet.nn.windows import WindowedTensor
from advdet.structures.boxes import rasterize_boxes
from apm_tf.attacks.losses import build_patch_loss
from apm_tf.attacks.registry import load_attack
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.evaluation.cases import EvaluatedModel
from apm_tf.threat_model import ThreatModel

# The objects of three images; the second has none.
OBJECT_BOXES = ([[8, 6, 28, 40], [36, 30, 62, 58]], [], [[0, 0, 16, 22]])


def build_victim(defense=None, detector=None, **options):
    model = DefendedDetector(defense, detector or build_tiny_detector())
    dataset = load_simulated_dataset(2)
    return EvaluatedModel.from_model(model, ThreatModel(), dataset, **options).victim


# Shared by all tests, so that each optimizer is traced once.
UNDEFENDED_VICTIM, DEFENDED_VICTIM = build_victim(), build_victim(build_tiny_soft_mask())


def run_attack(text, batch, victim=DEFENDED_VICTIM):
    """Return the `PatchedImages` of the attack that `text` names."""
    return load_attack(text)(victim, batch)


def compute_patch_mask(batch):
    """Return the default threat model's mask [B, H, W, 1]."""
    patch_boxes = ThreatModel().compute_patch_boxes(batch)
    return rasterize_boxes(patch_boxes, (IMAGE_SIDE, IMAGE_SIDE)).numpy()


def compute_final_loss(text, batch, victim=DEFENDED_VICTIM):
    """Run an iterative attack, and compute its loss [B] again, eagerly and on the full images."""
    attack = load_attack(text)
    result = attack(victim, batch)
    loss_fn = build_patch_loss(
        attack.build_optimizer(victim).model.bind_threat(batch),
        WindowedTensor(batch.images),
        batch.ground_truth,
        tf.convert_to_tensor(result.patch_mask),
        attack.weights,
    )
    return np.asarray(loss_fn(result.images))
