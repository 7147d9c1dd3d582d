import os

import numpy as np
import onnx
import pytest
from onnx_factories import ModelBuilder, build_yolox_model, save_model

from advdet.errors import UserError
from advdet.nn.onnx import model_io
from advdet.nn.onnx.graph import OnnxGraph
from advdet.nn.onnx.model_io import deserialize_model, read_model, replace_initializers


@pytest.fixture
def external_path(tmp_path):
    """A model in its own directory, whose tensors are in weights.bin beside it."""
    path = tmp_path / "model/model.onnx"
    path.parent.mkdir()
    settings = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(build_yolox_model(), path, **settings)
    return path


def set_external_location(path, location):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    path.write_bytes(model.SerializeToString())


def test_read_model_inlines_external_data(external_path):
    assert read_model(external_path) == build_yolox_model()


@pytest.mark.parametrize("reference", ["relative", "absolute", "symlink"])
def test_read_model_rejects_external_data_outside_directory(external_path, tmp_path, reference):
    data_path = external_path.with_name("weights.bin").rename(tmp_path / "weights.bin")
    external_path.with_name("link.bin").symlink_to(data_path)
    locations = {"relative": "../weights.bin", "absolute": str(data_path), "symlink": "link.bin"}
    set_external_location(external_path, locations[reference])
    with pytest.raises(UserError, match="outside its directory"):
        read_model(external_path)


def test_read_model_names_missing_external_data(external_path):
    external_path.with_name("weights.bin").unlink()
    with pytest.raises(UserError, match=r"needs its external data 'weights\.bin'"):
        read_model(external_path)


def test_read_model_rejects_truncated_external_data(external_path):
    os.truncate(external_path.with_name("weights.bin"), 100)
    with pytest.raises(UserError, match=r"'weights\.bin' is truncated"):
        read_model(external_path)


def test_deserialize_model_rejects_external_data(external_path):
    with pytest.raises(UserError, match="refers to external data"):
        deserialize_model(external_path.read_bytes(), external_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "it has no graph"), (build_yolox_model().SerializeToString()[:999], "it is truncated")],
    ids=["empty", "truncated"],
)
def test_read_model_rejects_corrupt_file(tmp_path, content, message):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(UserError, match=f"model.onnx is not an ONNX file: {message}"):
        read_model(path)


def test_read_model_does_not_block_on_named_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "model.onnx")
    with pytest.raises(UserError, match="not a regular file"):
        read_model(path)


def test_read_model_rejects_declared_size_before_allocating_it(tmp_path):
    model = build_yolox_model()
    model.graph.initializer[0].dims[0] = 10**12
    with pytest.raises(UserError, match="weights, and the limit is 500,000,000"):
        read_model(save_model(model, tmp_path))


def test_read_model_rejects_too_many_nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(model_io, "MAX_NODE_COUNT", 10)
    with pytest.raises(UserError, match="nodes, and the limit is 10"):
        read_model(save_model(build_yolox_model(), tmp_path))


def test_graph_rejects_tensor_with_too_little_data():
    model = build_yolox_model()
    model.graph.initializer[0].dims[0] += 1
    with pytest.raises(UserError, match=r"the data of 'model/0\.weight' does not fit"):
        OnnxGraph.from_model(model, "test.onnx")


def test_replace_initializers_keeps_dtype_and_original():
    net = ModelBuilder()
    model = net.build_model([net.add("Add", "images", np.float16([1]))])
    updated = replace_initializers(model, {"constant_0": np.float32([2.5])})
    old, new = (onnx.numpy_helper.to_array(m.graph.initializer[0]) for m in (model, updated))
    assert (old.tolist(), new.tolist(), new.dtype) == ([1], [2.5], np.float16)
