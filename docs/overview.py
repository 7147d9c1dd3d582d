"""Draws the README's image from the figures of one `evaluate`: `python docs/overview.py`."""

import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

import apm_tf

FIGURE_INDEX = 1
PANEL_SIZE, HEADING_HEIGHT, GAP = 320, 30, 4  # pixels
# Each tile's record index and panel index. A figure stacks the input, any mask, and the detections.
TILES = {"Clean": (0, 1), "Attacked": (1, 1), "The mask": (3, 1), "Defended": (3, 2)}


def draw_overview() -> Image.Image:
    """Evaluate no defense and `pretrained` on simulated scenes, and arrange `TILES` in a row."""
    size = len(TILES) * (PANEL_SIZE + GAP) - GAP, HEADING_HEIGHT + PANEL_SIZE
    overview = Image.new("RGB", size, "white")
    with tempfile.TemporaryDirectory() as output_directory:
        defenses, attacks = ["none", "pretrained"], ["clean", "pgd:30@none"]
        records = apm_tf.evaluate(
            "simulated", "demo", defenses, attacks, out=output_directory, limit=5
        )
        for column, (title, (record_index, panel_index)) in enumerate(TILES.items()):
            path = Path(output_directory, records[record_index]["figures"][FIGURE_INDEX])
            left, top = column * (PANEL_SIZE + GAP), panel_index * PANEL_SIZE
            with Image.open(path) as figure:
                panel = figure.crop((0, top, PANEL_SIZE, top + PANEL_SIZE))
            overview.paste(panel, (left, HEADING_HEIGHT))
            ImageDraw.Draw(overview).text((left + 2, 4), title, "black", font_size=18)
    return overview


if __name__ == "__main__":
    draw_overview().save(Path(__file__).with_suffix(".jpg"), quality=90)
