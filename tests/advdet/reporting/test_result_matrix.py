import pytest

from advdet.reporting.result_matrix import MatrixLayout, group_records

LAYOUT = MatrixLayout(column_field="name", setting_fields=("extra",))
RECORD = {"name": "a", "attack": "clean", "images": 20, "data": "coco", "data_fingerprint": "s1"}


def group_overrides(*overrides):
    return group_records([RECORD | fields for fields in overrides], LAYOUT)


@pytest.mark.parametrize(
    ("fields1", "fields2"),
    [
        ({}, {"resize": "letterbox"}),
        ({"split": None}, {"split": "test"}),
        ({}, {"data_fingerprint": "s1.c1"}),
        ({"data_fingerprint": "s1.c1"}, {}),
        ({}, {"unscored": 0}),
        ({}, {"undeclared": 1}),
    ],
)
def test_group_records_joins_equivalent_settings(fields1, fields2):
    (matrix,) = group_overrides(fields1, fields2 | {"name": "b"})
    assert matrix.columns == ["a", "b"]


@pytest.mark.parametrize(
    ("fields1", "fields2"),
    [
        ({}, {"resize": "stretch"}),
        ({}, {"data_fingerprint": "s2"}),
        ({}, {"data_fingerprint": "s2.c1"}),
        ({"data_fingerprint": "s1.c1"}, {"data_fingerprint": "s1.c2"}),
        ({"data_fingerprint": "", "split": "val"}, {"data_fingerprint": "", "split": "test"}),
        ({"seed": 0}, {"seed": 1}),
        ({"image_size": [96, 96]}, {"image_size": [96, 128]}),
        ({"precision": "float32"}, {"precision": "mixed"}),
        ({}, {"unscored": 2}),
        ({}, {"extra": "x"}),
    ],
)
def test_group_records_separates_different_settings(fields1, fields2):
    assert len(group_overrides(fields1, fields2)) == 2


def test_group_records_isolates_ambiguous_short_fingerprint():
    matrices = group_overrides({"data_fingerprint": "s1.c1"}, {}, {"data_fingerprint": "s1.c2"})
    assert len(matrices) == 3


def test_matrix_numbers_columns_with_same_name_and_different_weights():
    (matrix,) = group_overrides(
        {"weights": "w1", "ap": 1},
        {"weights": "w2", "ap": 2},
        {"weights": "w1", "ap": 3, "attack": "pgd"},
    )
    assert matrix.columns == ["a", "a (2)"]
    rows = matrix.format_rows(lambda record: str(record["ap"]))
    assert rows == [["clean", "1", "2"], ["pgd", "3", ""]]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"split": "val"}, "coco (val), 20 images"),
        ({"images": 1}, "coco, 1 image"),
        ({"resize": "stretch"}, "coco, 20 images, resize=stretch"),
    ],
)
def test_describe_data_states_setting(fields, expected):
    (matrix,) = group_overrides(fields)
    assert matrix.describe_data() == expected


@pytest.mark.parametrize(("image_count", "expected"), [(9, False), (10, True)])
def test_has_intervals_requires_ten_images(image_count, expected):
    (matrix,) = group_overrides({"images": image_count, "ap50_interval": [0.1, 0.2]})
    assert matrix.has_intervals == expected
