"""The named YOLO detectors, and loading of any YOLO."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from advdet.data.class_names import get_default_class_names, read_class_names
from advdet.data.preprocessing import ResizeMode
from advdet.detectors.yolo import architectures, darknet
from advdet.detectors.yolo.config import YoloArchitecture
from advdet.detectors.yolo.detector import YoloDetector
from advdet.errors import UserError
from advdet.utils.download import download_if_missing

DETECTOR_FILE = "detector.npz"  # in a run directory
DEMO_WEIGHTS_PATH = Path(__file__).parents[2] / "assets" / "demo.npz"

_QIUQIU_URL = "https://raw.githubusercontent.com/dog-qiuqiu"
_FASTEST_URL = (
    f"{_QIUQIU_URL}/Yolo-Fastest/96a2900d163196c396e73f3fdab04ca4dd9a2f70"
    "/ModelZoo/yolo-fastest-1.1_coco"
)
_MOBILENET_URL = (
    f"{_QIUQIU_URL}/MobileNet-Yolo/86c05bfc4e508d54a459a469faecc35a113454c1"
    "/MobileNetV2-YOLOv3-Nano/COCO"
)
_REDMON_URLS = ("https://data.pjreddie.com/files", "https://pjreddie.com/media/files")
_BOCHKOVSKIY_URL = "https://github.com/AlexeyAB/darknet/releases/download"
_HANK_AI_URL = "https://github.com/hank-ai/darknet/releases/download/v2.0"  # a maintained Darknet


@dataclass(frozen=True)
class _RemoteFile:
    name: str
    mirrors: tuple[str, ...]  # directory URLs, tried in order
    sha256: str

    def download(self) -> Path:
        urls = [f"{mirror}/{self.name}" for mirror in self.mirrors]
        return download_if_missing(f"darknet/{self.name}", urls, self.sha256)

    def read_cfg(self) -> YoloArchitecture:
        return darknet.read_cfg(self.download())


@dataclass(frozen=True)
class _YoloPreset:
    build_architecture: Callable[[], YoloArchitecture]
    # Redmon's Darknet letterboxes. AlexeyAB's fork, which trained the other weights, stretches.
    resize_mode: ResizeMode
    weights: _RemoteFile | None = None


_PRESETS = {
    "yolo-fastest-xl": _YoloPreset(
        _RemoteFile(
            "yolo-fastest-1.1-xl.cfg",
            (_FASTEST_URL,),
            "c458427acc4fbeabceff4528ef7b65b066c0308ce599460f8ba299eba63abad3",
        ).read_cfg,
        "stretch",
        _RemoteFile(
            "yolo-fastest-1.1-xl.weights",
            (_FASTEST_URL,),
            "fac5fb41786c1f38f04972a658443b189f48720d7d117f9a044100e98a35b0c5",
        ),
    ),
    "yolo-fastest": _YoloPreset(
        _RemoteFile(
            "yolo-fastest-1.1.cfg",
            (_FASTEST_URL,),
            "f6df5775c1e862998cf69046eba9265be3ae84dfe8b2caab7529823f0795bf70",
        ).read_cfg,
        "stretch",
        _RemoteFile(
            "yolo-fastest-1.1.weights",
            (_FASTEST_URL,),
            "1c445c42bbd6df63edea2cc69f99667b5650d663ca11e34b116240740cd42890",
        ),
    ),
    "mobilenet-yolov3": _YoloPreset(
        _RemoteFile(
            "MobileNetV2-YOLOv3-Nano-coco.cfg",
            (_MOBILENET_URL,),
            "f9c93b9167275c94975984c8b1d8adbff990f2e3a983adc79d02e748d6ed763b",
        ).read_cfg,
        "stretch",
        _RemoteFile(
            "MobileNetV2-YOLOv3-Nano-coco.weights",
            (_MOBILENET_URL,),
            "60a6c2a86735fd39ff54d61f9a16f3ac3fe24a8b2e0d7740585bf2b54a5db81a",
        ),
    ),
    "yolov3": _YoloPreset(
        architectures.build_yolov3,
        "letterbox",
        _RemoteFile(
            "yolov3.weights",
            (*_REDMON_URLS, _HANK_AI_URL),
            "523e4e69e1d015393a1b0a441cef1d9c7659e3eb2d7e15f793f060a21b32f297",
        ),
    ),
    "yolov3-tiny": _YoloPreset(
        architectures.build_yolov3_tiny,
        "letterbox",
        _RemoteFile(
            "yolov3-tiny.weights",
            (*_REDMON_URLS, _HANK_AI_URL),
            "dccea06f59b781ec1234ddf8d1e94b9519a97f4245748a7d4db75d5b7080a42c",
        ),
    ),
    "yolov3-spp": _YoloPreset(
        partial(architectures.build_yolov3, spp=True),
        "letterbox",
        _RemoteFile(
            "yolov3-spp.weights",
            _REDMON_URLS,
            "87a1e8c85c763316f34e428f2295e1db9ed4abcec59dd9544f8052f50de327b4",
        ),
    ),
    "yolov4": _YoloPreset(
        architectures.build_yolov4,
        "stretch",
        _RemoteFile(
            "yolov4.weights",
            (f"{_BOCHKOVSKIY_URL}/darknet_yolo_v3_optimal", f"{_BOCHKOVSKIY_URL}/yolov4"),
            "e8a4f6c62188738d86dc6898d82724ec0964d0eb9d2ae0f0a9d53d65d108d562",
        ),
    ),
    "yolov4-tiny": _YoloPreset(
        architectures.build_yolov4_tiny,
        "stretch",
        _RemoteFile(
            "yolov4-tiny.weights",
            (f"{_BOCHKOVSKIY_URL}/darknet_yolo_v4_pre", _HANK_AI_URL),
            "cf9fbfd0f6d4869b35762f56100f50ed05268084078805f0e7989efe5bb8ca87",
        ),
    ),
    "yolov3-small": _YoloPreset(architectures.build_yolov3_small, "letterbox"),
}
YOLO_NAMES = ("demo", *_PRESETS)


def is_cfg_path(path: Path) -> bool:
    """Return whether `path` has the suffix of a Darknet cfg."""
    return path.suffix.lower() == ".cfg"


def build_unknown_name_error(
    flag_name: str, name: str, known_names: Sequence[str], other_forms: Sequence[str] = ()
) -> UserError:
    """Build the error for an unknown detector `name`, which lists every accepted value."""
    accepted = ", ".join([*known_names, "a Darknet .cfg", *other_forms])
    return UserError(
        f"{flag_name}={name} is unknown; use {accepted}, "
        f"or a finished run directory with a {DETECTOR_FILE}."
    )


def load_yolo(
    name: str,
    weights: str | None = None,
    class_names: str | None = None,
    image_size: int | None = None,
    seed: int = 0,
    *,
    flag_name: str = "--detector",
) -> YoloDetector:
    """Load a frozen YOLO, with the resize mode that it was trained with.

    Args:
        name: One of `YOLO_NAMES`, a Darknet .cfg, or a run directory.
        weights: A Darknet weights file, or "random". Defaults to the published or stored weights.
        class_names: A file with one class name per line.
        image_size: The input's side length in pixels. Defaults to the detector's.
        seed: Seeds random weights.
        flag_name: The flag that supplied `name`, for error messages.

    Raises:
        UserError: `name` is unknown or has no weights, or a file is invalid.
    """
    path = Path(name).expanduser()
    names = read_class_names(Path(class_names).expanduser()) if class_names else None

    def build_detector(
        architecture: YoloArchitecture, names: Sequence[str] | None, published: _RemoteFile | None
    ) -> YoloDetector:
        names = names or get_default_class_names(architecture.class_count)
        if weights == "random":
            return YoloDetector.create_untrained(architecture, names, seed)
        if weights:
            weights_path = Path(weights).expanduser()
        elif published:
            weights_path = published.download()
        else:
            raise UserError(f"{flag_name}={name} needs --weights=FILE, or --weights=random.")
        network = darknet.read_weights(weights_path, architecture.graph)
        return YoloDetector(architecture, network, names)

    if preset := _PRESETS.get(name):
        architecture = replace(preset.build_architecture(), resize_mode=preset.resize_mode)
        detector = build_detector(architecture, names, preset.weights)
    elif is_cfg_path(path):
        detector = build_detector(darknet.read_cfg(path), names, None)
    elif name == "demo" or (path / DETECTOR_FILE).is_file():
        saved = YoloDetector.load(DEMO_WEIGHTS_PATH if name == "demo" else path / DETECTOR_FILE)
        names = names or saved.class_names
        if weights:
            detector = build_detector(saved.architecture, names, None)
        else:
            detector = YoloDetector(saved.architecture, saved.network, names)
    else:
        raise build_unknown_name_error(flag_name, name, YOLO_NAMES)
    detector.network.freeze()
    return detector.resize_input((image_size, image_size)) if image_size else detector
