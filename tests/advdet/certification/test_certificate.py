"""Soundness, against a detector whose every output that sees a patch is the attacker's choice."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from advdet.certification.certificate import (
    certify_patches,
    compute_view_guarantees,
    covers_every_position,
)
from advdet.certification.ensemble import ViewEnsemble
from advdet.certification.merge import MergeRule, compute_overlap_areas
from advdet.certification.objectseeker import ObjectSeeker
from advdet.detectors.postprocessing import detect_objects
from advdet.structures.boxes import Detections, RawPredictions

SIDE, PREDICTION_COUNT = 64, 40
OBJECT = np.array([[12.0, 4, 52, 60]])
RECTANGLES = np.int32([[0, 10, 64, 34], [0, 22, 64, 46], [0, 34, 64, 58]])


@dataclass(frozen=True)
class CompromisedDetector:
    """Gives `honest` predictions, unless it sees one pixel of a patch, whose value is 1."""

    honest: tf.Variable  # [N, 5]: xyxy and the score
    adversarial: tf.Variable
    class_names = ("person",)
    image_size = (SIDE, SIDE)

    def predict_raw(self, images, classes):
        sees_patch = tf.reduce_any(images == 1, [1, 2, 3])[:, None, None]
        rows = tf.where(sees_patch, self.adversarial, self.honest)
        return RawPredictions(rows[..., :4], tf.math.log(rows[..., 4:]))


@pytest.fixture(scope="module", params=["ensemble", "objectseeker"])
def compiled_detector(request):
    base = CompromisedDetector(*(tf.Variable(tf.zeros([PREDICTION_COUNT, 5])) for _ in range(2)))
    if request.param == "ensemble":
        detector = ViewEnsemble(base, base, RECTANGLES, MergeRule(0.4))
    else:
        detector = ObjectSeeker(base, base, RECTANGLES, 0.4)
    detect = tf.function(lambda images: detect_objects(detector, images))
    return detector, tf.function(detector.detect_candidates), detect


def sample_predictions(rng, count, spread):
    corners = (OBJECT + rng.normal(0, spread, (count, 4)) * 48).reshape(-1, 2, 2)
    rows = np.hstack([np.sort(corners, 1).reshape(-1, 4), rng.random((count, 1))])
    return np.pad(rows, [(0, PREDICTION_COUNT - count), (0, 0)]).astype(np.float32)


def certify_clean_image(compiled_detector, patch):
    detector, detect_candidates, _ = compiled_detector
    candidates = Detections(*(f[0] for f in detect_candidates(tf.zeros([1, SIDE, SIDE, 3]))))
    bounds = compute_view_guarantees(detector, candidates, OBJECT, np.int32([0]))
    return {name: certify_patches(b, RECTANGLES, patch[None])[0] for name, b in bounds.items()}


def measure_attacked_output(compiled_detector, patch):
    image = np.zeros((1, SIDE, SIDE, 3), np.float32)
    image[:, patch[1] : patch[3], patch[0] : patch[2]] = 1
    xyxy, _, scores = (np.asarray(field)[0] for field in compiled_detector[2](image))
    area, object_area, intersection = compute_overlap_areas(xyxy[scores >= 0.25], OBJECT)
    iou, ioa = intersection / (area + object_area - intersection), intersection / object_area
    return {"iou": iou.max(initial=0), "ioa": ioa.max(initial=0)}


@given(st.integers(0, 2**31), st.integers(8, 45), st.integers(1, 16))
def test_no_attack_beats_the_certificate(compiled_detector, seed, top, size):
    rng, base = np.random.default_rng(seed), compiled_detector[0].base
    patch = np.int32([24, top, 24 + size, top + size])
    base.honest.assign(sample_predictions(rng, 3, 0.05))
    bounds = certify_clean_image(compiled_detector, patch)
    for count in (0, 1, 1, 1, 1, 1, 1, 2, 4, PREDICTION_COUNT):
        base.adversarial.assign(sample_predictions(rng, count, 0.25))
        reached = measure_attacked_output(compiled_detector, patch)
        assert all(reached[name] >= bound for name, bound in bounds.items())


@pytest.mark.parametrize(("bottom", "is_certified"), [(34, True), (35, False)])
def test_one_visible_row_of_the_patch_voids_the_certificate(
    compiled_detector, bottom, is_certified
):
    base, patch = compiled_detector[0].base, np.int32([24, 20, 40, bottom])
    base.honest.assign(np.float32([[*OBJECT[0], 0.9]] * PREDICTION_COUNT))
    base.adversarial.assign(tf.zeros_like(base.adversarial))
    assert (certify_clean_image(compiled_detector, patch)["iou"] >= 0.25) == is_certified
    assert (measure_attacked_output(compiled_detector, patch)["iou"] > 0) == is_certified


@given(st.integers(0, 2**31), st.integers(1, 4), st.integers(1, 4))
def test_any_position_coverage_equals_brute_force(seed, width, height):
    rng, region = np.random.default_rng(seed), np.array([1, 2, 9, 8])
    rectangles = np.hstack([rng.integers(-2, 5, (14, 2)).clip(0), rng.integers(5, 12, (14, 2))])
    positions = itertools.product(range(1, 10 - width), range(2, 9 - height))
    expected = all(
        any(a <= x and b <= y and x + width <= c and y + height <= d for a, b, c, d in rectangles)
        for x, y in positions
    )
    assert covers_every_position(rectangles, (width, height), region) == expected
