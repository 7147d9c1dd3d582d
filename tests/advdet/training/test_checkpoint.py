import errno

import keras
import numpy as np
import pytest

from advdet.errors import UserError
from advdet.training.checkpoint import Checkpoint


@pytest.fixture
def weight():
    return keras.Variable([1.0])


@pytest.fixture
def checkpoint(weight, tmp_path):
    checkpoint = Checkpoint(tmp_path / "checkpoint.npz", [weight])
    checkpoint.save(1)
    return checkpoint


def test_checkpoint_survives_save_of_infinite_weight(checkpoint, weight):
    weight.assign([np.inf])
    with pytest.raises(UserError, match="not finite at step 2"):
        checkpoint.save(2)
    assert (checkpoint.restore(), weight.numpy()[0]) == (1, 1.0)


def test_checkpoint_survives_full_disk(checkpoint, weight, tmp_path, monkeypatch):
    def write_until_disk_full(path, **_):
        path.write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    weight.assign([3.0])
    monkeypatch.setattr(np, "savez", write_until_disk_full)
    with pytest.raises(OSError, match="No space"):
        checkpoint.save(3)
    assert (checkpoint.restore(), weight.numpy()[0]) == (1, 1.0)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.npz"]
