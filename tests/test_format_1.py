"""Run directories that version 0.5.0 wrote; see fixtures/record_format_1.py."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from factories import read_weight_arrays
from PIL import Image

import apm_tf
import fusion_tf

ARCHIVE = Path(__file__).parent / "fixtures" / "format_1.tar.xz"
TRAINING_RUNS = {
    "finetune": ["detector.npz"],
    "paper": ["masknet.npz"],
    "hardened": ["masknet.npz", "fill.npz"],
    "adv": ["detector.npz"],
    "patch": ["checkpoint.npz"],
    "fusion_early": ["model.npz"],
    "fusion_adversarial": ["model.npz"],
    "fusion_avod": ["model.npz"],
}
EVALUATION_RUNS = ["detect", "attack", "evaluate", "fusion_evaluate"]
# Intervals are no longer given for so few images, and messages were reworded.
CHANGED_FIELDS = {"ap50_interval", "ap_draws", "data_fingerprint", "split", "warnings"}


@pytest.fixture(scope="session")
def extracted_archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format_1")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory)
    return directory


@pytest.fixture
def run_stored_command(extracted_archive, tmp_path, monkeypatch, apm, fusion):
    """A function that repeats a recorded command in a copy of the archive."""
    shutil.copytree(extracted_archive, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    commands = json.loads(Path("commands.json").read_text())

    def run_command(name, out, *flags, status=0):
        program, *arguments = commands[name]
        placement = [] if "report" in name else ["--strategy=single"]
        run = apm if program == "apm-tf" else fusion
        return run(*arguments, *placement, *flags, f"--out={out}", status=status)

    return run_command


def read_record_list(directory):
    return json.loads(Path(directory, "results.json").read_text())["records"]


def assert_close(actual, expected, path=""):
    """Every value of `expected` is in `actual`. Numbers may differ by a processor's rounding."""
    if isinstance(expected, dict):
        for key in expected.keys() - CHANGED_FIELDS - {"check"}:
            assert_close(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_close(*pair, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=0.01), path
    elif path.endswith(".defense_weights") and expected:  # an adapter's has gained a suffix
        assert actual.partition(".")[0] == expected, path
    else:
        assert actual == expected, path


def read_top_detections(directory):
    """Each case's and image's best three detections."""
    return {
        (path.parent.name, result["place"]): result["detections"][:3]
        for path in Path(directory).glob("journal/*/*.jsonl")
        for result in map(json.loads, filter(None, path.read_text().splitlines()))
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINING_RUNS)
def test_checkpoint_resumes_to_recorded_weights(name, run_stored_command):
    messages = run_stored_command(name, f"interrupted/{name}")
    assert "Resuming after step" in messages
    assert "from format 1" in messages
    for file_name in TRAINING_RUNS[name]:
        actual, expected = (
            read_weight_arrays(Path(state, name, file_name))
            for state in ("interrupted", "finished")
        )
        errors = np.concatenate([np.abs(actual[key] - expected[key]).ravel() for key in expected])
        assert np.quantile(errors, 0.99) < 2e-5  # an update moves a weight by 1e-4 or more


@pytest.mark.slow
@pytest.mark.parametrize("name", EVALUATION_RUNS)
def test_journal_resumes_to_recorded_results(name, run_stored_command):
    run_stored_command(name, f"interrupted/{name}")
    assert_close(read_record_list(f"interrupted/{name}"), read_record_list(f"finished/{name}"))
    assert_close(
        read_top_detections(f"interrupted/{name}"), read_top_detections(f"finished/{name}")
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attack", "fusion_attack"])
def test_seeded_attack_repeats_recorded_detections(name, run_stored_command):
    run_stored_command(name, "new")
    assert_close(read_top_detections("new"), read_top_detections(f"finished/{name}"))
    for path in Path("finished", name, "pictures").iterdir():
        actual, expected = (
            np.asarray(Image.open(p)) for p in (Path("new/pictures", path.name), path)
        )
        assert np.mean(actual == expected) > 0.99


@pytest.mark.slow
def test_interrupted_audit_is_refused_with_the_cause(run_stored_command):
    messages = run_stored_command("audit", "interrupted/audit", status=2)
    assert "its audit ran other attacks" in messages


def test_finished_audit_opens_whole_in_a_report(run_stored_command, apm):
    apm("report", "finished/audit", "--out=new")
    for actual, expected in zip(*map(read_record_list, ("new", "finished/audit")), strict=True):
        assert (actual["ap50"], actual.get("audit")) == (expected["ap50"], expected.get("audit"))
    assert "audit" in Path("new/report.html").read_text()


@pytest.mark.parametrize("name", ["report", "fusion_report"])
def test_report_merges_recorded_runs(name, run_stored_command):
    run_stored_command(name, "new")
    assert read_record_list("new") == read_record_list(f"finished/{name}")


@pytest.mark.slow
def test_migrated_run_resumes_again(run_stored_command):
    """The second start must keep the first's training images and preprocessing."""
    before = Path("finished/finetune/results.json").read_text()
    run_stored_command("finetune", "finished/finetune")
    assert "from format 1" not in run_stored_command("finetune", "finished/finetune")
    assert Path("finished/finetune/results.json").read_text() == before
    assert "--resize=letterbox" in Path("finished/finetune/run.flags").read_text()
    assert len(Path("finished/finetune/training_images.txt").read_text().split()) == 6


def test_migration_refuses_stretching(run_stored_command):
    message = run_stored_command("finetune", "interrupted/finetune", "--resize=stretch", status=2)
    assert "--resize was unset, now stretch" in message


def test_migration_refuses_changed_labels(run_stored_command):
    Path("images/0.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    assert "version 0.5.0" in run_stored_command("detect", "interrupted/detect", status=2)


def test_stored_flagfile_keeps_letterboxing(run_stored_command, apm):
    """net.cfg has no `letter_box=1`, so a new run would stretch."""
    flags = "--flagfile=finished/finetune/run.flags", "--steps=1", "--strategy=single"
    apm("finetune", *flags, "--out=new")
    assert read_record_list("new")[0]["resize"] == "letterbox"


def test_stored_run_without_hashes_is_named_in_results(run_stored_command):
    (record,) = apm_tf.evaluate("yolo:images", "finished/finetune", attacks=["clean"], limit=1)
    assert "finished/finetune does not record its training images" in record["notes"][0]


@pytest.mark.parametrize("name", ["paper", "hardened", "sac", "adv"])
def test_stored_defense_loads_with_recorded_fingerprint(name, run_stored_command):
    pipeline = apm_tf.Pipeline("finished/finetune", f"finished/{name}")
    record = read_record_list(f"finished/{name}")[0]
    assert pipeline.fingerprint == f"{record['weights']},{record['defense_weights']}"


@pytest.mark.parametrize("name", ["fusion_early", "fusion_adversarial", "fusion_avod"])
def test_stored_fusion_model_loads_with_recorded_fingerprint(name, run_stored_command):
    model = fusion_tf.load_model(f"finished/{name}")
    assert model.compute_fingerprint() == read_record_list(f"finished/{name}")[0]["weights"]
