import pytest
from factories import build_tiny_detector

from advdet.errors import UserError
from apm_tf.detectors.adapters import NumPyDetector
from apm_tf.detectors.registry import (
    DETECTOR_NAMES,
    is_detector,
    load_detector,
    load_gradient_source,
)


def build_black_box(**options):
    return NumPyDetector(lambda _: ([], [], []), ["car"], 64, "demo", **options)


def test_load_detector_overrides_resize_mode():
    assert load_detector("demo", resize_mode="stretch").resize_mode == "stretch"
    assert (
        load_detector("yolov4-tiny", "random", resize_mode="letterbox").resize_mode == "letterbox"
    )


def test_load_detector_overrides_resize_mode_without_mutating_adapter():
    adapter = build_black_box(name="onnx", resize="stretch")
    detector = load_detector(adapter, resize_mode="letterbox")
    assert (detector.name, detector.resize_mode) == ("onnx", "letterbox")
    assert load_detector(adapter).resize_mode == "stretch"


def test_load_detector_rejects_unknown_resize_mode():
    with pytest.raises(UserError, match="--resize must be letterbox or stretch, received 'crop'"):
        load_detector("demo", resize_mode="crop")


def test_unknown_detector_error_lists_every_name():
    with pytest.raises(
        UserError, match=f"--detector=yolov9 is unknown; use {', '.join(DETECTOR_NAMES)}"
    ):
        load_detector("yolov9")


def test_is_detector_accepts_names_and_files_but_not_adapter_references(tmp_path):
    build_tiny_detector().save(tmp_path / "run/detector.npz")
    assert all(map(is_detector, [*DETECTOR_NAMES, "a.CFG", "a.keras", "a.ONNX", f"{tmp_path}/run"]))
    assert not any(map(is_detector, ["lgs", "module:function", str(tmp_path)]))


def test_surrogate_has_resize_mode_of_black_box():
    assert load_gradient_source(build_black_box(resize="stretch")).resize_mode == "stretch"


def test_load_detector_rejects_onnx_head_for_other_detector():
    with pytest.raises(UserError, match="--onnx_head=yolox applies only to --detector=FILE"):
        load_detector("demo", onnx_head="yolox")
