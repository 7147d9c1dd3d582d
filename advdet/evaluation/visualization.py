"""Figures: a column of images, one of which shows the detections."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from advdet.structures.boxes import Detections
from advdet.structures.image_detections import Found
from advdet.structures.records import DEFAULT_SCORE_THRESHOLD

PANEL_SIDE = 320  # pixels, of a square panel; others have the same area
_COLORS = ("#00e676", "#ffea00", "#00e5ff", "#ff80ab", "#ffab40", "#b388ff")

_load_font = cache(ImageFont.load_default)


def convert_to_pillow_image(pixels: np.ndarray) -> Image.Image:
    """Convert an array [H, W, 3] or [H, W, 1] in 0..1 to an 8-bit RGB image."""
    values = np.rint(np.broadcast_to(pixels, (*pixels.shape[:2], 3)) * 255)
    return Image.fromarray(values.astype(np.uint8))


def draw_figure(
    panels: Sequence[np.ndarray],
    detection_panel_index: int,
    detections: Detections,
    class_names: Sequence[str],
) -> Image.Image:
    """Stack one image's `panels` from top to bottom, and draw its `detections` [D, ...] on one."""
    height, width = panels[0].shape[:2]
    scale = PANEL_SIDE / (height * width) ** 0.5
    size = (round(width * scale), round(height * scale))
    images = [convert_to_pillow_image(panel).resize(size) for panel in panels]
    boxes, labels, scores = (c[detections.scores >= DEFAULT_SCORE_THRESHOLD] for c in detections)
    draw_boxes(
        images[detection_panel_index], Found.from_arrays(boxes * scale, scores, labels, class_names)
    )
    return Image.fromarray(np.concatenate([np.asarray(image) for image in images]))


def draw_boxes(image: Image.Image, detections: Found) -> None:
    """Draw labeled boxes on `image` in place, with the highest score on top."""
    canvas, zoom = ImageDraw.Draw(image), max(min(image.size) // 400, 1)
    for box, score, label, name in reversed(list(zip(*detections, strict=True))):
        (left, right), (top, bottom) = np.sort(box.reshape(2, 2).T).tolist()
        color = _COLORS[label % len(_COLORS)]
        canvas.rectangle((left, top, right, bottom), outline=color, width=2 * zoom)
        position, text = (max(left, 0) + 2, max(top - 12 * zoom, 0)), f"{name} {score:.2f}"
        canvas.text(
            position, text, color, _load_font(10 * zoom), stroke_width=1, stroke_fill="black"
        )
