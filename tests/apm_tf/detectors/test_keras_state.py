"""Loading a Keras detector neither changes nor depends on the caller's global state."""

import random
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

from advdet.nn.graph_hashing import list_graph_nodes
from apm_tf.detectors.registry import load_detector, read_detector_file

pytestmark = pytest.mark.slow

# Run directories store these, for seed 3.
EXPECTED_FINGERPRINTS = {
    "detr": "b4ad29258988ed5e",
    "retinanet-small": "3f03af8cd8a19943",
    "retinanet": "f72db48d08aba098",
}


@pytest.fixture(params=EXPECTED_FINGERPRINTS)
def name(request):
    if request.param == "retinanet":
        pytest.importorskip("keras_hub")
    return request.param


def sample_global_generators(load_fn):
    keras.utils.set_random_seed(11)
    load_fn()
    tensors = tf.random.uniform([]), keras.random.uniform([])
    return random.random(), np.random.rand(), *map(float, tensors)


def test_load_detector_leaves_global_random_state_unchanged(name):
    actual = sample_global_generators(lambda: load_detector(name, "random", seed=3))
    assert actual == sample_global_generators(lambda: None)


def test_reading_saved_retinanet_leaves_global_random_state_unchanged(tmp_path):
    detector = load_detector("retinanet-small", "random")
    detector.save(tmp_path / "detector.npz")
    detector.network.save(tmp_path / "model.keras")
    expected = sample_global_generators(lambda: None)
    assert (
        sample_global_generators(lambda: read_detector_file(tmp_path / "detector.npz")) == expected
    )
    assert sample_global_generators(lambda: load_detector(f"{tmp_path}/model.keras")) == expected


def test_random_weights_depend_only_on_seed(name):
    assert (
        load_detector(name, "random", seed=3).compute_fingerprint() == EXPECTED_FINGERPRINTS[name]
    )


def test_detector_computes_in_float32_under_mixed_global_policy(name, request):
    request.addfinalizer(partial(keras.config.set_dtype_policy, keras.config.dtype_policy()))
    keras.config.set_dtype_policy("mixed_float16")
    detector = load_detector(name, "random", image_size=64)
    traced = tf.function(detector.predict_raw, autograph=False).get_concrete_function(
        tf.TensorSpec([1, 64, 64, 3]), tf.TensorSpec([1, 1], tf.int32)
    )
    nodes = list_graph_nodes(traced.graph.as_graph_def())
    attributes = [value for node in nodes for value in node.attr.values()]
    dtypes = {tf.as_dtype(value.type) for value in attributes if value.HasField("type")}
    assert {dtype for dtype in dtypes if dtype.is_floating} == {tf.float32}
    assert keras.config.dtype_policy().name == "mixed_float16"
