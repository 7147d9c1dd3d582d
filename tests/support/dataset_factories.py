"""Building and inspecting small datasets on disk."""

from factories import write_random_image
from PIL import Image

from advdet.data.class_names import COCO_NAMES
from advdet.data.registry import TEST_SPLITS, load_dataset

YOLO_ROW = "0 0.5 0.5 0.5 0.2\n"  # the box [10, 12, 30, 18] in an image of 40 x 30 pixels


def write_files(root, contents):
    """Write each relative path's text or, for None, an image of 40 x 30 pixels."""
    for seed, (name, text) in enumerate(contents.items()):
        if text is None:
            write_random_image(root / name, seed=seed)
        else:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text, "utf-8", newline="")


def write_rotated_image(path):
    """Write an image that is stored as 40 x 30 pixels and is 30 x 40 upright."""
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 30)).save(path, exif=exif)
    return path


def load_split(source, splits=TEST_SPLITS):
    return load_dataset(source, splits, COCO_NAMES)


def get_entry_names(dataset):
    return [entry.name for entry in dataset.entries]


def load_named_boxes(dataset, index=0):
    annotations = dataset.entries[index].load().annotations
    names = [dataset.class_names[label] for label in annotations.labels]
    return list(zip(names, annotations.xyxy.round(3).tolist(), strict=True))
