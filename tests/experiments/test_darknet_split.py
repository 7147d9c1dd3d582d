import json

import pytest
from PIL import Image

from advdet.data.registry import load_dataset
from advdet.errors import UserError
from experiments.darknet_split import write_darknet_split
from experiments.flag_routing import route_flags
from experiments.registry import build_plan
from experiments.validation import check_data, parse_command

IMAGE_IDS = {"train2017": [1, 2, 3, 4, 5], "val2017": [6, 7]}


@pytest.fixture
def coco_directory(tmp_path, monkeypatch):
    """Images 2 and 6 are listed, and image 5 is a copy of image 6. Each box's x is its image id."""
    monkeypatch.setenv("ADVDET_DATA", str(tmp_path))
    (root := tmp_path / "coco").mkdir()
    (root / "annotations").mkdir()
    for subset, image_ids in IMAGE_IDS.items():
        (root / subset).mkdir()
        for image_id in image_ids:
            color = 30 * (6 if image_id == 5 else image_id)
            Image.new("L", (32, 32), color).save(root / subset / f"{image_id:012}.jpg")
        document = {
            "images": [{"id": i, "file_name": f"{i:012}.jpg"} for i in image_ids],
            "annotations": [
                {"id": i, "image_id": i, "category_id": 1, "bbox": [i, 0, 9, 9]} for i in image_ids
            ],
            "categories": [{"id": 1, "name": "person"}],
        }
        (root / f"annotations/instances_{subset}.json").write_text(json.dumps(document))
    (root / "5k.part").write_text(
        "".join(f"/images/val2014/COCO_val2014_{i:012}.jpg\n" for i in (2, 6))
    )
    return root


def check_table1(output_directory, *flags):
    plan = build_plan("table1", str(output_directory))
    commands = route_flags(plan, flags)
    check_data(commands, list(map(parse_command, commands)), plan.data_writers)


@pytest.mark.parametrize(("split", "expected_ids"), [("train", [1, 3, 4]), ("val", [2, 6])])
def test_write_darknet_split_holds_out_the_listed_images(
    coco_directory, tmp_path, split, expected_ids
):
    for _ in range(2):  # a resumed experiment writes the split again
        write_darknet_split(tmp_path / "split")
    dataset = load_dataset(f"coco:{tmp_path}/split/instances_{split}.json", [split], ())
    assert dataset.split == split
    assert [entry.load().annotations.xyxy[0, 0] for entry in dataset.entries] == expected_ids


@pytest.mark.parametrize(
    ("text", "message"),
    [("<html>", "lists no image"), ("COCO_val2014_000000000099.jpg", "lists image 99, which")],
)
def test_write_darknet_split_refuses_an_invalid_list(coco_directory, tmp_path, text, message):
    (coco_directory / "5k.part").write_text(text)
    with pytest.raises(UserError, match=message):
        write_darknet_split(tmp_path / "split")


def test_table1_writes_the_split_before_it_checks_the_data(coco_directory, tmp_path):
    check_table1(tmp_path / "out")
    assert (tmp_path / "out/darknet_split/instances_val.json").is_file()


def test_table1_names_the_url_of_a_missing_list(coco_directory, tmp_path):
    (coco_directory / "5k.part").unlink()
    with pytest.raises(UserError, match=r"download it from https://\S+/5k\.part"):
        check_table1(tmp_path / "out")


def test_table1_needs_no_list_for_other_data(tmp_path):
    check_table1(tmp_path / "out", "--data=simulated")
    assert not (tmp_path / "out").exists()
