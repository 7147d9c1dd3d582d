import numpy as np
import pytest
from dataset_factories import write_rotated_image
from factories import write_random_image
from PIL import Image

from advdet.data.image_io import convert_to_rgb_image, find_images, read_image, verify_image_file
from advdet.errors import UserError


@pytest.mark.parametrize(
    ("mode", "value", "name"),
    [
        ("L", 200, "a.png"),
        ("RGBA", (200, 200, 200, 255), "a.png"),
        ("I;16", 200 * 257, "a.png"),
        ("CMYK", (0, 0, 0, 55), "a.tif"),
        ("CMYK", (0, 0, 0, 55), "a.jpg"),
        ("LA", (200, 9), "a.png"),
        ("I;16B", 200 * 257, "a.tif"),
        ("I;16", 200 * 257, "a.pgm"),
        ("P", (200, 200, 200), "a.png"),
        ("RGB", (200, 200, 200), "a.webp"),
        ("RGB", (200, 200, 200), "a.avif"),
    ],
)
def test_read_image_converts_modes_to_8_bit_rgb(mode, value, name, tmp_path):
    Image.new(mode, (3, 2), value).save(tmp_path / name)
    np.testing.assert_allclose(read_image(tmp_path / name), np.full((2, 3, 3), 200), atol=1)


@pytest.mark.parametrize("function", [read_image, verify_image_file])
@pytest.mark.parametrize(
    ("mode", "image_format", "cause"),
    [("F", "TIFF", "no known range"), ("RGB", "EPS", "its format is none of JPEG")],
)
def test_decoding_rejects_floats_and_postscript(function, mode, image_format, cause, tmp_path):
    Image.new(mode, (3, 2)).save(tmp_path / "a.jpg", image_format)
    with pytest.raises(UserError, match=cause):
        function(tmp_path / "a.jpg")


def test_read_image_rejects_pixel_count_from_header(tmp_path):
    (tmp_path / "a.pgm").write_text("P5 13000 13000 255\n")
    with pytest.raises(UserError, match="the limit"):
        read_image(tmp_path / "a.pgm")


def test_find_images_skips_hidden_and_unsupported_files(tmp_path, capsys):
    for name in "a b é.JPG", "c.jfif", ".DS_Store", "._c.jfif", "Thumbs.db", "d.HEIC":
        (tmp_path / name).touch()
    assert [path.name for path in find_images(tmp_path)] == ["a b é.JPG", "c.jfif"]
    assert "1 HEIC" in capsys.readouterr().err


def test_read_image_applies_exif_unless_stored_size_is_stated(tmp_path):
    path = write_rotated_image(tmp_path / "a.jpg")
    assert read_image(path).size == (30, 40)
    assert read_image(path, stated_size=(40, 30)).size == (40, 30)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif"])
def test_verify_image_file_reports_size_that_read_image_returns(suffix, tmp_path):
    path = write_rotated_image(tmp_path / f"a.{suffix}")
    assert verify_image_file(path).upright == read_image(path).size == (30, 40)


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp", "tif", "avif"])
def test_verify_image_file_rejects_truncated_file(suffix, tmp_path):
    path = write_random_image(tmp_path / f"a.{suffix}", (160, 120))
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(UserError, match="is not a readable image"):
        verify_image_file(path)


def test_convert_to_rgb_image_reports_range_of_floats():
    with pytest.raises(UserError, match=r"float32 and range \[0, 255\]"):
        convert_to_rgb_image(np.array([[0, 255]], np.float32))
