import numpy as np
import pytest
from dataset_factories import get_entry_names, load_split, write_files
from factories import format_voc_annotation, write_random_image

from advdet.data.registry import TRAINING_SPLITS
from advdet.errors import UserError


def write_devkit(root, lists):
    """Write the lists in ImageSets/Main, and an annotated image for each line."""
    for split, stems in lists.items():
        write_files(root, {f"ImageSets/Main/{split}.txt": "\n".join(stems)})
        for stem in stems:
            annotation = format_voc_annotation("dog")
            write_files(
                root, {f"Annotations/{stem}.xml": annotation, f"JPEGImages/{stem}.jpg": None}
            )


def test_read_voc_reads_devkit_layout(tmp_path):
    for stem, name in ("a", "dog"), ("b", "Café"):
        write_files(tmp_path, {f"Annotations/{stem}.xml": format_voc_annotation(name)})
        write_files(
            tmp_path, {f"JPEGImages/{stem}.jpg": None, f"SegmentationClass/{stem}.png": None}
        )
    write_files(
        tmp_path, {"ImageSets/Main/train.txt": "a\n", "ImageSets/Main/val.txt": "\r\nb \r\n"}
    )
    training, test = load_split(f"voc:{tmp_path}", TRAINING_SPLITS), load_split(f"voc:{tmp_path}")
    assert training.class_names == test.class_names == ("café", "dog", "person")
    (entry,) = test.entries
    xyxy, labels, crowd = entry.load().annotations
    assert entry.name == "JPEGImages/b.jpg"
    np.testing.assert_array_equal(xyxy, [[2, 3, 20, 25], [0, 0, 40, 30]])
    assert (labels.tolist(), crowd.tolist()) == ([0, 2], [False, True])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_read_voc_reads_labeling_tool_layout(encoding, tmp_path):
    text = format_voc_annotation("dog").replace(">40</width", ">0</width").replace("xmin", "XMin")
    for split in "train", "valid":
        write_random_image(tmp_path / split / "my é.JPG")
        (tmp_path / split / "my é.XML").write_text(text, encoding)
    (tmp_path / "valid/._my é.XML").write_bytes(b"\0\5")
    (entry,) = load_split(f"voc:{tmp_path}").entries
    assert entry.name == "valid/my é.JPG"
    np.testing.assert_array_equal(entry.load().annotations.xyxy[0], [2, 3, 20, 25])


def test_read_voc_concatenates_lists_of_several_years(tmp_path):
    write_devkit(tmp_path / "VOCdevkit/VOC2007", {"train": ["a"], "val": ["c", "b"]})
    write_devkit(tmp_path / "VOCdevkit/VOC2012", {"train": ["b"], "val": ["a"]})
    assert get_entry_names(load_split(f"voc:{tmp_path}")) == [
        "VOCdevkit/VOC2007/JPEGImages/c.jpg",
        "VOCdevkit/VOC2007/JPEGImages/b.jpg",
        "VOCdevkit/VOC2012/JPEGImages/a.jpg",
    ]


def test_read_voc_lists_splits_for_unknown_split(tmp_path):
    write_devkit(tmp_path / "VOC2007", {"train": ["a"], "val": ["b"]})
    write_files(tmp_path, {"VOC2007/ImageSets/Main/dog_train.txt": "a  1\n"})
    with pytest.raises(UserError, match=r"no holdout split; set --split to one of: train, val\.$"):
        load_split(f"voc:{tmp_path}", ["holdout"])


def test_read_voc_skips_unlabeled_test_list(tmp_path):
    write_devkit(tmp_path, {"train": ["a"], "val": ["b"]})
    write_files(tmp_path, {"ImageSets/Main/test.txt": "c\n", "JPEGImages/c.jpg": None})
    assert load_split(f"voc:{tmp_path}").split == "val"


@pytest.mark.parametrize("split", ["Test", "test"])
def test_read_voc_matches_list_names_in_any_letter_case(split, tmp_path):
    write_devkit(tmp_path, {"Train": ["a"], "Test": ["b"]})
    dataset = load_split(f"voc:{tmp_path}", [split])
    assert (dataset.split, get_entry_names(dataset)) == ("test", ["JPEGImages/b.jpg"])


def test_read_voc_resolves_list_entries_with_subdirectories(tmp_path):
    write_devkit(tmp_path, {"train": ["x/a"], "val": ["y/a", "a"]})
    assert get_entry_names(load_split(f"voc:{tmp_path}")) == [
        "JPEGImages/y/a.jpg",
        "JPEGImages/a.jpg",
    ]


def test_read_voc_treats_default_subset_as_no_split(tmp_path):
    write_devkit(tmp_path, {"default": ["a"]})
    assert load_split(f"voc:{tmp_path}").split is None


def test_read_voc_ignores_link_to_year_directory(tmp_path):
    write_devkit(tmp_path / "VOC2007", {"train": ["a"], "val": ["b"]})
    (tmp_path / "VOC").symlink_to("VOC2007")
    assert get_entry_names(load_split(f"voc:{tmp_path}")) == ["VOC2007/JPEGImages/b.jpg"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("</annotation>", "", "not a Pascal VOC annotation"),
        ("<xmax>20</xmax>", "", "lacks 'bndbox/xmax'"),
        ("<xmax>20<", "<xmax>1<", "inverted"),
        ("<xmax>20<", "<xmax>n/a<", "'n/a' is not a number"),
        ("<difficult>1<", "<difficult>maybe<", "expected 0 or 1"),
        ("<annotation>", '<!DOCTYPE a [<!ENTITY x SYSTEM "a.jpg">]><annotation>&x;', "entity"),
        ("<annotation>", "<annotation>" + " " * 4_000_000, "the limit"),
    ],
    ids=range(7),
)
def test_read_voc_names_malformed_file(old, new, cause, tmp_path):
    write_files(tmp_path, {"a.xml": format_voc_annotation("dog").replace(old, new), "a.jpg": None})
    with pytest.raises(UserError, match=f"a.xml.*{cause}"):
        load_split(f"voc:{tmp_path}")
