import os

import numpy as np
import pytest
from factories import read_records
from fusion_factories import PROJECTION, TO_CAMERA, build_tiny_fusion_model, write_tiny_models

import advdet
import fusion_tf


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_tiny_models(tmp_path)


def test_public_names_resolve():
    assert all(hasattr(fusion_tf, name) for name in fusion_tf.__all__)


def test_version_equals_package_version():
    assert fusion_tf.__version__ == advdet.__version__


def test_load_model_accepts_string_and_any_path_like(workspace):
    with os.scandir(workspace) as entries:
        entry = next(entry for entry in entries if entry.name == "early")
    expected = build_tiny_fusion_model("early").compute_fingerprint()
    for directory in "early", workspace / "early", entry:
        assert fusion_tf.load_model(directory).compute_fingerprint() == expected


def test_load_model_rejects_directory_without_model(tmp_path):
    with pytest.raises(fusion_tf.UserError, match=r"model\.npz does not exist"):
        fusion_tf.load_model(tmp_path)


def test_render_depth_maps_gives_depth_of_nearest_point_in_image():
    points = [[10, 5, 0], [20, -10, 0]]  # at x = 12 and x = 52
    maps = fusion_tf.render_depth_maps(points, PROJECTION, TO_CAMERA, (40, 64))
    np.testing.assert_array_equal(maps.depth, np.tile(np.repeat([10, 20], 32), (40, 1)))


def test_evaluate_without_out_writes_nothing_and_returns_same_scores(workspace):
    arguments = "simulated", [workspace / "rgb"], ["clean"]
    paths = set(workspace.rglob("*"))
    (record,) = fusion_tf.evaluate(*arguments, limit=2, strategy="single")
    assert set(workspace.rglob("*")) == paths
    fusion_tf.evaluate(*arguments, limit=2, strategy="single", out="scores")
    (expected,) = read_records(workspace / "scores").values()
    del expected["figures"]
    assert record == expected


@pytest.mark.slow
def test_train_returns_directory_of_new_model(workspace):
    directory = fusion_tf.train(
        "simulated",
        init=workspace / "rgb",
        model="late",
        limit=2,
        steps=1,
        batch_size=2,
        image_size=64,
        strategy="single",
        out=workspace / "late",
    )
    assert (directory, fusion_tf.load_model(directory).model_type) == (workspace / "late", "late")


def test_train_suggests_spelling_of_unknown_keyword(tmp_path):
    with pytest.raises(fusion_tf.UserError, match="Did you mean steps"):
        fusion_tf.train("simulated", step=1, out=tmp_path)
