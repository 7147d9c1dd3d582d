"""The rows of YOLO label files: boxes, polygons, oriented boxes or keypoints, all as boxes."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from advdet.data.box_validation import are_boxes_inside, warn_about_boxes_past_border
from advdet.data.datasets.yolo.config import YoloConfig
from advdet.data.entry import Annotations
from advdet.errors import UserError, wrap_parse_errors
from advdet.utils.file_io import read_text

type _Box = tuple[float, float, float, float]  # left, top, right, bottom, in fractions

_ROW_FORMAT = "'class center_x center_y width height'"
_DECIMAL_COMMA_ROW = re.compile(r"-?\d+(,\d+)?([\s;]+-?\d+(,\d+)?([eE]-?\d+)?){4,}[\s;]*")
_MIN_FRACTION, _MAX_FRACTION = -0.5, 1.5  # amodal boxes extend past the border
_MAX_PLAIN_VALUE_COUNT = 5  # a box, and a confidence or a track id
_KEYPOINT_MARGIN = 0.02  # of the image, around the box
_MIN_KEYPOINT_ROW_FRACTION = 0.8  # some objects have a keypoint outside their box


class _Row(NamedTuple):
    path: Path
    line_number: int
    label: int
    values: list[float]

    def build_error(self, cause: str) -> UserError:
        return UserError(f"{self.path}, line {self.line_number}, {cause}.")


def read_label_files(
    paths: Sequence[Path | None], class_count: int, config: YoloConfig | None
) -> list[Annotations]:
    """Return the boxes in each label file, in fractions of the image.

    A row is a class and then a box, a box with keypoints, or the points of a polygon or an oriented
    box, which give their bounds. A trailing confidence is ignored. One row cannot tell keypoints
    from a polygon, so that is decided for all files together.

    Args:
        paths: None stands for an image without objects.
        class_count: The number of named classes.
        config: The dataset's config, which may declare keypoints.

    Raises:
        UserError: A row is malformed or ambiguous.
    """
    rows_per_file = [_parse_rows(path, class_count) if path else [] for path in paths]
    long_rows = [
        row for rows in rows_per_file for row in rows if len(row.values) > _MAX_PLAIN_VALUE_COUNT
    ]
    has_polygons = bool(long_rows) and _are_polygons(long_rows, config)
    annotations = [
        Annotations.from_rows(
            path, ((_convert_row(row, has_polygons), row.label, False) for row in rows)
        )
        for path, rows in zip(paths, rows_per_file, strict=True)
    ]
    warn_about_boxes_past_border(
        (path, objects.xyxy, (1, 1)) for path, objects in zip(paths, annotations, strict=True)
    )
    return annotations


def _parse_rows(path: Path, class_count: int) -> list[_Row]:
    rows = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        line = line.partition("#")[0].strip()
        comma_replacement = "." if "," in line and _DECIMAL_COMMA_ROW.fullmatch(line) else " "
        if not (fields := line.replace(",", comma_replacement).replace(";", " ").split()):
            continue
        with wrap_parse_errors(f"{path}, line {line_number},", _ROW_FORMAT):
            if len(fields) < 5:
                raise ValueError(f"it has {len(fields)} fields")
            label, *values = map(float, fields)
            if not label.is_integer() or not 0 <= label < class_count:
                raise ValueError(
                    f"class {fields[0]} has no name, since there are {class_count} names and the "
                    "first is class 0; list the names in data.yaml or classes.txt"
                )
        rows.append(_Row(path, line_number, int(label), values))
    return rows


def _are_polygons(rows: Sequence[_Row], config: YoloConfig | None) -> bool:
    """Return whether rows of 6 or more values are polygons, and not boxes with more fields."""
    if config and config.keypoint_value_count is not None:
        value_count = 4 + config.keypoint_value_count
        for row in rows:
            if len(row.values) not in (value_count, value_count + 1):
                raise row.build_error(
                    f"has {len(row.values) + 1} fields, but `kpt_shape` in {config.path} "
                    f"requires {value_count + 1}; correct the row or `kpt_shape`"
                )
        return False
    if all(map(_has_visibility_flags, rows)) and (
        any(2 in row.values[6::3] for row in rows) or _have_keypoints_in_boxes(rows, 3)
    ):
        return False
    if all(map(_has_track_id, rows)) and any(row.values[5] > 1 for row in rows):
        return False
    # Ultralytics reads a data.yaml without `kpt_shape` as a declaration of polygons.
    if not (config and config.path.suffix.lower() != ".data") and (
        _have_keypoints_in_boxes(rows, 2) or _have_keypoints_in_boxes(rows, 3)
    ):
        raise rows[0].build_error(
            f"has {len(rows[0].values) + 1} fields, which may be a polygon or a box and keypoints; "
            "add a data.yaml with `names` and, if they are keypoints, `kpt_shape`"
        )
    odd_rows = [row for row in rows if len(row.values) % 2]
    if 0 < len(odd_rows) < len(rows):  # a confidence would be in every row
        raise odd_rows[0].build_error(
            f"has {len(odd_rows[0].values)} polygon coordinates; expected an even number"
        )
    return True


def _has_visibility_flags(row: _Row) -> bool:
    """Return whether the row is a box, (x, y, visibility) triples and at most one more value."""
    flags = row.values[6::3]
    return bool(flags) and len(row.values) % 3 != 0 and all(flag in (0, 1, 2) for flag in flags)


def _has_track_id(row: _Row) -> bool:
    """Return whether the row is a box, a confidence and a track id."""
    return len(row.values) == 6 and row.values[5].is_integer()


def _have_keypoints_in_boxes(rows: Sequence[_Row], dimension_count: int) -> bool:
    """Return whether the rows have one length, and most are a box around its keypoints."""
    keypoint_count, remainder = divmod(len(rows[0].values) - 4, dimension_count)
    if remainder > 1 or any(len(row.values) != len(rows[0].values) for row in rows):
        return False
    values = np.nan_to_num([row.values for row in rows]).clip(-2, 2)
    centers, half_sizes = values[:, None, :2], values[:, None, 2:4] / 2  # [N, 1, 2]
    keypoints = values[:, 4 : 4 + keypoint_count * dimension_count]
    keypoints = keypoints.reshape(len(rows), keypoint_count, dimension_count)[..., :2]
    is_in_box = (abs(keypoints - centers) <= half_sizes + _KEYPOINT_MARGIN).all(-1)
    is_unlabeled = (keypoints == 0).all(-1)
    is_box_in_image = (abs(centers - 0.5) + half_sizes <= 0.5 + _KEYPOINT_MARGIN).all((1, 2))
    is_plausible = (is_in_box | is_unlabeled).all(1) & is_box_in_image
    return bool(is_plausible.mean() >= _MIN_KEYPOINT_ROW_FRACTION)


def _convert_row(row: _Row, has_polygons: bool) -> _Box:
    is_polygon = has_polygons and len(row.values) > _MAX_PLAIN_VALUE_COUNT
    coordinates = row.values[: len(row.values) // 2 * 2 if is_polygon else 4]
    for value in coordinates:
        if not _MIN_FRACTION <= value <= _MAX_FRACTION:
            raise row.build_error(f"has the coordinate {value:g}; expected fractions of the image")
    if is_polygon:
        x, y = coordinates[::2], coordinates[1::2]
        box = min(x), min(y), max(x), max(y)
    else:
        box = _convert_center_box(coordinates)
    if len(row.values) == 5 and _has_leading_confidence(row.values):
        raise row.build_error(
            "has 6 fields, and its box fits the image only if the second is a confidence; "
            f"expected {_ROW_FORMAT}, with any confidence last"
        )
    if max(box[:2]) > 1 or min(box[2:]) < 0:
        raise row.build_error("has a box that is outside the image; correct or remove it")
    return box


def _convert_center_box(values: Sequence[float]) -> _Box:
    x, y, width, height = values
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _has_leading_confidence(values: Sequence[float]) -> bool:
    fits_first, fits_last = (
        are_boxes_inside(np.array([_convert_center_box(box)]), (1, 1))
        for box in (values[:4], values[1:])
    )
    return fits_last and not fits_first
