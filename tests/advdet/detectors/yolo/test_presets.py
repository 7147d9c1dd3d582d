import pytest
from factories import build_tiny_detector

from advdet.detectors.yolo.presets import DETECTOR_FILE, load_yolo
from advdet.errors import UserError


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("demo", "letterbox"),
        ("yolov3-small", "letterbox"),
        ("yolov3-tiny", "letterbox"),
        ("yolov4-tiny", "stretch"),
        pytest.param("yolov3", "letterbox", marks=pytest.mark.slow),
        pytest.param("yolov3-spp", "letterbox", marks=pytest.mark.slow),
        pytest.param("yolov4", "stretch", marks=pytest.mark.slow),
    ],
)
def test_load_yolo_sets_resize_mode_of_built_architecture(name, expected):
    assert load_yolo(name, "random").resize_mode == expected


@pytest.mark.parametrize("name", ["yolo-fastest", "yolo-fastest-xl", "mobilenet-yolov3"])
@pytest.mark.usefixtures("data_directory")
def test_load_yolo_stretches_for_published_cfg(name):
    assert load_yolo(name).resize_mode == "stretch"


@pytest.mark.parametrize("weights", [None, "random"])
def test_load_yolo_restores_resize_mode_of_run(weights, tmp_path):
    build_tiny_detector().copy_with_resize_mode("stretch").save(tmp_path / DETECTOR_FILE)
    assert load_yolo(str(tmp_path), weights, image_size=32).resize_mode == "stretch"


@pytest.mark.parametrize(
    ("name", "message"), [("yolov9", "is unknown; use demo, "), ("yolov3-small", "needs --weights")]
)
def test_load_yolo_error_names_flag(name, message):
    with pytest.raises(UserError, match=f"--init={name} {message}"):
        load_yolo(name, flag_name="--init")
