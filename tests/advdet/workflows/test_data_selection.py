from dataclasses import replace

import pytest

from advdet.data.datasets.simulated import read_simulated
from advdet.errors import UserError
from advdet.runs.training_images import TrainingImages
from advdet.workflows.data_selection import (
    estimate_image_count,
    remove_holdout,
    remove_training_images,
    select_scored_images,
)

DATASET = replace(read_simulated("val").take(20), split=None)
TRAINING_IMAGES = TrainingImages.from_dataset(DATASET.select_entries([0, 2, 3, 7]))


def get_indices(dataset):
    return [entry.image_id - 1 for entry in dataset.entries]


def select_images(dataset=DATASET, training_images=TRAINING_IMAGES, **options):
    options = {"source": "images:a", "split": None, "limit": None} | options
    return select_scored_images(dataset, training_images, **options)


@pytest.mark.parametrize(
    ("declared_split", "requested_split", "expected_count"),
    [
        (None, None, 16),
        ("val", None, 16),
        ("all", "All", 16),
        (None, "train", 20),
        ("train", None, 20),
        ("trainval", "trainval", 20),
    ],
)
def test_remove_holdout_removes_fifth_unless_split_is_selected(
    declared_split, requested_split, expected_count
):
    dataset = replace(DATASET, split=declared_split)
    assert len(remove_holdout(dataset, requested_split, 0)) == expected_count


def test_remove_holdout_is_seeded_and_keeps_order():
    first, repeated, other = (get_indices(remove_holdout(DATASET, None, s)) for s in (0, 0, 1))
    assert first == repeated == sorted(first) != other


@pytest.mark.parametrize("image_count", [2, 3])
def test_remove_holdout_leaves_two_images_for_training_and_validation(image_count):
    assert len(remove_holdout(DATASET.take(image_count), None, 0)) == 2


@pytest.mark.parametrize(
    ("limit", "expected_indices", "expected_unscored"),
    [(1, [1], 1), (3, [1, 4, 5], 3), (99, [1, 4, 5, 6, *range(8, 20)], 4)],
)
def test_select_scored_images_limit_counts_scored_images(
    limit, expected_indices, expected_unscored
):
    data = select_images(limit=limit)
    assert get_indices(data.dataset) == expected_indices
    assert data.metadata["unscored"] == expected_unscored


def test_select_scored_images_can_keep_excluded_images():
    data = select_images(limit=3, keep_excluded=True)
    assert get_indices(data.dataset) == [0, 1, 2]
    assert (data.excluded_indices, data.metadata["unscored"]) == ({0, 2}, 2)


@pytest.mark.parametrize(
    ("declared_split", "expected_indices"), [(None, [0, 2, 3, 7]), ("train", list(range(20)))]
)
def test_select_scored_images_scores_train_split_on_request(declared_split, expected_indices):
    data = select_images(replace(DATASET, split=declared_split), split="train")
    assert get_indices(data.dataset) == expected_indices
    assert data.metadata == {"data": "images:a", "split": "train"}


def test_select_scored_images_refuses_unrequested_train_split():
    with pytest.raises(UserError, match="--test_split=train"):
        select_images(replace(DATASET.take(1), split="train"), flag_prefix="test_")


def test_select_scored_images_notes_run_without_hashes():
    (note,) = select_images(training_images=TrainingImages(unrecorded_runs=("old",))).metadata[
        "notes"
    ]
    assert note.startswith("old does not record its training images")


def test_validation_data_loses_its_training_images():
    validation = remove_training_images(DATASET.take(5), DATASET.select_entries([0, 3, 9]), "a")
    assert get_indices(validation) == [1, 2, 4]


def test_validation_data_of_only_training_images_is_refused():
    with pytest.raises(UserError, match="Every image of --val_data=a is a training image"):
        remove_training_images(DATASET.take(5), DATASET, "a")


def test_image_count_is_bounded_by_the_limit_or_by_a_single_file(tmp_path):
    (path := tmp_path / "a.png").touch()
    assert estimate_image_count(f"Images:{path}", 5) == 1
    assert estimate_image_count(f"video:{path}", 5) == 5
    assert estimate_image_count(f"images:{tmp_path}", None) is None
