import sys
from unittest import mock

import numpy as np
import pytest
import tensorflow_datasets as tfds
from factories import write_random_image

from advdet.data.content_hashes import compute_file_hash
from advdet.data.datasets.tfds import read_tfds
from advdet.errors import UserError


def write_dataset(directory, object_type="Cyclist", file_format="tfrecord"):
    """Return the directory of a prepared dataset with KITTI's features and one example."""
    object_features = {
        "bbox": tfds.features.BBoxFeature(),
        "type": tfds.features.ClassLabel(names=["Van", "Cyclist"]),
    }
    features = {
        "image": tfds.features.Image(),
        "image/file_name": tfds.features.Text(),
        "objects": tfds.features.Sequence(object_features),
    }
    example = {
        "image": str(write_random_image(directory / "a.png", (200, 100))),
        "image/file_name": "000001.png",
        "objects": [{"bbox": tfds.features.BBox(0.7, 0.25, 0.9, 0.5), "type": object_type}],
    }
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        "like_kitti",
        "1.0.0",
        tfds.features.FeaturesDict(features),
        {"validation": [(1, example)]},
        data_dir=directory,
        file_format=file_format,
    )
    return str(builder.data_dir)


@pytest.fixture(scope="module", params=["tfrecord", "array_record"])
def directory(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("tfds")
    return path, write_dataset(path, file_format=request.param)


def test_read_tfds_flips_y_axis_of_kitti_boxes(directory):
    annotations = read_tfds(directory[1], ["validation"]).entries[0].load().annotations
    np.testing.assert_allclose(annotations.xyxy, [[50, 10, 100, 30]], atol=1e-4)
    assert annotations.labels.tolist() == [2]


def test_read_tfds_matches_any_spelling_of_split(directory):
    assert read_tfds(directory[1], ["VAL"]).split == "val"


def test_read_tfds_rejects_unknown_split(directory):
    with pytest.raises(UserError, match="no train split; set --split=validation"):
        read_tfds(directory[1], ["train"])


def test_image_hash_equals_hash_of_source_file(directory):
    hashes = read_tfds(directory[1], ["val"]).compute_image_hashes()
    assert hashes == [compute_file_hash(directory[0] / "a.png")]


def test_fingerprint_detects_changed_class(tmp_path):
    datasets = [read_tfds(write_dataset(tmp_path / t, t), ["val"]) for t in ("Van", "Cyclist")]
    assert datasets[0].compute_image_hashes() == datasets[1].compute_image_hashes()
    assert datasets[0].compute_fingerprint() != datasets[1].compute_fingerprint()


def test_missing_opencv_is_reported_before_download(monkeypatch):
    builder = mock.Mock(is_prepared=lambda: False)
    monkeypatch.setattr(tfds, "builder", lambda name: builder)
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(UserError, match="pip install opencv-python-headless"):
        read_tfds("kitti", ["val"])
    builder.download_and_prepare.assert_not_called()
