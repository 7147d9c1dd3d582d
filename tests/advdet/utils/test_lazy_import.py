import keras
import pytest

import apm_tf
import fusion_tf
from advdet.errors import UserError


@pytest.mark.parametrize("package", [apm_tf, fusion_tf])
def test_every_public_name_resolves(package):
    assert [name for name in package.__all__ if not hasattr(package, name)] == []


def test_private_name_of_the_api_module_is_not_exported():
    assert not hasattr(apm_tf, "expand_detector")


def test_another_keras_backend_is_refused(monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(UserError, match=r"jax backend.*KERAS_BACKEND=tensorflow"):
        _ = apm_tf.evaluate
