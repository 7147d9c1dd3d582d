"""COCO, divided so that the validation images are those that YOLOv3 was not trained on.

Darknet's weights were trained on all of COCO 2014 except about 5,000 images of val2014, listed in
`5k.part` (pjreddie/darknet, scripts/get_coco_dataset.sh). So they were trained on most of val2017.
COCO 2017 has the same images and ids as COCO 2014, so the list is the only further download.
"""

import filecmp
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from advdet.errors import UserError, wrap_parse_errors
from advdet.utils.download import get_data_directory
from advdet.utils.file_io import MAX_JSON_BYTES, read_text, write_text

LIST_URL = "https://pjreddie.com/media/files/coco/5k.part"

type _JsonObject = dict[str, Any]


def write_darknet_split(output_directory: Path) -> None:
    """Write instances_train.json, instances_val.json and the link `images`.

    The validation images are the listed ones. The training images are the others of train2017.

    Raises:
        UserError: COCO 2017 or the list is missing or malformed, or a listed image is unknown.
    """
    root = get_data_directory().absolute() / "coco"
    list_path = root / "5k.part"
    validation_ids = _read_image_ids(list_path)
    train2017, val2017 = (_read_subset(root, subset) for subset in ("train2017", "val2017"))
    images = [*train2017["images"], *val2017["images"]]
    validation = [image for image in images if image["id"] in validation_ids]
    if missing_ids := validation_ids - {image["id"] for image in validation}:
        raise UserError(
            f"{list_path} lists image {min(missing_ids)}, which is not in {root}/annotations; "
            "expected the whole of train2017 and val2017."
        )
    with wrap_parse_errors(root, "COCO 2017"):
        training = _remove_duplicates(root, train2017["images"], validation)

    output_directory.mkdir(parents=True, exist_ok=True)
    link = output_directory / "images"
    if link.is_symlink():
        link.unlink()
    link.symlink_to(root)
    annotations = [*train2017["annotations"], *val2017["annotations"]]
    for split, split_images in ("train", training), ("val", validation):
        image_ids = {image["id"] for image in split_images}
        document = {
            "images": split_images,
            "annotations": [item for item in annotations if item["image_id"] in image_ids],
            "categories": train2017["categories"],
        }
        write_text(output_directory / f"instances_{split}.json", json.dumps(document))


def _read_image_ids(path: Path) -> set[int]:
    if not path.is_file():
        raise UserError(
            f"{path} does not exist. It lists the COCO images that YOLOv3 was not trained on; "
            f"download it from {LIST_URL}."
        )
    if not (image_ids := set(map(int, re.findall(r"(\d{12})\.jpg", read_text(path))))):
        raise UserError(
            f"{path} lists no image; expected lines that end like COCO_val2014_000000000164.jpg."
        )
    return image_ids


def _read_subset(root: Path, subset: str) -> _JsonObject:
    """Read one annotation file, with file names relative to `root`."""
    path = root / "annotations" / f"instances_{subset}.json"
    with wrap_parse_errors(path, "a COCO annotation file"):
        document = json.loads(read_text(path, MAX_JSON_BYTES))
        for image in document["images"]:
            image["file_name"] = f"{subset}/{image['file_name']}"
        return {key: document[key] for key in ("images", "annotations", "categories")}


def _remove_duplicates(
    root: Path, images: list[_JsonObject], validation: list[_JsonObject]
) -> list[_JsonObject]:
    """Return the `images` whose bytes differ from those of every validation image.

    Evaluation omits a defense's training images by content. One duplicate would therefore give a
    table's columns different images, which the report refuses.
    """
    paths_by_size = defaultdict(list)
    for path in (root / image["file_name"] for image in validation):
        paths_by_size[path.stat().st_size].append(path)

    def is_duplicate(path: Path) -> bool:
        candidates = paths_by_size.get(path.stat().st_size, [])
        return any(filecmp.cmp(path, candidate, shallow=False) for candidate in candidates)

    return [image for image in images if not is_duplicate(root / image["file_name"])]
