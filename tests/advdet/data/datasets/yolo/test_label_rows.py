import pytest
from dataset_factories import load_named_boxes, load_split, write_files

from advdet.errors import UserError

BOX = [10, 12, 30, 18]


def load_rows(root, text, config=None):
    write_files(root, {"a.png": None, "a.txt": text} | ({"data.yaml": config} if config else {}))
    return load_named_boxes(load_split(f"yolo:{root}"))


@pytest.mark.parametrize(
    "text",
    [
        "2 0.5 0.5 0.5 0.2\n",
        "\ufeff\r\n2.0\t.5\t.5\t5e-1\t.2  \r\n\r\n",
        "# cars\n2,0.5,0.5,0.5,0.2",
        "2 0,5 0,5 0,5 0,2",
        "2;0,5;0,5;0,5;0,2",
        "2 0.5 0.5 0.5 0.2 0.93",  # confidence
        "2 0.5 0.5 0.5 0.2 17",  # track id
        "2 0.5 0.5 0.5 0.2 0.93 17",  # both
        "2 0.5 0.5 0.5 0.2 0.5 0.5 2 0 0 0",  # keypoints
        "2 0.5 0.5 0.5 0.2 0.5 0.5 1 0.4 0.5 1",  # occluded keypoints
        "2 0.25 0.4 0.75 0.4 0.5 0.6",  # polygon
        "2 0.25 0.4 0.75 0.4 0.5 0.6 0.93",  # polygon and confidence
        "2 0.25 0.5 0.7 0.4 0.75 0.5 0.3 0.6",  # oriented box
    ],
)
def test_read_label_files_converts_row_to_box(text, tmp_path):
    assert load_rows(tmp_path, text) == [("car", BOX)]


def test_read_label_files_accepts_boxes_mixed_with_polygons(tmp_path):
    rows = load_rows(tmp_path, "0 0.5 0.5 0.5 0.2\n0 0.6 0.2 0.9 0.2 0.75 0.8")
    assert rows == [("person", BOX), ("person", [24, 6, 36, 24])]


@pytest.mark.parametrize(
    ("field", "expected_box"), [("kpt_shape: [2, 2]", BOX), ("", [16, 6, 24, 15])]
)
def test_read_label_files_resolves_ambiguous_row_from_config(field, expected_box, tmp_path):
    rows = load_rows(tmp_path, "0 0.5 0.5 0.5 0.2 0.4 0.5 0.6 0.5", f"names: [hand]\n{field}")
    assert rows == [("hand", expected_box)]


def test_read_label_files_checks_rows_against_keypoint_shape(tmp_path):
    with pytest.raises(UserError, match=r"line 1, has 8 fields, but `kpt_shape`.*requires 56"):
        load_rows(tmp_path, "0 0.5 0.5 0.5 0.2 0.4 0.5 2", "names: [a]\nkpt_shape: [17, 3]")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0 20 15 10 10", "fractions"),
        ("0 1 1 30 1 15 20", "fractions"),
        ("0 .5 .5 .1", "4 fields"),
        ("80 .5 .5 .1 .1", "no name"),
        ("car .5 .5 .1 .1", "'car' is not a number"),
        ("0 1.4 .5 .1 .1", "outside the image"),
        ("0 0.98 0.5 0.5 0.2 0.2", "the second is a confidence"),
        ("0 0.5 0.5 0.5 0.2 0.4 0.5 0.6 0.5", "a polygon or a box and keypoints"),
        ("0 .1 .1 .5 .1 .6 .4 .5\n0 .1 .1 .5 .1 .6 .4", "7 polygon coordinates"),
    ],
)
def test_read_label_files_names_line_of_invalid_row(text, cause, tmp_path):
    with pytest.raises(UserError, match=rf"a\.txt, line 2.*{cause}"):
        load_rows(tmp_path, f"\n{text}")
