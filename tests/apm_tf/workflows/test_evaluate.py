"""`evaluate`, `attack` and `detect`: their scores and their files."""

import json
import os
import re

import numpy as np
import pytest
import tensorflow as tf
from apm_workflow_helpers import (
    read_detections,
    read_only_record,
    render_scene,
    run_apm,
    write_yolo_images,
)
from factories import (
    IMAGE_SIDE,
    build_tiny_detector,
    load_simulated_dataset,
    read_records,
    write_random_image,
)
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from advdet.data.batching import iterate_image_batches
from advdet.detectors.yolo.presets import DEMO_WEIGHTS_PATH
from advdet.nn.graph_model import compute_folded_feature_maps
from apm_tf.defenses.registry import PRETRAINED_DIRECTORY

PENN_FUDAN_FLAGS = ("--detector=yolo-fastest-xl", "--data=pennfudan")
PGD_FLAGS = ("--limit=5", "--attacks=clean,noise,pgd:20")


def write_resized_scenes(directory):
    """Write three scenes, at other sizes than the network's."""
    directory.mkdir()
    for index, size in enumerate([(384, 384), (250, 230), (192, 210)]):
        render_scene(index).image.resize(size).save(directory / f"<b>é {index}.png")
    return directory


def score_with_pycocotools(annotation_path, run_directory):
    """Return the AP and the AP50 of a run's `detections.json`."""
    ground_truth = COCO(annotation_path)
    ground_truth.dataset.setdefault("info", {})
    detections = ground_truth.loadRes(str(run_directory / "detections.json"))
    evaluation = COCOeval(ground_truth, detections, "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[:2]


@pytest.fixture(scope="module")
def pgd_records(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pgd")
    run_apm("evaluate", *PGD_FLAGS, "--batch_size=4", f"--out={directory}")
    return read_records(directory)


@pytest.mark.slow
def test_evaluate_pgd_lowers_ap_far_more_than_noise(pgd_records):
    clean, noise, pgd = pgd_records.values()
    assert clean["ap50"] > 0.9
    assert pgd["ap50"] < noise["ap50"] - 0.4
    assert (pgd["images"], pgd["truth"], pgd["threat"]) == (5, "simulated", "per_object")


@pytest.mark.slow
def test_evaluate_does_not_depend_on_batch_size(pgd_records, apm, tmp_path):
    apm("evaluate", *PGD_FLAGS, "--batch_size=2", f"--out={tmp_path}")
    assert {key: record["ap"] for key, record in read_records(tmp_path).items()} == pytest.approx(
        {key: record["ap"] for key, record in pgd_records.items()}, abs=1e-6
    )


def test_bundled_models_are_small():
    assert DEMO_WEIGHTS_PATH.stat().st_size < 3_000_000
    assert sum(path.stat().st_size for path in PRETRAINED_DIRECTORY.iterdir()) < 2_000_000


@pytest.mark.slow
def test_attack_saves_images_that_give_the_same_detections(apm, tmp_path):
    apm("attack", "--limit=3", "--attack=pgd:5", f"--out={tmp_path}/attack")
    data_flag = f"--data=images:{tmp_path}/attack/pictures"
    apm("detect", "--detector=demo", data_flag, f"--out={tmp_path}/detect")
    expected, actual = (read_detections(tmp_path / name) for name in ("attack", "detect"))
    assert [d["category"] for d in actual] == [d["category"] for d in expected] != []
    for key in "bbox", "score":
        np.testing.assert_allclose([d[key] for d in actual], [d[key] for d in expected], atol=1e-3)


@pytest.fixture(scope="module")
def unlabeled_detect_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("unlabeled_detect")
    data_flag = f"--data=images:{write_resized_scenes(root / 'images')}"
    run_apm("detect", "--detector=demo", data_flag, f"--out={root}/out")
    return root / "out"


def test_detect_writes_boxes_in_pixels_of_the_file(unlabeled_detect_run):
    best = read_detections(unlabeled_detect_run)[0]
    x, y, width, height = best["bbox"]
    expected_boxes = 2 * render_scene(0).annotations.xyxy
    assert best["file_name"] == "<b>é 0.png"
    assert np.abs(expected_boxes - (x, y, x + width, y + height)).max(1).min() < 10


def test_detect_reports_no_ap_without_labels(unlabeled_detect_run):
    assert read_records(unlabeled_detect_run)["none", "clean"]["ap50"] is None


@pytest.fixture(scope="module")
def unlabeled_evaluate_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("unlabeled_evaluate")
    data_flag = f"--data=images:{write_resized_scenes(root / '<script>')}"
    run_apm("evaluate", "--detector=demo", data_flag, "--attacks=clean", f"--out={root}/out")
    return root / "out"


def test_evaluate_scores_unlabeled_images_against_clean_output(unlabeled_evaluate_run):
    record = read_records(unlabeled_evaluate_run)["none", "clean"]
    assert (record["truth"], record["ap50"]) == ("detector", pytest.approx(1))
    assert "own clean output" in (unlabeled_evaluate_run / "report.html").read_text()


def test_report_escapes_names_and_embeds_its_images(unlabeled_evaluate_run):
    page = (unlabeled_evaluate_run / "report.html").read_text()
    assert "<script>" not in page
    assert set(re.findall(r'src="(\w+)', page)) == {"data"}


@pytest.mark.parametrize(("image_count", "has_interval"), [(9, False), (10, True)])
def test_evaluate_gives_no_interval_below_ten_images(image_count, has_interval, tmp_path):
    output, _ = run_apm(
        "evaluate", f"--limit={image_count}", "--attacks=clean", f"--out={tmp_path}"
    )
    assert ("ap50_interval" in read_only_record(tmp_path)) == has_interval
    for text in output, (tmp_path / "report.html").read_text():
        assert bool(re.search(r"\[[\d.]+,\s+[\d.]+\]", text)) == has_interval


def test_attack_escapes_file_name_that_is_not_utf8(apm, tmp_path):
    (tmp_path / "images").mkdir()
    render_scene(0).image.save(tmp_path / "images" / os.fsdecode(b"caf\xe9.png"))
    data_flag = f"--data=images:{tmp_path}/images"
    apm("attack", "--detector=demo", data_flag, "--attack=oracle", f"--out={tmp_path}/out")
    assert {d["file_name"] for d in read_detections(tmp_path / "out")} == {"caf%E9.png"}
    assert os.listdir(tmp_path / "out/pictures") == ["caf%E9.png"]


def test_detect_does_not_read_run_directories_as_data(apm, tiny_detector_flag, tmp_path):
    write_random_image(tmp_path / "a.png")
    for name in "first", "first", "second":
        apm("detect", tiny_detector_flag, f"--data=images:{tmp_path}", f"--out={tmp_path}/{name}")
        assert read_only_record(tmp_path / name)["images"] == 1
    assert list(tmp_path.glob("first/figures/*.jpg"))


def test_detections_score_the_printed_ap_with_duplicate_root_category(tmp_path):
    """Roboflow's exports start with a category that has no objects."""
    images, annotations = [], []
    for index in range(4):
        image, objects = render_scene(index)
        image.resize((288, 384)).save(tmp_path / f"{index}.png")
        images.append({"id": 10 + index, "file_name": f"{index}.png", "width": 288, "height": 384})
        for left, top, right, bottom in objects.xyxy[objects.labels == 0] * (1.5, 2, 1.5, 2):
            width, height = right - left, bottom - top
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": 10 + index,
                    "category_id": 1,
                    "bbox": [left, top, width, height],
                    "area": width * height,
                    "iscrowd": 0,
                }
            )
    categories = [{"id": 0, "name": "car"}, {"id": 1, "name": "car"}]
    path = tmp_path / "_annotations.coco.json"
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    output, _ = run_apm("detect", "--detector=demo", f"--data=coco:{path}", f"--out={tmp_path}/out")
    ap, ap50 = score_with_pycocotools(path, tmp_path / "out")
    record = read_only_record(tmp_path / "out")
    assert [record["ap"], record["ap50"]] == pytest.approx([ap, ap50], abs=1e-4)
    assert 0.1 < ap < ap50
    assert f"{100 * ap50:.1f}" in output


def test_detect_uses_class_names_that_the_data_declares(apm, tiny_detector_flag, tmp_path):
    write_yolo_images(tmp_path / "set/valid", [0], class_name=None)
    (tmp_path / "set/data.yaml").write_text("val: valid\nnames: [cyclist]\n")
    apm("detect", tiny_detector_flag, f"--data=yolo:{tmp_path}/set/valid", f"--out={tmp_path}/out")
    assert {d["category"] for d in read_detections(tmp_path / "out")} == {"cyclist"}
    assert "notes" not in read_only_record(tmp_path / "out")


@pytest.fixture(scope="module")
def transfer_runs(tmp_path_factory, tiny_detector_flag):
    """`attack` and `evaluate` with a patch from a detector of other classes and another size."""
    root = tmp_path_factory.mktemp("transfer")
    source = build_tiny_detector(("person", "car"), seed=1).resize_input((32, 96))
    source.save(root / "source/detector.npz")
    attack = f"pgd:2@{root}/source"
    flags = tiny_detector_flag, "--nopatch_local", "--split=train", "--limit=1"
    flags += ("--threat=per_image",)
    run_apm("attack", *flags, f"--attack={attack}", f"--out={root}/attack")
    flags += "--defenses=lgs:12", f"--attacks={attack}", "--analyses=features"
    run_apm("evaluate", *flags, f"--out={root}/evaluate")
    return root / "attack", root / "evaluate"


@pytest.mark.slow
def test_feature_distance_matches_feature_maps_of_saved_image(transfer_runs):
    attack_run, evaluate_run = transfer_runs
    (png_path,) = (attack_run / "pictures").iterdir()
    size, network = (IMAGE_SIDE, IMAGE_SIDE), build_tiny_detector().network
    ((batch, _),) = iterate_image_batches(load_simulated_dataset(1), [0], size, 1, 0)
    clean, attacked = (
        compute_folded_feature_maps(
            network.graph, tf.constant(images), network.get_folded_weights()
        )[5]
        for images in (batch.images, np.asarray(Image.open(png_path))[None] / np.float32(255))
    )
    distance = read_only_record(evaluate_run)["feature_distance"]
    assert distance["attacked"] == pytest.approx(np.sqrt(np.mean((attacked - clean) ** 2)), 1e-3)
    assert distance["defended"] != distance["attacked"]


@pytest.mark.slow
def test_feature_analysis_adds_three_panels_to_figures(transfer_runs):
    _, evaluate_run = transfer_runs
    with Image.open(evaluate_run / read_only_record(evaluate_run)["figures"][0]) as figure:
        assert figure.height == 6 * figure.width


@pytest.mark.slow
def test_pgd_defeats_real_detector_on_penn_fudan(apm, data_directory, tmp_path):
    apm("evaluate", *PENN_FUDAN_FLAGS, "--attacks=clean,pgd:30", f"--out={tmp_path}")
    clean, attacked = read_records(tmp_path).values()
    assert clean["images"] == 74
    assert clean["ap50"] >= 0.92
    assert attacked["ap50"] <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "resize_mode"),
    [((), "stretch"), (("--resize=letterbox",), "letterbox")],
    ids=["default", "letterbox"],
)
def test_pretrained_removes_patch_for_undefended_detector(
    flags, resize_mode, apm, data_directory, tmp_path
):
    flags += "--limit=12", "--defenses=none,pretrained", "--attacks=clean,pgd:10@none"
    apm("evaluate", *PENN_FUDAN_FLAGS, *flags, f"--out={tmp_path}")
    clean, attacked, defended_clean, defended = read_records(tmp_path).values()
    assert (defended["resize"], defended["images"]) == (resize_mode, 12)
    assert defended_clean["ap50"] > clean["ap50"] - 0.02
    assert attacked["ap50"] < 0.4 < 0.8 < defended["ap50"]
    assert defended["masked_share_of_patch"] > 0.95


@pytest.mark.slow
def test_detections_score_the_recorded_ap_on_coco(apm, data_directory, tmp_path):
    path = data_directory / "coco/annotations/instances_val2017.json"
    apm("detect", "--detector=yolo-fastest-xl", f"--data=coco:{path}", f"--out={tmp_path}")
    record, expected = read_only_record(tmp_path), score_with_pycocotools(path, tmp_path)
    assert [record["ap"], record["ap50"]] == pytest.approx(expected, abs=1e-4)
    assert record["ap50"] > 0.3
