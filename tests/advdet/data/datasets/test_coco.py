import json

import pytest
from dataset_factories import load_named_boxes, load_split, write_files, write_rotated_image
from factories import write_random_image

from advdet.data.class_names import COCO_NAMES
from advdet.errors import UserError

IMAGE = {"id": 7, "file_name": "a.jpg", "width": 40, "height": 30}
ANNOTATION = {"id": 5, "image_id": 7, "category_id": 1, "bbox": [1, 2, 10, 20]}


def write_coco_file(path, images=(IMAGE,), annotations=(ANNOTATION,), categories=None):
    document = {
        "images": images,
        "annotations": annotations,
        "categories": [
            {"id": key, "name": name} for key, name in (categories or {1: "car"}).items()
        ],
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(document), encoding="utf-8-sig")
    return f"coco:{path}"


@pytest.fixture
def path(tmp_path):
    """The path for an annotation file beside a.jpg."""
    write_random_image(tmp_path / "a.jpg")
    return tmp_path / "a.json"


def test_read_coco_matches_unordered_categories_by_name(tmp_path):
    write_random_image(tmp_path / "val2017/a.jpg")
    categories = {90: "toothbrush", 1: "Person", 13: "stop_sign", 5: "unicorn"}
    annotations = [
        ANNOTATION | {"category_id": key, "iscrowd": int(key == 13)} for key in categories
    ]
    source = write_coco_file(
        tmp_path / "annotations/instances_val2017.json", [IMAGE], annotations, categories
    )
    dataset = load_split(source).remap_classes(COCO_NAMES)
    names = ["toothbrush", "person", "stop sign"]
    assert load_named_boxes(dataset) == [(name, [1, 2, 11, 22]) for name in names]
    assert dataset.category_ids == {79: 90, 0: 1, 11: 13}
    assert dataset.entries[0].load().annotations.crowd.tolist() == [False, False, True]


@pytest.mark.parametrize("root_name", ["person", "people"])
def test_read_coco_prefers_annotated_category_to_root_category(root_name, path):
    source = write_coco_file(path, categories={0: root_name, 1: "person"})
    assert load_split(source).remap_classes(COCO_NAMES).category_ids == {0: 1}


@pytest.mark.parametrize(
    ("name", "expected_split"),
    [
        ("set/instances_train2017.json", "train"),
        ("valid/_annotations.coco.json", "val"),
        ("set/instances_Test.json", "test"),
        ("set/train_val.json", None),
        ("set/result.json", None),
    ],
)
def test_read_coco_infers_split_from_path(name, expected_split, tmp_path):
    write_random_image((tmp_path / name).with_name("a.jpg"))
    assert load_split(write_coco_file(tmp_path / name)).split == expected_split


def test_read_coco_finds_images_of_server_paths(tmp_path):
    write_random_image(tmp_path / "Images/a.jpg")
    source = write_coco_file(tmp_path / "result.json", [IMAGE | {"file_name": "upload\\1\\a.jpg"}])
    assert load_split(source).entries[0].image_path == tmp_path / "Images/a.jpg"


def test_read_coco_reads_null_size_from_image(path):
    dataset = load_split(write_coco_file(path, [IMAGE | {"width": None, "height": None}]))
    assert load_named_boxes(dataset) == [("car", [1, 2, 11, 22])]


def test_read_coco_bounds_polygons_if_bbox_is_empty(path):
    annotation = ANNOTATION | {
        "bbox": [],
        "segmentation": [[3, 4, 9, 4, 6, 8], [10, 2, 12, 2, 11, 5]],
    }
    dataset = load_split(write_coco_file(path, annotations=[annotation]))
    assert load_named_boxes(dataset) == [("car", [3, 2, 12, 8])]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"bbox": [20, 2, -10, 20]}, "image 7, has an inverted"),
        ({"bbox": []}, r"annotation 5,.*bbox is \[\]; expected \[x, y, width, height\]"),
        ({"bbox": "1234"}, 'annotation 5,.*bbox is "1234"'),
        ({"bbox": [0.1, 0.2, 0.3, 0.4]}, "image 7, has boxes in fractions"),
        ({"bbox": [8, 32, 5, 5]}, "outside its image of 40 x 30 pixels"),
        ({"category_id": 9}, "annotation 5,.*category_id 9"),
    ],
)
def test_read_coco_names_invalid_annotation(fields, cause, path):
    with pytest.raises(UserError, match=rf"a\.json.*{cause}"):
        load_split(write_coco_file(path, annotations=[ANNOTATION | fields]))


def test_read_coco_reports_position_of_invalid_json(path):
    write_files(path.parent, {path.name: '{\n"images": [,]}'})
    with pytest.raises(UserError, match="invalid JSON at line 2, column 12"):
        load_split(f"coco:{path}")


def test_read_coco_reports_boxes_past_border(path, capsys):
    source = write_coco_file(path, annotations=[ANNOTATION | {"bbox": [20, 10, 38, 28]}])
    assert load_named_boxes(load_split(source)) == [("car", [20, 10, 58, 38])]
    assert "past the border in 1 of the images" in capsys.readouterr().err


def test_read_coco_rejects_image_resized_after_labeling(path):
    write_random_image(path.with_name("a.jpg"), (20, 15))
    dataset = load_split(write_coco_file(path))
    for function in dataset.entries[0].load, dataset.compute_fingerprint:
        with pytest.raises(UserError, match=r"a\.jpg is \(20, 15\)"):
            function()


def test_read_coco_rotates_all_images_if_one_box_fits_only_upright(tmp_path):
    images = [IMAGE, IMAGE | {"id": 8, "file_name": "b.jpg"}]
    for image in images:
        write_rotated_image(tmp_path / image["file_name"])
    annotations = [ANNOTATION | {"bbox": [8, 32, 5, 5]}, ANNOTATION | {"image_id": 8}]
    dataset = load_split(write_coco_file(tmp_path / "a.json", images, annotations))
    assert [entry.load().image.size for entry in dataset.entries] == [(30, 40), (30, 40)]
    assert load_named_boxes(dataset) == [("car", [8, 32, 13, 37])]


def test_read_coco_reports_ignored_rotation_if_boxes_fit_stored_size(tmp_path, capsys):
    write_rotated_image(tmp_path / "a.jpg")
    dataset = load_split(write_coco_file(tmp_path / "a.json"))
    dataset.compute_fingerprint()
    assert dataset.entries[0].load().image.size == (40, 30)
    assert "EXIF rotation is ignored" in capsys.readouterr().err
