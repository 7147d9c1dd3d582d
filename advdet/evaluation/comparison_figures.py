"""Large figures of one image, clean and attacked, with the ground truth and the lost objects."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from advdet.evaluation.clean_comparison import BoxComparison
from advdet.evaluation.coco_matching import BoxOutcomes
from advdet.evaluation.prediction_log import BoxRow
from advdet.evaluation.visualization import convert_to_pillow_image

FIGURE_SIDE = 720  # pixels, of the longer side
# The report's legend repeats these. They stay distinct with red-green color blindness.
DETECTED_COLOR, FALSE_POSITIVE_COLOR = "#4fc3f7", "#ffd600"
GROUND_TRUTH_COLOR, LOST_COLOR = "#ffffff", "#d50000"

_FONT_SIZE, _LABEL_HEIGHT, _LABEL_PADDING = 21, 28, 5  # pixels
_DASH_LENGTH = 10  # pixels
_MAX_LABEL_COUNT = 12  # more would cover the image
_MAX_FALSE_POSITIVE_LABEL_COUNT = 3


def draw_comparison(
    images: Sequence[np.ndarray],
    comparison: BoxComparison,
    original_size: tuple[int, int],
    class_names: Sequence[str],
) -> tuple[Image.Image, Image.Image]:
    """Draw the clean and the attacked figure, in the aspect ratio of `original_size`.

    Args:
        images: The clean and the attacked network input [h, w, 3] in 0..1, without padding.
        comparison: With boxes in pixels of `original_size`.
        original_size: The image's (width, height) in the dataset.
        class_names: By label.
    """
    clean, attacked = (_BoxCanvas(image, original_size, class_names) for image in images)
    clean.draw_outcomes(comparison.clean, [])
    attacked.draw_outcomes(comparison.attacked, comparison.lost_objects)
    return clean.image, attacked.image


class _BoxCanvas:
    """Draws boxes, and labels that do not overlap."""

    def __init__(
        self, pixels: np.ndarray, original_size: tuple[int, int], class_names: Sequence[str]
    ) -> None:
        self._scale, self._class_names = FIGURE_SIDE / max(original_size), class_names
        width, height = (max(round(side * self._scale), 1) for side in original_size)
        self.image = convert_to_pillow_image(pixels).resize((width, height))
        self._draw, self._font = ImageDraw.Draw(self.image), _load_font()
        self._label_boxes: list[list[float]] = []
        self._object_boxes: list[list[float]] = []

    def draw_outcomes(self, outcomes: BoxOutcomes, lost_objects: Sequence[BoxRow]) -> None:
        for row in outcomes.false_positives:
            self._draw.rectangle(self._scale_box(row), outline=FALSE_POSITIVE_COLOR, width=2)
        for row in outcomes.true_positives:
            self._draw.rectangle(self._scale_box(row), outline=DETECTED_COLOR, width=4)
        for row in lost_objects:
            self._draw.rectangle(self._scale_box(row), outline=LOST_COLOR, width=7)
        for row in (*outcomes.detected_objects, *outcomes.missed_objects):
            self._draw_dashed_box(row)
            self._object_boxes.append(self._scale_box(row))
        # Labels are placed in order of importance, since their number is limited.
        for row in lost_objects:
            self._draw_label(row, "LOST: {name}", LOST_COLOR)
        for row in outcomes.true_positives:
            self._draw_label(row, "{name} {score:.2f}", DETECTED_COLOR)
        for row in outcomes.missed_objects:
            if row not in lost_objects:
                self._draw_label(row, "missed: {name}", GROUND_TRUTH_COLOR)
        false_positives = sorted(outcomes.false_positives, key=lambda row: -row[5])
        for row in false_positives[:_MAX_FALSE_POSITIVE_LABEL_COUNT]:
            self._draw_label(row, "false: {name} {score:.2f}", FALSE_POSITIVE_COLOR)

    def _scale_box(self, row: BoxRow) -> list[float]:
        """Return xyxy in the figure's pixels, ordered and clipped to the figure."""
        corners = np.sort(np.reshape(row[:4], (2, 2)) * self._scale, axis=0)
        return corners.clip(0, np.subtract(self.image.size, 1)).ravel().tolist()

    def _draw_dashed_box(self, row: BoxRow) -> None:
        """Alternate white and black dashes, which are visible on any background."""
        left, top, right, bottom = self._scale_box(row)
        corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
        for start, end in pairwise([*corners, corners[0]]):
            dash_count = max(round(np.abs(end - start).sum() / _DASH_LENGTH), 1)
            points = np.linspace(start, end, dash_count + 1).tolist()
            for index, (point, next_point) in enumerate(pairwise(points)):
                color = "black" if index % 2 else GROUND_TRUTH_COLOR
                self._draw.line([*point, *next_point], color, width=2)

    def _draw_label(self, row: BoxRow, template: str, color: str) -> None:
        if len(self._label_boxes) == _MAX_LABEL_COUNT:
            return
        text = template.format(name=" ".join(self._class_names[row[4]].split()), score=row[5])
        width = self._font.getlength(text) + 2 * _LABEL_PADDING
        may_cover_objects = color != FALSE_POSITIVE_COLOR
        if label_box := self._find_label_box(self._scale_box(row), width, may_cover_objects):
            self._label_boxes.append(label_box)
            self._draw.rectangle(label_box, color)
            position = label_box[0] + _LABEL_PADDING, label_box[1] + _LABEL_HEIGHT / 2
            text_color = "white" if color == LOST_COLOR else "black"
            self._draw.text(position, text, text_color, self._font, anchor="lm")

    def _find_label_box(
        self, box: Sequence[float], width: float, may_cover_objects: bool
    ) -> list[float] | None:
        """Return a free xyxy above `box`, below it or inside it, covering no object if possible."""
        left = max(min(box[0], self.image.width - width), 0)
        tops = [box[1] - _LABEL_HEIGHT - 1, box[3] + 1, *range(round(box[1]), round(box[3]), 4)]
        candidates = [
            [left, top, left + width, top + _LABEL_HEIGHT]
            for top in tops
            if 0 <= top <= self.image.height - _LABEL_HEIGHT
        ]
        free = [c for c in candidates if not _has_overlap(c, self._label_boxes)]
        uncovering = [c for c in free if not _has_overlap(c, self._object_boxes)]
        return next(iter(uncovering or (free if may_cover_objects else [])), None)


def _load_font() -> ImageFont.FreeTypeFont:
    """Load Matplotlib's DejaVu Sans, since Pillow's default font has no accented letters."""
    import matplotlib  # slow to import, and only attacked cases need it

    path = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    return ImageFont.truetype(path, _FONT_SIZE)


def _has_overlap(box: Sequence[float], others: Sequence[Sequence[float]]) -> bool:
    return any(
        box[0] <= right and left <= box[2] and box[1] <= bottom and top <= box[3]
        for left, top, right, bottom in others
    )
