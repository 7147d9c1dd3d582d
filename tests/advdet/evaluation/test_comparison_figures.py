import numpy as np
import pytest
from PIL import ImageColor

from advdet.evaluation.clean_comparison import BoxComparison
from advdet.evaluation.coco_matching import BoxOutcomes
from advdet.evaluation.comparison_figures import (
    DETECTED_COLOR,
    FALSE_POSITIVE_COLOR,
    LOST_COLOR,
    draw_comparison,
)

IMAGES = [np.full((16, 16, 3), 0.5)] * 2


def find_color(figure, color):
    """Return the rows and columns of the pixels that have `color`."""
    return np.nonzero((np.asarray(figure) == ImageColor.getrgb(color)).all(-1))


def test_comparison_marks_lost_object_only_in_attacked_figure():
    box, false_positive = (50, 50, 150, 150), (200, 50, 300, 150, 0, 0.5)
    comparison = BoxComparison(
        BoxOutcomes([(*box, 0, 0)], [], [(*box, 0, 0.9)], []),
        BoxOutcomes([], [(*box, 0, 0)], [], [false_positive]),
    )
    clean, attacked = draw_comparison(IMAGES, comparison, (360, 180), ["person"])
    assert clean.size == attacked.size == (720, 360)
    for figure, color, left in [
        (clean, DETECTED_COLOR, 100),
        (attacked, LOST_COLOR, 100),
        (attacked, FALSE_POSITIVE_COLOR, 400),
    ]:
        rows, columns = find_color(figure.crop((0, 100, 720, 360)), color)  # without the labels
        assert (columns.min(), columns.max(), rows.max()) == pytest.approx(
            (left, left + 200, 200), abs=3
        )
    assert not find_color(clean, LOST_COLOR)[0].size
    assert not find_color(attacked, DETECTED_COLOR)[0].size


def test_comparison_puts_second_label_below_box():
    rows = [(100, 100, 140, 140, 0, 0), (150, 100, 190, 140, 0, 0)]
    comparison = BoxComparison(BoxOutcomes(rows, [], [], []), BoxOutcomes([], rows, [], []))
    _, attacked = draw_comparison(IMAGES, comparison, (720, 720), ["person"])
    for position in (102, 85), (152, 155):
        assert attacked.getpixel(position) == ImageColor.getrgb(LOST_COLOR)
    assert attacked.getpixel((120, 120)) == attacked.getpixel((170, 120)) == (128, 128, 128)


def test_comparison_labels_distinguish_accented_letters():
    outcomes = BoxOutcomes([], [(10, 10, 90, 90, 0, 0)], [], [])
    comparison = BoxComparison(outcomes, outcomes)
    figures = [draw_comparison(IMAGES, comparison, (100, 100), [name])[0] for name in "éè"]
    assert figures[0].tobytes() != figures[1].tobytes()


@pytest.mark.parametrize("original_size", [(100, 100), (5000, 2), (1, 1)])
def test_comparison_accepts_degenerate_boxes_and_any_class_name(original_size):
    rows = [(5, 5, 5, 5, 0, 0.5), (9, 9, 1, 1, 0, 0.5), (-50, -50, 900, 900, 0, 0.5)]
    outcomes = BoxOutcomes(rows, rows, rows, rows)
    names = ["{0}\n行人" * 20]
    figures = draw_comparison(IMAGES, BoxComparison(outcomes, outcomes), original_size, names)
    assert [max(figure.size) for figure in figures] == [720, 720]
