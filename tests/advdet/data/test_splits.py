from pathlib import Path

import pytest

from advdet.data.splits import group_by_split_directory, match_split, normalize_split_name


@pytest.mark.parametrize(
    ("name", "expected"),
    [("Valid", "val"), ("train2017", "train"), ("train:10", "train"), ("TrainVal", "trainval")],
)
def test_normalize_split_name_maps_spellings(name, expected):
    assert normalize_split_name(name) == expected


@pytest.mark.parametrize(
    ("preferences", "expected"),
    [(["test", "val"], "Val"), (["val2"], "val2"), (["training"], "train"), (["train:10"], None)],
)
def test_match_split_prefers_equal_name(preferences, expected):
    assert match_split(["train", "val2", "Val"], preferences) == expected


def test_group_by_split_directory_keeps_each_year_selectable():
    first, second = Path("set/val2014/a.jpg"), Path("set/val2017/b.jpg")
    groups = group_by_split_directory(Path("set"), [first, second, Path("set/c.jpg")])
    assert groups == {"val": [first, second], "val2014": [first], "val2017": [second]}
