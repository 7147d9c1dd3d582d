import numpy as np
import pytest
from dataset_factories import load_named_boxes, load_split
from factories import write_random_image

from advdet.data.class_names import COCO_NAMES
from advdet.data.registry import TEST_SPLITS, TRAINING_SPLITS, VALIDATION_SPLITS
from advdet.errors import UserError


@pytest.mark.parametrize("source", ["simulated", "simulated:driving"])
def test_load_dataset_matches_splits_in_any_spelling(source):
    dataset = load_split(source, ["Validation"])
    assert (dataset.split, dataset.entries[0].name) == ("val", "val_000000")


@pytest.mark.parametrize("source", ["simulated", "coco", "inria:missing", "pennfudan:missing"])
def test_load_dataset_lists_splits_for_unknown_split(source):
    with pytest.raises(UserError, match="no holdout split; set --split to one of: train, "):
        load_split(source, ["holdout"])


@pytest.mark.slow
def test_load_dataset_reads_tfds_boxes_in_xyxy_order(tmp_path):
    import tensorflow_datasets as tfds

    objects = {
        "bbox": tfds.features.BBoxFeature(),
        "label": tfds.features.ClassLabel(names=COCO_NAMES),
    }
    features = {
        "image": tfds.features.Image(encoding_format="jpeg"),
        "image/filename": tfds.features.Text(),
        "image/id": np.int64,
        "objects": tfds.features.Sequence(objects | {"is_crowd": np.bool_}),
    }
    car = {"bbox": tfds.features.BBox(0.1, 0.25, 0.5, 1.0), "label": "car", "is_crowd": False}
    image_path = str(write_random_image(tmp_path / "a.jpg"))
    examples = [
        (
            image_id,
            {
                "image": image_path,
                "image/filename": f"{image_id}.jpg",
                "image/id": image_id,
                "objects": image_objects,
            },
        )
        for image_id, image_objects in ((9, []), (4, [car]))
    ]
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        "like_coco",
        "1.0.0",
        tfds.features.FeaturesDict(features),
        {"validation": examples},
        data_dir=tmp_path,
    )
    dataset = load_split(f"tfds:{builder.data_dir}")
    assert [entry.name for entry in dataset.entries] == ["4.jpg", "9.jpg"]
    assert [load_named_boxes(dataset, 0), load_named_boxes(dataset, 1)] == [
        [("car", [10, 3, 40, 15])],
        [],
    ]


@pytest.mark.parametrize(
    ("source", "splits", "expected"),
    [
        ("pennfudan", TEST_SPLITS, ("test", 74, 160)),
        ("pennfudan", TRAINING_SPLITS, ("train", 96, 263)),
        ("pennfudan", VALIDATION_SPLITS, ("train", 96, 263)),  # never the test split
        ("yolo:{}/coco_person", TRAINING_SPLITS, ("train", 776, 4846)),
    ],
)
def test_load_dataset_gives_published_counts(source, splits, expected, data_directory):
    dataset = load_split(source.format(data_directory), splits)
    box_count = sum(len(entry.load().annotations.labels) for entry in dataset.entries)
    assert (dataset.split, len(dataset), box_count) == expected


@pytest.mark.parametrize("source", ["coco", "coco:{}/coco/annotations/instances_val2017.json"])
def test_load_dataset_reads_coco_validation_split(source, data_directory):
    dataset = load_split(source.format(data_directory))
    assert (dataset.split, len(dataset)) == ("val", 80)
