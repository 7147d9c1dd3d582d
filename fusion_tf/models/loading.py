"""The models that can be scored: run directories, loaded models and adapters."""

from collections.abc import Iterable
from os import PathLike

from advdet.adapters.loading import import_adapter, is_adapter_reference
from advdet.config.options import NamedObject, Source
from advdet.errors import UserError
from fusion_tf.models.adapters import FusionAdapter
from fusion_tf.models.base import FusionDetector
from fusion_tf.models.serialization import load_model


def open_model(model: object) -> FusionDetector:
    """Return the model that a run directory or `FILE.py:NAME` names, or `model` itself.

    Raises:
        UserError: `model` is none of these, or is an adapter with invalid outputs.
    """
    if isinstance(model, str) and is_adapter_reference(model):
        model = import_adapter(model, FusionAdapter)  # type: ignore[type-abstract]
    if isinstance(model, str | PathLike):
        return load_model(model)
    if not isinstance(model, FusionDetector):
        raise UserError(
            f"model has type {type(model).__name__}; expected the output directory of `fusion-tf "
            "train`, or a function in a TensorFlowFusionModel or a TorchFusionModel "
            "(see docs/own_fusion_model.md)."
        )
    if isinstance(model, FusionAdapter):
        model.validate_outputs()
    return model


def open_models(sources: Iterable[Source[object]]) -> dict[str, FusionDetector]:
    """Open each source once, by its name. A later string may name an earlier object.

    Raises:
        UserError: See `open_model`. Also if an object has the name of another model.
    """
    models: dict[str, FusionDetector] = {}
    for source in sources:
        name, value = str(source), source.value if isinstance(source, NamedObject) else source
        if name not in models:
            models[name] = open_model(value)
        elif not isinstance(value, str) and value is not models[name]:
            raise UserError(f"Two models are named '{name}'; give each adapter its own name=.")
    return models
