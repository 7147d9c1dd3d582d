import shutil

import pytest
from dataset_factories import YOLO_ROW, get_entry_names, load_named_boxes, load_split, write_files

from advdet.errors import UserError

NAMES = "names: [helmet, person]\n"
CVAT_LABELMAP = "# label:color_rgb:parts:actions\nbackground:0,0,0::\nhelmet:9,9,9::\n"


def write_labeled_images(root, *names):
    """Write each image, and its label file under labels/ in place of images/, or beside it."""
    write_files(root, dict.fromkeys(names))
    write_files(root, {name.replace("images/", "labels/")[:-3] + "txt": YOLO_ROW for name in names})


def load_split_and_files(source, splits=("test", "val")):
    dataset = load_split(f"yolo:{source}", splits)
    return dataset.split, [entry.image_path.name for entry in dataset.entries]


def test_read_yolo_gives_unlabeled_image_no_objects(tmp_path):
    write_labeled_images(tmp_path, "images/val/a.JPG")
    write_files(tmp_path, dict.fromkeys(["images/val/background.png", "images/train/other.png"]))
    dataset = load_split(f"yolo:{tmp_path}")
    boxes = [load_named_boxes(dataset, index) for index in range(len(dataset))]
    assert boxes == [[("person", [10, 12, 30, 18])], []]


def test_read_yolo_marks_use_of_detector_class_names(tmp_path):
    write_labeled_images(tmp_path, "a.jpg")
    dataset = load_split(f"yolo:{tmp_path}")
    assert (dataset.class_names, dataset.split) == (("person",), None)
    assert dataset.remap_classes(["dog", "person"]).take(1).uses_detector_class_names


@pytest.mark.parametrize(
    ("image_name", "label_name"),
    [
        ("JPEGImages/a.jpg", "labels/a.txt"),
        ("Images/Val/a.jpg", "Labels/val/A.TXT"),
        ("a.jpg", "yolo-labels/a.txt"),
        ("val/a.jpg", "labels/val/a.txt"),
        ("images/a.jpg", "annotations/a.txt"),
        ("a.jpg", "a.jpg.txt"),
    ],
)
def test_read_yolo_finds_label_file(image_name, label_name, tmp_path):
    write_files(tmp_path, {image_name: None, label_name: YOLO_ROW})
    assert load_named_boxes(load_split(f"yolo:{tmp_path}")) == [("person", [10, 12, 30, 18])]


@pytest.mark.parametrize(
    "files",
    [
        {"set/data.yaml": NAMES, "set/coco.yaml": "names: [person]"},
        {"set/custom.yml": NAMES, "set/config.yaml": "# nothing"},
        {"set/data.yaml": "names: {0: helmet, 2: no}"},
        {"data.yaml": f"path: .\nval: valid/images\n{NAMES}"},
        {"set/obj.data": "names = data/x.list", "set/x.list": "helmet"},
        {"set/obj.names": "helmet\n", "set/coco.names": "person\n"},
        {"set/classes.txt": "helmet\n", "set/coco.names": "person\n"},
        {"set/valid/_darknet.labels": "helmet\n"},
        {"set/valid/labels/classes.txt": "helmet\n", "set/train/labels/classes.txt": "person\n"},
        {"set/labelmap.txt": "helmet\n"},
        {"set/labelmap.txt": CVAT_LABELMAP},
    ],
)
@pytest.mark.parametrize("source", ["set", "set/valid", "set/valid/images"])
def test_read_yolo_finds_class_names(source, files, tmp_path):
    write_labeled_images(tmp_path, "set/valid/images/a.jpg")
    write_files(tmp_path, files)
    dataset = load_split(f"yolo:{tmp_path / source}")
    assert load_named_boxes(dataset)[0][0] == "helmet"
    assert (dataset.split, dataset.uses_detector_class_names) == ("val", False)


def test_read_yolo_keeps_yaml_booleans_as_names(tmp_path):
    write_labeled_images(tmp_path, "a.jpg")
    write_files(tmp_path, {"data.yaml": "names: {0: no, 2: 'yes'}"})
    assert load_split(f"yolo:{tmp_path}").class_names == ("no", "class 1", "yes")


def test_read_yolo_ignores_malformed_config_above_dataset(tmp_path):
    write_labeled_images(tmp_path, "set/a.jpg")
    write_files(tmp_path, {"data.yaml": "- unrelated", "set/classes.txt": "helmet"})
    assert load_split(f"yolo:{tmp_path}/set").class_names == ("helmet",)


def test_read_yolo_ignores_config_of_sibling_dataset(tmp_path):
    write_labeled_images(tmp_path, "first/images/val/a.jpg", "second/images/val/b.jpg")
    write_files(tmp_path, {"data.yaml": f"path: first\nval: images/val\n{NAMES}"})
    assert load_split(f"yolo:{tmp_path}/first").class_names == ("helmet", "person")
    assert load_split(f"yolo:{tmp_path}/second").uses_detector_class_names


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.yaml": NAMES, "b.yaml": "names: [dog]"}, "declare different classes"),
        ({"a.names": "cat", "b.names": "dog"}, "list different class names"),
        ({"data.yaml": "names: [a"}, "invalid YAML at line 1"),
        ({"data.yaml": ""}, "expected fields"),
        ({"data.yaml": f"train: .\nval: missing\n{NAMES}"}, "val split.*no image at missing"),
    ],
)
def test_read_yolo_rejects_ambiguous_or_invalid_declaration(files, cause, tmp_path):
    write_labeled_images(tmp_path, "a.jpg")
    write_files(tmp_path, files)
    with pytest.raises(UserError, match=cause):
        load_split(f"yolo:{tmp_path}")


@pytest.mark.parametrize(
    ("config", "prefix"),
    [
        ({"data.yaml": f"path: .\ntrain: train.txt\nval: val.txt\n{NAMES}"}, "./images/"),
        (
            {"data.yaml": f"path: /gone\nTrain: train.txt\nValidation: [val.txt]\n{NAMES}"},
            "data/images/",
        ),
        ({"obj.data": "train = data/train.txt\nvalid = data/val.txt"}, "C:\\set\\images\\"),
        ({}, "/content/set/images/"),
        ({}, ""),
    ],
)
@pytest.mark.parametrize("directory", ["", "images"])
def test_read_yolo_obeys_split_lists(directory, config, prefix, tmp_path):
    write_labeled_images(tmp_path, "images/a.jpg", "images/b.jpg", "images/c.jpg")
    lists = {"train.txt": f"{prefix}a.jpg\n", "val.txt": f"{prefix}c.jpg\r\n{prefix}b.jpg\r\n"}
    write_files(tmp_path, config | lists)
    assert load_split_and_files(tmp_path / directory) == ("val", ["b.jpg", "c.jpg"])
    assert load_split_and_files(tmp_path / directory, ["TRAIN"]) == ("train", ["a.jpg"])


def test_read_yolo_reports_missing_listed_image(tmp_path, capsys):
    write_labeled_images(tmp_path, "a.jpg")
    write_files(tmp_path, {"val.txt": "a.jpg\nb.jpg\n"})
    assert load_split_and_files(tmp_path) == ("val", ["a.jpg"])
    assert "1 of the paths in the val split" in capsys.readouterr().err


@pytest.mark.parametrize("source", ["set", "set/data.yaml"])
def test_read_yolo_resolves_roboflow_paths_beside_config(source, tmp_path):
    write_labeled_images(
        tmp_path, "set/train/images/a.jpg", "set/valid/images/b.jpg", "valid/images/c.jpg"
    )
    config = f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\n{NAMES}"
    write_files(tmp_path, {"set/data.yaml": config})
    assert get_entry_names(load_split(f"yolo:{tmp_path / source}")) == ["valid/images/b.jpg"]


@pytest.mark.parametrize("source", ["yolov5/data/custom.yaml", "yolov5/data"])
def test_read_yolo_follows_path_field_out_of_config_directory(source, tmp_path):
    write_labeled_images(tmp_path, "datasets/x/images/day/a.jpg", "datasets/x/images/night/b.jpg")
    config = f"path: ../datasets/x\ntrain: images/day\nval: images/night\ntest:\n{NAMES}"
    write_files(tmp_path, {"yolov5/data/custom.yaml": config})
    assert load_split_and_files(tmp_path / source) == ("val", ["b.jpg"])


def test_read_yolo_reads_copy_whose_path_field_names_original(tmp_path):
    write_labeled_images(tmp_path, "original/images/val/a.jpg")
    write_files(
        tmp_path, {"original/data.yaml": f"path: {tmp_path}/original\nval: images/val\n{NAMES}"}
    )
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    (entry,) = load_split(f"yolo:{tmp_path}/copy").entries
    assert entry.image_path == tmp_path / "copy/images/val/a.jpg"


def test_read_yolo_reads_cvat_directories(tmp_path):
    write_labeled_images(tmp_path, "obj_Train_data/a.jpg", "obj_Validation_data/b.jpg")
    assert load_split_and_files(tmp_path) == ("val", ["b.jpg"])


def test_read_yolo_skips_unlabeled_test_split(tmp_path):
    write_labeled_images(tmp_path, "images/train/a.jpg", "images/val/b.jpg")
    write_files(tmp_path, {"images/test/c.jpg": None})
    assert load_split_and_files(tmp_path) == ("val", ["b.jpg"])
    with pytest.raises(UserError, match=r"test split.*has no labels"):
        load_split_and_files(tmp_path, ["test"])


def test_read_yolo_lists_splits_for_unknown_split(tmp_path):
    write_labeled_images(tmp_path, "images/train/a.jpg", "images/val/b.jpg")
    with pytest.raises(UserError, match="no test split; set --split to one of: train, val"):
        load_split_and_files(tmp_path, ["test"])


def test_read_yolo_skips_links_and_ultralytics_plots(tmp_path):
    write_labeled_images(tmp_path, "valid/images/a.jpg")
    write_files(tmp_path, {"runs/detect/val/val_batch0_pred.jpg": None})
    (tmp_path / "val").symlink_to("valid")
    (tmp_path / "data").symlink_to(".")
    assert get_entry_names(load_split(f"yolo:{tmp_path}")) == ["valid/images/a.jpg"]


def test_read_yolo_reads_splits_made_of_links(tmp_path):
    for split in "train", "val":
        write_files(tmp_path, {f"all/{split}.jpg": None, f"labels/{split}/a.txt": YOLO_ROW})
        (tmp_path / "images" / split).mkdir(parents=True)
        (tmp_path / "images" / split / "a.jpg").symlink_to(f"../../all/{split}.jpg")
    assert get_entry_names(load_split(f"yolo:{tmp_path}")) == ["images/val/a.jpg"]
