import re

import numpy as np
import pytest
from factories import read_records
from PIL import Image

from apm_tf.training.printable_patch import read_palette


def test_read_palette_returns_image_colors(tmp_path):
    Image.fromarray(np.uint8([[[255, 0, 51], [0, 102, 0]]])).save(tmp_path / "chart.png")
    colors = sorted(read_palette(tmp_path / "chart.png").tolist())
    np.testing.assert_allclose(colors, [[0, 0.4, 0], [1, 0, 0.2]])


@pytest.mark.slow
def test_patch_command_writes_effective_printable_patch(apm, tmp_path):
    training_flags = "--limit=24", "--steps=70", "--batch_size=4", "--validations=1", "--cells=12"
    print_flags = "--centimetres=21", "--patch_aspect=1.44"
    apm("patch", *training_flags, *print_flags, "--defenses=none", f"--out={tmp_path}")

    clean, noise, digital, printed = read_records(tmp_path).values()
    assert clean["images"] == 24
    assert max(digital["ap50"], printed["ap50"]) < noise["ap50"]
    assert printed["success"]["hide"]["rate"] > 2 * noise["success"]["hide"]["rate"] > 0

    with Image.open(tmp_path / "patch.png") as png:
        assert png.width / png.info["dpi"][0] * 2.54 == pytest.approx(21, abs=0.01)
        assert 25 <= np.min(png.convert("RGB")) < 60 < 200 < np.max(png.convert("RGB")) <= 230
    pdf = (tmp_path / "patch.pdf").read_bytes()
    page_size_points = np.float64(re.search(rb"/MediaBox \[ 0 0 (\S+) (\S+)", pdf).groups())
    assert page_size_points / 72 * 2.54 == pytest.approx([21, 21 * 1.44], abs=0.05)
    assert b"DCTDecode" not in pdf  # no lossy JPEG compression
