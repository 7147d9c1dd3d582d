"""A package's public names, imported on first use, so that `--help` needs no TensorFlow."""

import importlib
import os
import sys
from collections.abc import Callable, Collection
from typing import Any

from advdet.errors import UserError


def build_lazy_getattr(package: str, public_names: Collection[str]) -> Callable[[str], Any]:
    """Return a module-level `__getattr__` that takes `public_names` from the package's `api`."""

    def get_public_name(name: str) -> Any:
        if name not in public_names:
            raise AttributeError(f"module '{package}' has no attribute '{name}'")
        _check_keras_backend()
        return getattr(importlib.import_module(f"{package}.api"), name)

    return get_public_name


def _check_keras_backend() -> None:
    """Select TensorFlow if Keras is not imported yet, since `keras.json` may name another."""
    if "keras" not in sys.modules:
        os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    if (backend := importlib.import_module("keras").backend.backend()) != "tensorflow":
        raise UserError(
            f"Keras uses the {backend} backend; advdet needs KERAS_BACKEND=tensorflow, set before "
            "Keras is imported."
        )
