import json

import av
import cv2
import numpy as np
import pytest
from apm_workflow_helpers import run_apm
from factories import load_simulated_dataset

from advdet.data.video_io import VideoReader, read_video
from advdet.errors import UserError


def write_video(path, frames, rate=4, rotation=0):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264rgb", rate, {"crf": "0"})
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], "rgb24"
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in [*(av.VideoFrame.from_ndarray(pixels, "rgb24") for pixels in frames), None]:
            container.mux(stream.encode(frame))
    return path


def read_with_opencv(path):
    capture, frames = cv2.VideoCapture(str(path)), []
    while capture.grab():
        frames.append(capture.retrieve()[1][..., ::-1])
    return frames


@pytest.fixture(scope="module")
def patched_video_run(tmp_path_factory):
    """The directory and JSON lines of `detect` on five frames, of which 2 and 3 have a patch."""
    root = tmp_path_factory.mktemp("video")
    clean = np.array(load_simulated_dataset(1).entries[0].load().image)[:, :191]
    patched = clean.copy()
    patched[20:60, 30:70] = np.random.default_rng(0).integers(0, 256, (40, 40, 3))
    path = write_video(root / "é a:b.MP4", [clean, clean, patched, patched, clean])
    flags = "--detector=demo", f"--data=video:{path}", "--defense=pretrained", "--image_size=320"
    run_apm("detect", *flags, f"--out={root}/out")
    return root / "out", list(map(json.loads, (root / "out/frames.jsonl").read_text().splitlines()))


def test_detect_raises_alarm_in_frames_with_patch(patched_video_run):
    _, lines = patched_video_run
    assert [(line["frame"], line["seconds"], line["alarm"]) for line in lines] == [
        (index, index / 4, index in (2, 3)) for index in range(5)
    ]


def test_detect_logs_patch_box_and_detections(patched_video_run):
    _, lines = patched_video_run
    np.testing.assert_allclose(lines[2]["suspected"][0]["bbox"], [30, 20, 40, 40], atol=9)
    assert lines[0]["detections"][0]["category"] in ("car", "pedestrian", "cyclist")


def test_detect_draws_mask_in_frames_with_alarm(patched_video_run):
    directory, lines = patched_video_run
    regions = [frame[25:55, 35:65] for frame in read_with_opencv(directory / "video.mp4")]
    red_minus_green = [np.mean(1.0 * region[..., 0] - region[..., 1]) for region in regions]
    assert [value > 80 for value in red_minus_green] == [line["alarm"] for line in lines]


def test_resume_refuses_video_changed_at_equal_size(apm, tiny_detector_flag, tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (2, 16, 24, 3), np.uint8)
    path = write_video(tmp_path / "a.mp4", list(frames))
    flags = tiny_detector_flag, f"--data=video:{path}", f"--out={tmp_path}/out"
    apm("detect", *flags)
    apm("detect", *flags)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1  # in the pixel data
    path.write_bytes(content)
    assert "the content of its data has changed" in apm("detect", *flags, status=2)


def test_read_video_samples_one_frame_per_second(tmp_path):
    frames = [np.full((16, 24, 3), 10 * index, np.uint8) for index in range(11)]
    dataset = read_video(write_video(tmp_path / "a.mkv", frames), ["car"])
    assert [entry.load().image.getpixel((0, 0))[0] for entry in dataset.entries] == [0, 40, 80]


def test_video_reader_rotates_as_opencv_does(tmp_path):
    frame = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
    path = write_video(tmp_path / "a.mp4", [frame], rotation=-90)
    (actual,) = VideoReader(path).read_frames()
    assert actual.image.size == (16, 24)
    np.testing.assert_array_equal(actual.image, read_with_opencv(path)[0])


@pytest.mark.parametrize("text", ["", "no video", "ffconcat version 1.0\nfile other.mp4\n"])
def test_video_reader_refuses_non_video_and_opens_no_other_file(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.mp4", [np.zeros((16, 24, 3), np.uint8)])
    (tmp_path / "a.mp4").write_text(text)
    with pytest.raises(UserError, match="not a readable video"):
        list(VideoReader(tmp_path / "a.mp4").read_frames())
