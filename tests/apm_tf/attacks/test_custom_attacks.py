"""A user's own attack or attack loss."""

import numpy as np
import pytest
import tensorflow as tf
from factories import read_records

import apm_tf

ATTACK_FILE = """
import tensorflow as tf
import apm_tf

def compute_total_score(predictions, ground_truth):
    return tf.reduce_logsumexp(predictions.log_scores, [1, 2])

hide_all = apm_tf.AttackLoss(compute_total_score, "pgd:2", name="hide all")
"""


def compute_total_score(predictions, ground_truth):
    return tf.reduce_logsumexp(predictions.log_scores, [1, 2])


def fill_white(images, patch_masks, ground_truth, model):
    return np.ones(images.shape)


@pytest.fixture(scope="module")
def dataset():
    return apm_tf.load_dataset("simulated", limit=2)


@pytest.mark.slow
def test_attack_loss_is_minimized(dataset):
    def compute_negative_score(*arguments):
        return -compute_total_score(*arguments)

    lowered, raised = (
        apm_tf.generate_patches(dataset, "demo", apm_tf.AttackLoss(loss, "pgd:10"), min_score=0.01)
        for loss in (compute_total_score, compute_negative_score)
    )
    totals = [
        sum(found.scores.sum() for found in detections)
        for detections in (lowered.detections_after, raised.detections_after)
    ]
    assert totals[0] < totals[1] / 2


@pytest.mark.slow
def test_custom_attack_changes_only_the_patches(dataset):
    result = apm_tf.generate_patches(dataset, "demo", apm_tf.CustomAttack(fill_white))
    for image, clean, mask in zip(
        result.images, result.clean_images, result.patch_masks, strict=True
    ):
        assert mask.any()
        np.testing.assert_array_equal(image, np.where(mask[..., None], 255, clean))


@pytest.mark.slow
def test_custom_attack_gets_gradients_through_the_defense(dataset):
    def descend(images, patch_masks, ground_truth, model):
        for _ in range(10):
            with tf.GradientTape() as tape:
                tape.watch(images)
                loss = compute_total_score(model(images), ground_truth)
            step = 0.1 * tf.sign(tape.gradient(loss, images))
            images = tf.where(patch_masks, tf.clip_by_value(images - step, 0, 1), images)
        return images

    defense = apm_tf.TensorFlowDefense(lambda x: tf.nn.avg_pool2d(x, 2, 1, "SAME"))
    clean, attacked = apm_tf.evaluate(
        dataset, "demo", [defense], ["clean", apm_tf.CustomAttack(descend, name="descent")]
    )
    assert attacked["attack"] == "descent"
    assert attacked["recall"] < clean["recall"] - 0.3


@pytest.mark.slow
def test_attack_file_joins_the_table_and_the_audit(apm, tmp_path):
    (tmp_path / "mine.py").write_text(ATTACK_FILE)
    attacks = f"--attacks={tmp_path}/mine.py:hide_all,worst:50"
    apm("evaluate", attacks, "--limit=1", "--strategy=single", f"--out={tmp_path}/run")
    records = read_records(tmp_path / "run")
    assert list(records) == [("none", "hide all"), ("none", "worst:50")]
    assert "hide all" in [row["attack"] for row in records["none", "worst:50"]["audit"]["attacks"]]


@pytest.mark.slow
def test_run_does_not_resume_with_another_loss(dataset, tmp_path):
    def evaluate_loss(function):
        attack = apm_tf.AttackLoss(function, "pgd:1", name="mine")
        return apm_tf.evaluate(dataset, "demo", attacks=[attack], out=tmp_path)

    assert evaluate_loss(compute_total_score) == evaluate_loss(compute_total_score)
    with pytest.raises(apm_tf.UserError, match="has changed"):
        evaluate_loss(lambda predictions, _: tf.reduce_max(predictions.log_scores, [1, 2]))


@pytest.mark.parametrize(
    ("attack", "cause"),
    [
        (apm_tf.AttackLoss(lambda p, _: tf.reduce_sum(p.log_scores)), "one value per image"),
        (apm_tf.AttackLoss(lambda *_: tf.zeros([2])), "no gradient"),
        (apm_tf.CustomAttack(lambda images, *_: images[0]), "images of shape"),
        (apm_tf.CustomAttack(lambda images, *_: images * np.nan), "NaN"),
        (apm_tf.CustomAttack(lambda images, *_: images * 255), r"0\.\.1"),
        (compute_total_score, "AttackLoss"),
    ],
)
def test_invalid_custom_attack_is_named(dataset, attack, cause):
    with pytest.raises(apm_tf.UserError, match=cause):
        apm_tf.generate_patches(dataset, "demo", attack)


def test_attack_loss_refuses_an_attack_without_gradients():
    with pytest.raises(apm_tf.UserError, match="needs a pgd attack"):
        apm_tf.AttackLoss(compute_total_score, "search:10")
