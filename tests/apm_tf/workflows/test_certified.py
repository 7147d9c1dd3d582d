"""The certified defense and ObjectSeeker, through the commands."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
from apm_workflow_helpers import ONE_STEP_FLAGS, read_only_record, run_apm
from factories import load_simulated_dataset, read_records, read_weight_arrays

import apm_tf
from advdet.certification.certificate import CertificateViolationError
from advdet.certification.merge import MergeRule
from apm_tf.audit import auditor
from apm_tf.audit.portfolio import build_portfolio
from apm_tf.defenses.registry import CERTIFIED_DIRECTORY

pytestmark = pytest.mark.slow

# Small patches, so that a few updates are enough for some certificates.
THREAT_FLAGS = "--threat=per_image", "--patch_size=16px"
TRAINING_FLAGS = "--method=certified", "--views=4", "--limit=40", "--steps=20", "--batch_size=2"


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("certified")
    run_apm("train", *TRAINING_FLAGS, *THREAT_FLAGS, "--validations=1", f"--out={directory}")
    return directory


@pytest.fixture(scope="module")
def evaluation_directory(run_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("evaluation")
    run_apm(
        *list_evaluation_arguments(run_directory, directory),
        "--defenses=none," + str(run_directory),
    )
    return directory


def list_evaluation_arguments(run_directory, output_directory):
    flags = f"--defenses={run_directory}", "--attacks=certify,pgd:5", "--limit=3"
    return "evaluate", *THREAT_FLAGS, *flags, f"--out={output_directory}"


def test_training_stores_calibrated_views_and_a_changed_copy(run_directory):
    views = json.loads((run_directory / "views.json").read_text())
    (record,) = read_records(run_directory).values()
    assert len(views["rectangles"]) == 4
    assert (record["attack"], record["images"]) == ("certify", 4)
    assert record["certified_recall"] > 0.3
    trained = read_weight_arrays(run_directory / "view_detector.npz")
    original = apm_tf.load_detector("demo").model.network.blocks[0]
    assert np.any(trained[f"{original.name}.kernel"] != original.kernel.numpy())


def test_only_a_defense_with_a_certificate_gets_a_certify_row(run_directory, evaluation_directory):
    name = str(run_directory)
    expected_keys = [("none", "pgd:5"), (name, "certify"), (name, "pgd:5")]
    assert list(read_records(evaluation_directory)) == expected_keys


def test_certified_recall_is_a_lower_bound(run_directory, evaluation_directory):
    certificate, attacked = (
        read_records(evaluation_directory)[str(run_directory), name]
        for name in ("certify", "pgd:5")
    )
    assert 0 < certificate["certified_recall_iou50"] <= attacked["recall"]
    assert certificate["certified_recall_iou50"] <= certificate["certified_recall"]
    assert certificate["certified_recall_any_position"] <= certificate["certified_recall"]


def test_report_and_tables_show_the_certificate(run_directory, evaluation_directory, apm, tmp_path):
    apm("report", evaluation_directory, f"--out={tmp_path}")
    recall = read_records(evaluation_directory)[str(run_directory), "certify"]["certified_recall"]
    page = (tmp_path / "report.html").read_text()
    assert f"Lower bound: certified recall {100 * recall:.1f}%" in page
    rows = csv.DictReader((tmp_path / "tables.csv").read_text().splitlines())
    assert [row["certified_recall"] for row in rows] == ["", str(recall), ""]
    assert "| certify |" not in (tmp_path / "tables.md").read_text()


def test_gate_can_require_certified_recall(run_directory, apm, tmp_path):
    arguments = (
        *list_evaluation_arguments(run_directory, tmp_path),
        "--attacks=certify",
        "--limit=8",
    )
    apm(*arguments, "--min_certified_recall=100%", status=3)
    (record,) = read_records(tmp_path).values()
    assert record["gate"]["failures"][0].startswith("certified recall")
    apm(*arguments, f"--min_certified_recall={record['certified_recall']}")


def test_attack_that_beats_a_certificate_is_an_error(run_directory, monkeypatch):
    merge = MergeRule.merge

    def drop_every_box(*arguments):
        merged = merge(*arguments)
        return merged._replace(scores=0 * merged.scores)

    monkeypatch.setattr(MergeRule, "merge", drop_every_box)
    flags = {"threat": "per_image", "patch_size": "16px", "limit": 3}
    with pytest.raises(CertificateViolationError):
        apm_tf.evaluate("simulated", "demo", [run_directory], ["noise"], **flags)


def test_audit_has_the_attacks_on_views_and_respects_the_certificate(run_directory, monkeypatch):
    portfolios = []

    def record_portfolio(*arguments, **options):
        portfolios.append(build_portfolio(*arguments, **options))
        return portfolios[-1]

    monkeypatch.setattr(auditor, "build_portfolio", record_portfolio)
    flags = {"threat": "per_image", "patch_size": "16px", "limit": 1}
    attacks = ["certify", "worst:50", "pgd:2:suppress=1", "pgd:2:covering=1:confirm=1"]
    attacks.append("pgd:2:suppress=1:views=0")
    certificate, *records = apm_tf.evaluate("simulated", "demo", [run_directory], attacks, **flags)
    names = " ".join(attack.name for attack in portfolios[0].attacks)
    options = "suppress=", "covering=", "confirm=", "views=", "goal=invent", "@none"
    assert all(option in names for option in options)
    assert all(record["recall"] >= certificate["certified_recall_iou50"] for record in records)


def test_onnx_file_gives_the_detections_of_the_pipeline(run_directory, tmp_path):
    apm_tf.export(run_directory, "demo", out=tmp_path)
    images = np.stack([entry.load().image for entry in load_simulated_dataset(2).entries])
    session = onnxruntime.InferenceSession(tmp_path / "pipeline.onnx")
    boxes, scores = session.run(["boxes", "scores"], {"images": images})
    for row, result in enumerate(apm_tf.Pipeline("demo", run_directory)(images)):
        np.testing.assert_allclose(scores[row][scores[row] > 0], result.found.scores, atol=1e-3)
        np.testing.assert_allclose(boxes[row][scores[row] > 0], result.found.boxes, atol=0.1)


def test_objectseeker_certifies_a_black_box_by_both_definitions():
    def find_bright_square(image):
        rows, columns = np.nonzero(image[..., 0] == 255)
        box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if len(rows) else None
        return ([box], [0.9], [0]) if box else ([], [], [])

    image = np.zeros((64, 64, 3), np.uint8)
    image[16:48, 16:48] = 255
    detector = apm_tf.NumPyDetector(find_bright_square, ["square"], 64)
    sample = apm_tf.Labelled(image, [[16, 16, 48, 48]], ["square"])
    (record,) = apm_tf.evaluate([sample], detector, ["objectseeker"], ["certify"], patch_size=0.3)
    # A visible strip proves some overlap, but a huge box could replace it.
    assert (record["certified_recall_overlap"], record["certified_recall"]) == (1, 0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["evaluate", "--attacks=certify"], "needs a defense with a certificate"),
        (["evaluate", "--defenses=certified"], "train --method=certified --detector=demo"),
        (["evaluate", "--defenses=objectseeker:0.1"], "at least 0.25"),
        (["evaluate", "--defenses=none,objectseeker", "--min_certified_recall=0.5"], "only --def"),
        (["evaluate", "--attacks=pgd:1:suppress=1", "--limit=1"], "defense with views"),
        (["evaluate", "--attacks=pgd:1:views=2", "--limit=1"], "defense with views"),
        (["export", "--detector=demo", "--defense=objectseeker"], "cannot be exported"),
        (["train", "--views=3"], "needs --method=certified"),
    ],
)
def test_invalid_use_is_named(arguments, cause, apm, tmp_path):
    assert cause in apm(*arguments, f"--out={tmp_path}", status=2)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"min_score": 0}, "min_score"),
        ({"rectangles": []}, "rectangles"),
        ({"format": 2}, "upgrade"),
    ],
)
def test_damaged_views_file_is_named(fields, cause, tmp_path):
    shutil.copytree(CERTIFIED_DIRECTORY, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "views.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    with pytest.raises(apm_tf.UserError, match=cause):
        apm_tf.load_defense(tmp_path)


def test_bundled_files_are_under_2_5_megabytes():
    assert 0 < sum(path.stat().st_size for path in CERTIFIED_DIRECTORY.iterdir()) < 2_500_000


def test_bundled_defense_keeps_people_that_patches_hide_from_the_detector(data_directory):
    undefended, certificate, defended = apm_tf.evaluate(
        "pennfudan", "yolo-fastest-xl", ["none", "certified"], ["certify", "pgd:30@none"], limit=6
    )
    assert certificate["certified_recall"] >= 0.65
    assert undefended["recall"] < 0.2 < 0.6 < defended["recall"]


@pytest.mark.parametrize("detector_type", ["onnx", "retinanet"])
def test_other_detector_types_are_distilled_and_reloaded(detector_type, apm, tmp_path, request):
    flags = ["--detector=retinanet-small", "--weights=random", "--image_size=64", "--limit=3"]
    if detector_type == "onnx":
        data_directory = request.getfixturevalue("data_directory")
        images = f"--data=images:{data_directory}/PennFudanPed/PNGImages"
        flags = [f"--detector={data_directory}/onnx/yolo11n.onnx", images, "--limit=3"]
    training_flags = "--method=certified", "--views=2", *ONE_STEP_FLAGS
    apm("train", *flags, *training_flags, f"--out={tmp_path}/run")
    apm("detect", *flags, f"--defense={tmp_path}/run", "--limit=1", f"--out={tmp_path}/out")
    assert "certified_recall" in read_only_record(tmp_path / "run")
    fingerprint = read_only_record(tmp_path / "out")["defense_weights"]
    assert not fingerprint.startswith(read_only_record(tmp_path / "out")["weights"])
