import numpy as np
import pytest
import tensorflow as tf
from factories import IMAGE_SIDE, build_random_batch, build_tiny_detector

from advdet.certification.views import (
    ViewSet,
    erase_rectangles,
    find_covering_views,
    predict_in_views,
)

RECTANGLES = np.int32([[0, 8, 64, 30], [20, 0, 50, 64]])


def test_erasing_sets_exactly_the_rectangle_to_gray():
    images = build_random_batch([], []).images
    expected = images.numpy()
    expected[0, 8:30], expected[1, :, 20:50] = 128 / 255, 128 / 255
    np.testing.assert_array_equal(erase_rectangles(images, tf.constant(RECTANGLES)), expected)


def test_view_covers_only_if_it_holds_every_patch():
    patches = np.int32([[22, 10, 30, 30], [0, 0, 0, 0], [40, 20, 51, 25]])
    assert find_covering_views(RECTANGLES, patches).tolist() == [True, False]


def test_views_scale_with_the_input():
    assert ViewSet(((0, 0.25, 1, 0.5),)).to_pixels((80, 40)).tolist() == [[0, 20, 40, 40]]


@pytest.mark.parametrize("rectangles", [(), ((0, 0, 1),), ((0, 0.5, 1, 0.5),), ((0, 0, 1, 2),)])
def test_invalid_views_are_refused(rectangles):
    with pytest.raises(ValueError, match="rectangle"):
        ViewSet(rectangles)


@pytest.mark.parametrize("max_batched_views", [0, 4], ids=["recomputed", "batched"])
def test_gradient_equals_that_of_the_unrolled_views(max_batched_views, monkeypatch):
    monkeypatch.setattr("advdet.certification.views.MAX_BATCHED_VIEWS", max_batched_views)
    detector, images = build_tiny_detector(), build_random_batch([], []).images

    def predict(view):
        return detector.predict_raw(view, tf.repeat([[0, 2], [1, 2]], tf.shape(view)[0] // 2, 0))

    def predict_unrolled(images):
        views = [predict(erase_rectangles(images, rectangle[None])) for rectangle in RECTANGLES]
        return [tf.concat(fields, 1) for fields in zip(*views, strict=True)]

    def compute_gradient(predict_all):
        with tf.GradientTape() as tape:
            tape.watch(images)
            xyxy, log_scores = predict_all(images)
            weights = tf.sin(tf.range(xyxy.shape[1], dtype=tf.float32))[:, None]
            loss = tf.reduce_sum(weights * xyxy) / IMAGE_SIDE + tf.reduce_sum(weights * log_scores)
        return tape.gradient(loss, images)

    actual = tf.function(
        lambda: compute_gradient(lambda x: predict_in_views(predict, x, RECTANGLES))
    )()
    np.testing.assert_allclose(actual, compute_gradient(predict_unrolled), atol=1e-4)
    assert not np.any(actual[:, 8:30, 20:50])
