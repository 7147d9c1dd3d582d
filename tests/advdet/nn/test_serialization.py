import json

import numpy as np
import pytest
from factories import build_tiny_detector

from advdet.errors import UserError
from advdet.nn.serialization import load_network, save_network

IMAGES = np.random.default_rng(0).random((2, 16, 8, 3), np.float32)


def test_load_network_restores_graph_weights_and_description(tmp_path):
    network = build_tiny_detector().network
    save_network(tmp_path / "net.npz", network, note="é")
    loaded, description = load_network(tmp_path / "net.npz")
    assert (loaded.graph, description["note"]) == (network.graph, "é")
    np.testing.assert_array_equal(loaded(IMAGES)[0], network(IMAGES)[0])


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_load_network_never_unpickles(tmp_path):
    np.savez(tmp_path / "net.npz", description=np.array([FileCreatingPickle(tmp_path / "ran")]))
    with pytest.raises(UserError, match=r"net\.npz"):
        load_network(tmp_path / "net.npz")
    assert not (tmp_path / "ran").exists()


def test_load_network_rejects_truncated_archive(tmp_path):
    path = tmp_path / "net.npz"
    save_network(path, build_tiny_detector().network)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(UserError, match="not a complete"):
        load_network(path)


def test_load_network_rejects_newer_format(tmp_path):
    path = tmp_path / "net.npz"
    np.savez(path, description=np.frombuffer(json.dumps({"format": 99}).encode(), np.uint8))
    with pytest.raises(UserError, match="upgrade advdet"):
        load_network(path)
