import json

import numpy as np
import pytest
from factories import write_random_image

import apm_tf


@pytest.fixture
def coco_source(tmp_path):
    """Three images. Each has a cyclist, and a crowd region."""
    content = {
        "categories": [{"id": 7, "name": "cyclist"}],
        "images": [{"id": i, "file_name": f"{i}.png", "width": 40, "height": 30} for i in range(3)],
        "annotations": [
            {"id": 2 * i + c, "image_id": i, "category_id": 7, "bbox": [i, 2, 20, 20], "iscrowd": c}
            for i in range(3)
            for c in (0, 1)
        ],
    }
    for index in range(3):
        write_random_image(tmp_path / f"{index}.png", seed=index)
    (tmp_path / "labels.json").write_text(json.dumps(content))
    return f"coco:{tmp_path}/labels.json"


def test_dataset_gives_images_with_their_boxes_and_no_crowd_region(coco_source):
    image, boxes, names = apm_tf.load_dataset(coco_source)[-1]
    assert (image.shape, boxes.tolist(), names) == ((30, 40, 3), [[2, 2, 22, 22]], ["cyclist"])


def test_dataset_is_a_sequence(coco_source):
    dataset = apm_tf.load_dataset(coco_source, limit=2)
    assert [sample[1][0, 0] for sample in dataset] == [0, 1]
    assert [sample[1][0, 0] for sample in dataset[::-1]] == [1, 0]


def test_training_batches_use_the_class_indices_and_size_of_the_detector(coco_source):
    detector = apm_tf.load_detector("demo")
    batch = next(iter(apm_tf.load_dataset(coco_source).to_training_batches(detector, 5)))
    assert batch.images.shape == (5, *detector.image_size, 3)
    labels = batch.ground_truth.labels[batch.ground_truth.valid]
    assert np.unique(labels).tolist() == [detector.class_names.index("cyclist")]
