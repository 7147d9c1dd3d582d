import json

import numpy as np
import pytest
from factories import build_tiny_soft_mask

from advdet.errors import UserError
from advdet.nn.serialization import save_network
from apm_tf.defenses.registry import load_defense


def test_masknet_file_without_mask_type_is_soft(tmp_path):
    """Version 0.1.0 stored neither the mask type nor `whitened`."""
    defense, images = build_tiny_soft_mask(), np.full((1, 64, 64, 3), 0.3, np.float32)
    save_network(tmp_path / "masknet.npz", defense.network)
    arrays = dict(np.load(tmp_path / "masknet.npz"))
    text = arrays["description"].tobytes().replace(b', "whitened": false', b"")
    assert set(json.loads(text)) == {"format", "graph"}
    np.savez(tmp_path / "masknet.npz", **arrays | {"description": np.frombuffer(text, np.uint8)})
    actual = load_defense(str(tmp_path))(images).images
    np.testing.assert_allclose(actual, defense(images).images, 1e-5)


def test_masknet_file_with_unknown_mask_type_is_refused(tmp_path):
    save_network(tmp_path / "masknet.npz", build_tiny_soft_mask().network, mask="future")
    with pytest.raises(UserError, match="unknown mask type; upgrade"):
        load_defense(str(tmp_path))
