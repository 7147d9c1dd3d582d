import numpy as np
import pytest
import tensorflow as tf
from attack_helpers import (
    DEFENDED_VICTIM,
    OBJECT_BOXES,
    UNDEFENDED_VICTIM,
    build_victim,
    compute_final_loss,
    compute_patch_mask,
    run_attack,
)
from factories import IMAGE_SIDE, build_random_batch

from advdet.structures.boxes import rasterize_boxes
from apm_tf.attacks.losses import compute_total_variation
from apm_tf.attacks.registry import load_attack

pytestmark = pytest.mark.slow  # the first use of each optimizer traces it

BATCH, SINGLE_IMAGE = build_random_batch(*OBJECT_BOXES), build_random_batch(OBJECT_BOXES[0])
PATCH_MASK = compute_patch_mask(SINGLE_IMAGE)


class TraceCountingDetector:
    """A detector without a layer graph, which therefore has no local inference."""

    class_names, image_size = UNDEFENDED_VICTIM.model.class_names, (IMAGE_SIDE, IMAGE_SIDE)
    trace_count = 0

    def predict_raw(self, images, classes):
        self.trace_count += not tf.executing_eagerly()
        return UNDEFENDED_VICTIM.model.predict_raw(images, classes)


def measure_total_variation(text, victim=DEFENDED_VICTIM):
    images = run_attack(text, SINGLE_IMAGE, victim).images
    return compute_total_variation(images, np.float32(PATCH_MASK))


def measure_mean_logit(text, region):
    images = run_attack(text, SINGLE_IMAGE).images
    return tf.reduce_mean(DEFENDED_VICTIM.model.defense(images).logits[region])


@pytest.mark.parametrize("attack_type", ["pgd", "search"])
def test_more_steps_lower_loss_of_each_image_with_objects(attack_type):
    one_step, many_steps = (compute_final_loss(f"{attack_type}:{n}", BATCH) for n in (1, 15))
    assert (many_steps < one_step)[[0, 2]].all()
    assert many_steps[1] == one_step[1] == 0


def test_pgd_is_independent_of_batch():
    np.testing.assert_array_equal(
        run_attack("pgd:5", BATCH).images[2:],
        run_attack("pgd:5", BATCH.slice_rows(slice(2, 3))).images,
    )


def test_tv_option_lowers_total_variation():
    assert measure_total_variation("pgd:15:tv=1") < 0.2 * measure_total_variation("pgd:15")


def test_open_option_raises_logits_of_patch():
    plain, opened = (measure_mean_logit(t, PATCH_MASK) for t in ("pgd:15", "pgd:15:open=1000"))
    assert opened > plain


def test_erase_option_lowers_logits_around_patch():
    region = rasterize_boxes(np.int32([OBJECT_BOXES[0]]), (IMAGE_SIDE, IMAGE_SIDE)) & ~PATCH_MASK
    plain, erased = (measure_mean_logit(t, region) for t in ("pgd:15", "pgd:15:erase=1000"))
    assert erased < plain


def test_absent_backward_has_loss_of_undefended_detector():
    absent, undefended = (
        compute_final_loss("pgd:1:backward=absent", SINGLE_IMAGE, victim)
        for victim in (DEFENDED_VICTIM, UNDEFENDED_VICTIM)
    )
    np.testing.assert_allclose(absent, undefended, rtol=1e-4)
    assert abs(compute_final_loss("pgd:1", SINGLE_IMAGE) - undefended) > 1e-2


def test_blur_option_lowers_loss():
    one_step, many_steps = (
        compute_final_loss(f"pgd:{n}:start=grey:step=0.03:blur=2", SINGLE_IMAGE, UNDEFENDED_VICTIM)
        for n in (1, 8)
    )
    assert many_steps < one_step


def test_blur_option_lowers_total_variation():
    smooth, plain = (
        measure_total_variation(f"pgd:8:start=grey:step=0.03:blur={blur}", UNDEFENDED_VICTIM)
        for blur in (2, 0)
    )
    assert smooth < plain / 4


def test_warp_option_beats_color_offset_alone():
    text = "pgd:6:start=picture:step=0.01:blur=1:warp={}"
    color_only, warped = (
        compute_final_loss(text.format(warp), SINGLE_IMAGE, UNDEFENDED_VICTIM)
        for warp in (1e-3, 60)
    )
    assert warped < color_only


def test_one_trace_serves_every_batch_size_box_count_and_option():
    detector = TraceCountingDetector()
    victim = build_victim(detector=detector)
    run_attack("pgd:1", SINGLE_IMAGE, victim)
    trace_count = detector.trace_count
    larger_batch = build_random_batch(*OBJECT_BOXES, OBJECT_BOXES[0] * 9)
    run_attack("pgd:3:tv=0.1:goal=both", larger_batch, victim)
    assert detector.trace_count == trace_count > 0


def test_full_inference_reaches_loss_of_local_inference():
    full, local = (
        compute_final_loss("pgd:1", SINGLE_IMAGE, victim)
        for victim in (build_victim(detector=TraceCountingDetector()), UNDEFENDED_VICTIM)
    )
    np.testing.assert_allclose(full, local, rtol=1e-4)


@pytest.mark.parametrize("options", ["", ":blur=1", ":blur=1:warp=20"])
def test_continuing_from_state_equals_one_call(options):
    """Without momentum and with a constant, small step, every step lowers the loss."""
    attack = load_attack(f"pgd:2:start=picture:step=0.004:last_step=0.004:momentum=0{options}")
    request = attack.build_request(UNDEFENDED_VICTIM, SINGLE_IMAGE)
    arguments = UNDEFENDED_VICTIM, request, SINGLE_IMAGE.images
    first = attack.replace_steps(1).optimize(*arguments)
    second = attack.replace_steps(1).optimize(*arguments, first.state)
    assert second.loss < first.loss
    np.testing.assert_array_equal(second.parameters, attack.optimize(*arguments).parameters)


@pytest.mark.parametrize("text", ["pgd", "pgd:blur=1", "pgd:blur=1:warp=20", "search"])
def test_bounded_attack_minimizes_loss_of_returned_image(text):
    text += ":start=picture:epsilon=8"
    attack = load_attack(text)
    request = attack.build_request(UNDEFENDED_VICTIM, SINGLE_IMAGE)
    result = attack.optimize(UNDEFENDED_VICTIM, request, SINGLE_IMAGE.images)
    assert not result.stalled[0]
    expected_loss = compute_final_loss(text, SINGLE_IMAGE, UNDEFENDED_VICTIM)
    np.testing.assert_allclose(result.loss, expected_loss, rtol=1e-4)
