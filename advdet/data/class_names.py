"""Class names, and how a dataset's names match a detector's."""

import re
from collections.abc import Sequence
from pathlib import Path

from advdet.errors import UserError
from advdet.utils.file_io import read_text

MAX_CLASS_COUNT = 100_000
DRIVING_CLASS_NAMES = ("car", "pedestrian", "cyclist")  # in KITTI, Waymo and the simulator

COCO_NAMES = tuple(
    name.replace("_", " ")
    for name in """
    person bicycle car motorcycle airplane bus train truck boat traffic_light fire_hydrant
    stop_sign parking_meter bench bird cat dog horse sheep cow elephant bear zebra giraffe backpack
    umbrella handbag tie suitcase frisbee skis snowboard sports_ball kite baseball_bat
    baseball_glove skateboard surfboard tennis_racket bottle wine_glass cup fork knife spoon bowl
    banana apple sandwich orange broccoli carrot hot_dog pizza donut cake chair couch potted_plant
    bed dining_table toilet tv laptop mouse remote keyboard cell_phone microwave oven toaster sink
    refrigerator book clock vase scissors teddy_bear hair_drier toothbrush
    """.split()
)
COCO_IDS = tuple(i for i in range(1, 91) if i not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83))

_SYNONYMS = {
    "motorbike": "motorcycle",
    "aeroplane": "airplane",
    "sofa": "couch",
    "tvmonitor": "tv",
    "pedestrian": "person",
    "people": "person",
}


def _normalize_spelling(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())


def _resolve_synonym(name: str) -> str:
    return _SYNONYMS.get(_normalize_spelling(name), _normalize_spelling(name))


def match_classes(names: Sequence[str], known_names: Sequence[str]) -> dict[int, int]:
    """Map indices in `names` to indices in `known_names`, omitting names with no match.

    An equal name takes precedence over another spelling, and that over a synonym.
    """
    matches = {}
    for get_key in (_resolve_synonym, _normalize_spelling, str):
        known_indices = {get_key(name): index for index, name in enumerate(known_names)}
        for index, key in enumerate(map(get_key, names)):
            if key in known_indices:
                matches[index] = known_indices[key]
    return matches


def assign_category_ids(names: Sequence[str]) -> tuple[int, ...]:
    """Return COCO's ids if every name is a distinct COCO class, or else 1, 2, 3 and so on."""
    matches = match_classes(names, COCO_NAMES)
    if len(set(matches.values())) == len(names):
        return tuple(COCO_IDS[matches[index]] for index in range(len(names)))
    return tuple(range(1, len(names) + 1))


def get_default_class_names(
    class_count: int, coco_indices: Sequence[int] = range(80)
) -> tuple[str, ...]:
    """Return names for a detector that has none: COCO's if the count fits, or else "class N".

    Args:
        class_count: The detector's number of classes.
        coco_indices: The index of each COCO class in a detector that was trained on COCO.
    """
    is_coco = class_count == coco_indices[-1] + 1
    names = dict(zip(coco_indices, COCO_NAMES, strict=True)) if is_coco else {}
    return tuple(names.get(index, f"class {index}") for index in range(class_count))


def read_class_names(path: Path) -> tuple[str, ...]:
    """Read a file with one class name per line. Blank lines are skipped.

    Raises:
        UserError: The file is unreadable or empty.
    """
    names = tuple(line.strip() for line in read_text(path).splitlines() if line.strip())
    if not names:
        raise UserError(f"{path} has no class names; expected one name per line.")
    return names
