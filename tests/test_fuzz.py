"""After any edit of a valid input, a parser either accepts it or raises a `UserError`."""

import json
import re
from contextlib import suppress

import pytest
from factories import format_voc_annotation, write_kitti_dataset, write_random_image
from fusion_factories import TINY_CFG
from hypothesis import given, settings
from hypothesis import strategies as st

from advdet.data.entry import Modality
from advdet.data.registry import load_dataset
from advdet.detectors.yolo.darknet import read_cfg
from advdet.errors import UserError
from apm_tf.attacks.registry import load_attack
from apm_tf.threat_model import ThreatModel
from fusion_tf.attacks.parsing import parse_sensor_attack

TOKENS = '0 -1 2 7 0.5 1e999 nan 99999999999 -99999999999 null [] {} "" é , : @ + = [ < \0'.split()
EDITS = st.lists(
    st.tuples(st.integers(0, 9999), st.sampled_from(["", " ", "\n", *TOKENS])),
    min_size=1,
    max_size=3,
)
COCO = {
    "images": [{"id": 1, "file_name": "a.png", "width": 40, "height": 30}],
    "categories": [{"id": 3, "name": "car"}],
    "annotations": [{"image_id": 1, "category_id": 3, "bbox": [1, 2, 9, 9], "iscrowd": 0}],
}
PASCAL = """Image filename : "PNGImages/a.png"
Image size (X x Y x C) : 40 x 30 x 3
Objects with ground truth : 1
Top left pixel co-ordinates : (1, 1)
Bounding box for object 1 : (2, 3) - (20, 25)
"""
YOLO = {
    "a.txt": "0 0.5 0.5 0.2 0.2\n1 0.3 0.3 0.1 0.1\n1 0.1 0.1 0.5 0.1 0.6 0.4\n",
    "data.yaml": "path: .\nval: val.txt\ntrain: [../train/images]\nnames:\n  0: a\n  1: b\n",
    "val.txt": "./a.png\n",
}
SOURCES = {
    "coco": {"a.json": json.dumps(COCO)},
    "voc": {"a.xml": format_voc_annotation("dog"), "ImageSets/Main/val.txt": "a\n"},
    "yolo": YOLO,
    "pennfudan": {"Annotation/FudanPed1.txt": PASCAL},
    "kitti": {"training/planes/000007.txt": "# Plane\nWidth 4\nHeight 1\n0 -1 0 1.6\n"},
}


def apply_edits(text, edits):
    tokens = re.findall(r'"\w*"|[\w.]+|\W', text)
    for index, replacement in edits:
        tokens[index % len(tokens)] = replacement
    return "".join(tokens)


@pytest.mark.slow
@pytest.mark.parametrize("source_type", SOURCES)
def test_load_dataset_raises_only_user_errors(source_type, tmp_path):
    write_random_image(tmp_path / ("PNGImages/a.png" if source_type == "pennfudan" else "a.png"))
    if source_type == "kitti":
        write_kitti_dataset(tmp_path)
    for name, text in SOURCES[source_type].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    texts = {
        path: path.read_text()
        for path in sorted(tmp_path.rglob("*.*"))
        if path.suffix not in ".png.bin"
    }

    def load_all_entries():
        path = tmp_path / "a.json" if source_type == "coco" else tmp_path
        dataset = load_dataset(f"{source_type}:{path}", ["test", "val"], ["a", "b"])
        dataset.compute_fingerprint(Modality.BOXES_3D)
        return [
            (entry.load(), entry.load_point_cloud and entry.load_point_cloud())
            for entry in dataset.remap_classes(dataset.class_names).entries
        ]

    assert load_all_entries()

    @settings(max_examples=300)
    @given(st.sampled_from(list(texts)), EDITS)
    def check_edited_file(path, edits):
        for other_path, text in texts.items():
            other_path.write_text(apply_edits(text, edits) if other_path == path else text)
        with suppress(UserError):
            load_all_entries()

    check_edited_file()


@settings(max_examples=500)
@given(EDITS)
def test_read_cfg_raises_only_user_errors(tmp_path, edits):
    extra_sections = "[maxpool]\nsize=2\nstride=2\n[upsample]\nstride=2\n[shortcut]\nfrom=-3\n"
    extra_sections += "[route]\nlayers=-1,-4\n"
    head = "[convolutional]\nfilters=16\nsize=1"
    (tmp_path / "a.cfg").write_text(
        apply_edits(TINY_CFG.replace(head, extra_sections + head), edits)
    )
    with suppress(UserError):
        assert read_cfg(tmp_path / "a.cfg").graph.size_multiple > 0


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (load_attack, "worst:60:epsilon=8"),
        (load_attack, "pgd:30:goal=relabel:classes=a+b:to=c:step=0.1:restart=2:blur=1@none"),
        (
            parse_sensor_attack,
            "image_car:2+lidar:0.3:steps=5:step=1:objective=hide:edges=0@run",
        ),
        (parse_sensor_attack, "worst:image:4:restarts=2"),
        (parse_sensor_attack, "beams:16"),
        (lambda text: ThreatModel.from_options("per_image", text), "80 px"),
    ],
)
@settings(max_examples=200)
@given(edits=EDITS)
def test_flag_parsers_raise_only_user_errors(parse, text, edits):
    assert parse(text)
    with suppress(UserError):
        parse(apply_edits(text, edits))
