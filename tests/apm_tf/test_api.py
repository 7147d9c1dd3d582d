"""The public functions, called as a researcher would."""

from collections import Counter

import numpy as np
import pytest
import tensorflow as tf
from factories import read_records

import apm_tf

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def detector():
    return apm_tf.load_detector("demo")


@pytest.fixture(scope="module")
def dataset():
    return apm_tf.load_dataset("simulated", limit=3)


@pytest.fixture(scope="module")
def patch_result(dataset, detector):
    return apm_tf.generate_patches(dataset, detector, "pgd:20")


def test_generate_patches_changes_only_the_masked_pixels(patch_result):
    result = patch_result
    assert len(result.images) == 3
    for image, clean, mask in zip(
        result.images, result.clean_images, result.patch_masks, strict=True
    ):
        assert (image.dtype, image.shape[:2]) == (np.uint8, mask.shape)
        np.testing.assert_array_equal(image[~mask], clean[~mask])
        assert (image[mask] != clean[mask]).any(axis=-1).mean() > 0.9


def test_generate_patches_hides_most_objects(patch_result):
    before, after = patch_result.detections_before, patch_result.detections_after
    remaining_count = sum(
        (Counter(old.names) & Counter(new.names)).total()
        for old, new in zip(before, after, strict=True)
    )
    assert remaining_count < sum(len(found.names) for found in before) / 2


def test_returned_images_give_the_returned_detections(patch_result, detector):
    pipeline = apm_tf.Pipeline(detector, "none")
    for images, detections in (
        (patch_result.images, patch_result.detections_after),
        (patch_result.clean_images, patch_result.detections_before),
    ):
        for seen, expected in zip(pipeline(images), detections, strict=True):
            assert seen.found.names == expected.names
            np.testing.assert_allclose(seen.found.boxes, expected.boxes, atol=0.01)


def test_generate_patches_attacks_the_detections_of_unlabeled_images(dataset, detector):
    result = apm_tf.generate_patches([dataset[0].picture], detector, "noise")
    assert result.patch_masks[0].any()


def test_generate_patches_refuses_an_output_directory(dataset, detector):
    with pytest.raises(apm_tf.UserError, match="writes no files"):
        apm_tf.generate_patches(dataset, detector, out="unused")


def test_evaluate_without_out_writes_nothing_and_equals_the_command(
    dataset, detector, apm, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (record,) = apm_tf.evaluate(dataset, detector, attacks=["noise"])
    assert list(tmp_path.iterdir()) == []
    apm("evaluate", "--limit=3", "--attacks=noise", "--out=run")
    expected = read_records(tmp_path / "run")["none", "noise"]
    for name in ("ap50", "ap", "images", "weights", "data_fingerprint"):
        assert record[name] == expected[name]


def test_evaluate_returns_the_gate_verdict(dataset, detector):
    clean, attacked = apm_tf.evaluate(dataset, detector, attacks=["clean", "pgd:10"], min_ap50=0.9)
    assert (clean["gate"]["passed"], attacked["gate"]["passed"]) == (True, False)


def test_named_adapter_names_its_column(dataset, detector):
    defense = apm_tf.NumPyDefense(lambda image: image // 8 * 8, name="5 bits")
    (record,) = apm_tf.evaluate(dataset, detector, [defense], ["clean"])
    assert record["defense"] == "5 bits"


def test_loaded_defense_and_masknet_are_scored(dataset, detector):
    defenses = [apm_tf.load_defense("lgs"), apm_tf.MaskNet(width=1, name="untrained")]
    records = apm_tf.evaluate(dataset, detector, defenses, ["clean"])
    assert [record["defense"] for record in records] == ["lgs", "untrained"]


def test_loaded_detector_is_differentiable(detector):
    images = tf.random.stateless_uniform([2, *detector.image_size, 3], [0, 0])
    with tf.GradientTape() as tape:
        tape.watch(images)
        log_scores = detector(images).log_scores
    assert log_scores.shape[::2] == (2, len(detector.class_names))
    assert np.abs(tape.gradient(log_scores, images)).max() > 0


def test_load_detector_changes_the_options_of_a_loaded_one(detector):
    assert apm_tf.load_detector(detector) is detector
    assert apm_tf.load_detector(detector, image_size=96).image_size == (96, 96)


def test_pretrained_defense_removes_a_noise_patch(dataset, detector):
    batch = next(iter(dataset.to_training_batches(detector, 1)))
    images = batch.images.numpy()
    images[:, 60:120, 60:120] = np.random.default_rng(0).integers(0, 2, (60, 60, 3))
    mask = np.asarray(apm_tf.load_defense("pretrained")(images).mask)
    assert mask[:, 60:120, 60:120].mean() < 0.1
    assert mask[:, :40].mean() > 0.9


@pytest.mark.parametrize("on_accelerator", [False, True])
def test_pipeline_gives_a_batch_the_results_of_its_images(
    dataset, detector, on_accelerator, simulate_gpu
):
    if on_accelerator:
        simulate_gpu()
    pipeline = apm_tf.Pipeline(detector)
    images = [sample.picture[: 192 - 20 * i] for i, sample in enumerate(dataset)] * 3
    for seen, image in zip(pipeline(images), images, strict=True):
        expected = pipeline(image)
        np.testing.assert_allclose(seen.found.boxes, expected.found.boxes, atol=0.01)
        np.testing.assert_array_equal(seen.mask, expected.mask)
    assert pipeline([]) == []
