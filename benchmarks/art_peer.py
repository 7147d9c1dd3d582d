"""Repeats ART's masked PGD until the process is killed. Runs in the peers' environment.

Arguments: LOG MODEL IMAGE_SIZE STEPS BATCH_SIZE..., where MODEL is a Darknet .cfg for pytorchyolo
or an Ultralytics .yaml. Weights and images are random. LOG is created after a warm-up, and gets a
JSON array for each call: the mode, batch size, step count, start time and end time.
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path
from types import ModuleType

# pytorchyolo imports imgaug, which fails with NumPy 2, only to seed it for training.
sys.modules["imgaug"] = ModuleType("imgaug")
os.environ["YOLO_OFFLINE"] = "true"  # or Ultralytics goes online when it is imported

import numpy as np
import torch
from art.attacks.evasion import ProjectedGradientDescent
from art.estimators.object_detection import PyTorchYolo
from pytorchyolo.models import load_model
from pytorchyolo.utils.loss import compute_loss
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel

PATCH_REGION = np.s_[..., 168:248, 168:248]  # 80 px
GROUND_TRUTH = {
    "boxes": np.float32([[140, 60, 280, 310]]),
    "labels": np.int64([0]),
    "scores": np.ones(1),
}


class ModelWithLoss(torch.nn.Module):
    """ART requires a dictionary of losses in training mode, and predictions otherwise."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor, targets: torch.Tensor | None = None) -> object:
        outputs = self.model(images)
        if not self.training:
            return outputs
        if isinstance(self.model, DetectionModel):
            batch = {"batch_idx": targets[:, 0], "cls": targets[:, 1], "bboxes": targets[:, 2:]}
            return {"loss_total": self.model.loss(batch, outputs)[0].sum()}
        return {"loss_total": compute_loss(outputs, targets, self.model)[0]}


def build_model(path: str) -> torch.nn.Module:
    if path.endswith(".cfg"):
        return load_model(path)
    model = DetectionModel(path, verbose=False)
    model.args = get_cfg()  # the loss weights
    return model


def build_detector(path: str, image_size: int, is_frozen: bool) -> PyTorchYolo:
    torch.manual_seed(0)
    return PyTorchYolo(
        ModelWithLoss(build_model(path).requires_grad_(not is_frozen)),
        input_shape=(3, image_size, image_size),
        clip_values=(0, 1),
        attack_losses=("loss_total",),
        device_type="cpu",
    )


def time_attack(detector: PyTorchYolo, batch_size: int, step_count: int) -> tuple[float, float]:
    """Attack one batch, and return `time.monotonic` before and after."""
    images = np.random.default_rng(0).random((batch_size, *detector.input_shape), np.float32)
    mask = np.zeros_like(images)
    mask[PATCH_REGION] = 1
    attack = ProjectedGradientDescent(
        detector, eps=1.0, eps_step=0.05, max_iter=step_count, batch_size=batch_size, verbose=False
    )
    start_time = time.monotonic()
    patched = attack.generate(images, [GROUND_TRUTH] * batch_size, mask=mask)
    end_time = time.monotonic()
    assert (patched != images)[PATCH_REGION].any(), "ART's attack did not change the patch region"
    return start_time, end_time


def main() -> None:
    log_path, model_path = sys.argv[1:3]
    image_size, step_count, *batch_sizes = map(int, sys.argv[3:])
    detectors = {
        mode: build_detector(model_path, image_size, is_frozen=mode == "frozen")
        for mode in ("documented", "frozen")
    }
    settings = list(itertools.product(batch_sizes, detectors))
    for batch_size, mode in settings:
        time_attack(detectors[mode], batch_size, 1)
    with Path(log_path).open("w", buffering=1) as log:
        for batch_size, mode in itertools.cycle(settings):
            times = time_attack(detectors[mode], batch_size, step_count)
            log.write(json.dumps([mode, batch_size, step_count, *times]) + "\n")


if __name__ == "__main__":
    main()
