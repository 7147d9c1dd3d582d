"""The values of `apm-tf`'s `--detector`: any YOLO, DETR, a RetinaNet, an ONNX file, an adapter."""

from enum import Enum, auto
from pathlib import Path

from advdet.adapters.loading import import_adapter, is_adapter_reference
from advdet.data.class_names import read_class_names
from advdet.data.preprocessing import ResizeMode, parse_resize_mode
from advdet.detectors.base import LoadedDetector, TrainableDetector
from advdet.detectors.yolo import presets
from advdet.detectors.yolo.detector import YoloDetector
from advdet.errors import UserError
from advdet.nn.serialization import load_arrays, read_description, restore_network
from apm_tf.detectors.adapters import DetectorAdapter, NumPyDetector
from apm_tf.detectors.detr.detector import load_detr
from apm_tf.detectors.onnx import yolo as onnx_yolo
from apm_tf.detectors.retinanet import loading
from apm_tf.detectors.surrogate import SurrogateDetector


class _DetectorType(Enum):
    YOLO = auto()
    DETR = auto()
    RETINANET = auto()
    ONNX = auto()
    RUN = auto()  # of a RetinaNet or an ONNX file, whose archive is all that it needs
    ADAPTER = auto()


_TYPES_BY_NAME = {
    **dict.fromkeys(presets.YOLO_NAMES, _DetectorType.YOLO),
    "detr": _DetectorType.DETR,
    **dict.fromkeys(loading.RETINANET_NAMES, _DetectorType.RETINANET),
}
DETECTOR_NAMES = tuple(_TYPES_BY_NAME)
_OTHER_FORMS = ("an .onnx file", "a RetinaNet's .keras file or preset directory", "module:function")


def _classify_detector(name: str) -> _DetectorType | None:
    """A built-in name takes precedence over a path of that name."""
    path = Path(name).expanduser()
    if name in _TYPES_BY_NAME:
        return _TYPES_BY_NAME[name]
    if is_adapter_reference(name):
        return _DetectorType.ADAPTER
    if loading.is_saved_model(path):
        return _DetectorType.RETINANET
    if (archive_path := path / presets.DETECTOR_FILE).is_file():
        description = read_description(archive_path)
        is_onnx = onnx_yolo.is_onnx_description(description)
        is_retinanet = loading.is_retinanet_description(description)
        return _DetectorType.RUN if is_onnx or is_retinanet else _DetectorType.YOLO
    if onnx_yolo.is_onnx_path(path):
        return _DetectorType.ONNX
    return _DetectorType.YOLO if presets.is_cfg_path(path) else None


def is_detector(name: str) -> bool:
    """Return whether `name` is a built-in detector, or the path of one. It imports no code."""
    return _classify_detector(name) not in (None, _DetectorType.ADAPTER)


def read_detector_file(path: Path) -> TrainableDetector:
    """Read a frozen YOLO, RetinaNet or ONNX detector from the archive that its `save` wrote."""
    arrays, description = load_arrays(path)
    if onnx_yolo.is_onnx_description(description):
        return onnx_yolo.restore_onnx_yolo(path, arrays, description)
    if loading.is_retinanet_description(description):
        return loading.restore_retinanet(path, arrays, description)
    return YoloDetector.from_archive(
        path, restore_network(path, arrays, description).freeze(), description
    )


def load_detector(
    name: str | DetectorAdapter,
    weights: str | None = None,
    class_names: str | None = None,
    image_size: int | None = None,
    seed: int = 0,
    resize_mode: ResizeMode | None = None,
    onnx_head: str | None = None,
) -> LoadedDetector:
    """Load a frozen detector.

    Args:
        name: One of `DETECTOR_NAMES`, a Darknet .cfg, an .onnx file, a run directory, a
            RetinaNet's .keras file or preset directory, `module:function`, or an adapter.
        weights: A weights file, or "random". Defaults to the published or stored weights.
        class_names: A file with one class name per line.
        image_size: The input's side length in pixels. Defaults to the detector's.
        seed: Seeds random weights.
        resize_mode: Defaults to the mode that the detector was trained with.
        onnx_head: "ultralytics" or "yolox", for an .onnx file without Ultralytics' metadata.

    Raises:
        UserError: `name` is unknown, a file is invalid, or an argument does not apply to `name`.
    """
    detector: LoadedDetector
    detector_type = _classify_detector(name) if isinstance(name, str) else _DetectorType.ADAPTER
    if onnx_head and detector_type not in (None, _DetectorType.ONNX):
        raise UserError(f"--onnx_head={onnx_head} applies only to --detector=FILE.onnx; drop it.")
    if isinstance(name, DetectorAdapter) or detector_type is _DetectorType.ADAPTER:
        if weights or class_names:
            raise UserError(
                "An adapter sets its weights and classes; drop --weights and --class_names."
            )
        detector = _load_adapter(name, image_size)
    elif detector_type is _DetectorType.ONNX:
        if weights:
            raise UserError(f"{name} has its own weights; drop --weights.")
        size = (image_size, image_size) if image_size else None
        names = _read_optional_class_names(class_names)
        detector = onnx_yolo.load_onnx_yolo(Path(name).expanduser(), onnx_head, names, size)
    else:
        detector = _load_built_in(detector_type, name, weights, class_names, seed)
        if image_size:
            detector = detector.resize_input((image_size, image_size))
    if resize_mode is None:
        return detector
    return detector.copy_with_resize_mode(parse_resize_mode(resize_mode, "--resize"))


def _load_built_in(
    detector_type: _DetectorType | None,
    name: str,
    weights: str | None,
    class_names_file: str | None,
    seed: int,
) -> LoadedDetector:
    if detector_type is None:
        raise presets.build_unknown_name_error("--detector", name, DETECTOR_NAMES, _OTHER_FORMS)
    if detector_type is _DetectorType.YOLO:
        return presets.load_yolo(name, weights, class_names_file, seed=seed)
    if detector_type is _DetectorType.RUN:
        if weights or class_names_file:
            raise UserError(
                f"{name} has its own weights and classes; drop --weights and --class_names."
            )
        return read_detector_file(Path(name).expanduser() / presets.DETECTOR_FILE)
    names = _read_optional_class_names(class_names_file)
    if detector_type is _DetectorType.DETR:
        return load_detr(weights, names, seed)
    return loading.load_retinanet(name, weights, names, seed)


def _read_optional_class_names(file_name: str | None) -> tuple[str, ...] | None:
    return read_class_names(Path(file_name).expanduser()) if file_name else None


def _load_adapter(name: str | DetectorAdapter, image_size: int | None) -> DetectorAdapter:
    adapter = import_adapter(name, DetectorAdapter) if isinstance(name, str) else name
    if image_size and (size := (image_size, image_size)) != adapter.image_size:
        if not adapter.is_resizable:
            raise UserError(
                f"--image_size={image_size} differs from the adapter's {adapter.image_size}; "
                "drop the flag, or set size_multiple in the adapter."
            )
        adapter = adapter.resize_input(size)
    adapter.validate_outputs()
    return adapter


def load_gradient_source(detector: LoadedDetector) -> LoadedDetector:
    """Return `detector` if it is differentiable, or else load its surrogate.

    Raises:
        UserError: The surrogate is a black box too, or has none of the detector's classes.
    """
    if not isinstance(detector, NumPyDetector):
        return detector
    surrogate = SurrogateDetector(
        load_detector(detector.surrogate),
        detector.class_names,
        detector.image_size,
        detector.resize_mode,
    )
    if isinstance(surrogate.source, NumPyDetector) or not surrogate.class_mapping:
        raise UserError(
            f"The surrogate {detector.surrogate} has no gradient for your detector's classes; name "
            "a run of `apm-tf finetune` as the surrogate, or use --attacks=clean,noise,search:500."
        )
    if isinstance(surrogate.source, DetectorAdapter) and not surrogate.source.is_resizable:
        return surrogate  # which resizes the images instead
    return surrogate.resize_input(detector.image_size)


def require_trainable(detector: LoadedDetector, name: str) -> TrainableDetector:
    """Return `detector`, or raise a `UserError` that shows `name` if it has no training loss."""
    if not isinstance(detector, TrainableDetector):
        raise UserError(f"--detector={name} has no training loss; use a YOLO or a RetinaNet.")
    return detector
