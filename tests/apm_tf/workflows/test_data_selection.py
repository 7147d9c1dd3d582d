"""Which images the commands train on and score."""

import shutil

import pytest
from apm_workflow_helpers import (
    CLASS_NAMES_NOTE,
    ONE_STEP_FLAGS,
    read_only_record,
    read_scored_indices,
    read_training_indices,
    run_apm,
    write_yolo_images,
)
from factories import build_tiny_detector, read_records, write_random_image

import apm_tf
from advdet.data.datasets.simulated import SCENE_COUNTS, read_simulated
from apm_tf.defenses.registry import PRETRAINED_DIRECTORY

IMAGE_COUNT = 10
TRAINING_ARGUMENTS = {
    "train": (
        "train",
        "--method=paper",
        "--attack_steps=0",
        "--nobare_patches",
        "--masknet_width=1",
    ),
    "finetune": ("finetune",),
    "patch": ("patch", "--defenses=none"),
}


def read_pretrained_coco_ids():
    keys = (PRETRAINED_DIRECTORY / "training_images.txt").read_text().split()
    return {int(key.removeprefix("coco:")) for key in keys if key.startswith("coco:")}


@pytest.fixture
def split_data_flag(tmp_path):
    """Images 0 to 2 are listed as `train`, and 3 and 4 as `val`, all in one directory."""
    root = write_yolo_images(tmp_path / "data", range(5), class_name=None)
    (root / "train.txt").write_text("00.png\n01.png\n02.png\n")
    (root / "val.txt").write_text("03.png\n04.png\n")
    (root / "data.yaml").write_text("train: train.txt\nval: val.txt\nnames: [car]\n")
    return f"--data=yolo:{root}"


@pytest.mark.parametrize(
    ("flags", "split", "expected_indices"),
    [
        ((), "val", [3, 4]),
        (("--split=val",), "val", [3, 4]),
        (("--split=train",), "train", [0, 1, 2]),
    ],
)
def test_evaluate_scores_only_the_selected_split(
    flags, split, expected_indices, split_data_flag, tiny_detector_flag, tmp_path
):
    flags += tiny_detector_flag, split_data_flag, "--attacks=clean"
    output, _ = run_apm("evaluate", *flags, f"--out={tmp_path}/out")
    assert read_scored_indices(tmp_path / "out") == expected_indices
    assert read_only_record(tmp_path / "out")["split"] == split
    assert f"({split}), {len(expected_indices)} images" in " ".join(output.split())


@pytest.mark.parametrize("command", ["evaluate", "finetune"])
def test_command_refuses_unknown_split(command, apm, split_data_flag, tiny_detector_flag, tmp_path):
    flags = tiny_detector_flag, split_data_flag, "--split=night", f"--out={tmp_path}/out"
    assert "has no night split; set --split to one of: train, val" in apm(command, *flags, status=2)


@pytest.mark.parametrize("split", ["val", "train"])
def test_evaluate_refuses_split_of_source_without_splits(split, apm, tiny_detector_flag, tmp_path):
    data_flag = f"--data=yolo:{write_yolo_images(tmp_path / 'data', [0])}"
    flags = tiny_detector_flag, data_flag, f"--split={split}", f"--out={tmp_path}/out"
    assert f"--split={split} does not exist" in apm("evaluate", *flags, status=2)


@pytest.mark.parametrize("class_name", [None, "car"])
def test_detect_notes_use_of_detector_class_names(class_name, tiny_detector_flag, tmp_path):
    data_flag = f"--data=yolo:{write_yolo_images(tmp_path / 'data', [0], class_name)}"
    output, _ = run_apm("detect", tiny_detector_flag, data_flag, f"--out={tmp_path}/out")
    notes = read_only_record(tmp_path / "out").get("notes", [])
    for text in output, " ".join(notes):
        assert (CLASS_NAMES_NOTE in " ".join(text.split())) == (class_name is None)


@pytest.mark.slow
def test_finetune_notes_use_of_detector_class_names_for_validation(
    apm, tiny_detector_flag, tmp_path
):
    training = write_yolo_images(tmp_path / "named", [0, 1])
    validation = write_yolo_images(tmp_path / "unnamed", [2], class_name=None)
    flags = f"--data=yolo:{training}", f"--val_data=yolo:{validation}", f"--out={tmp_path}/out"
    assert CLASS_NAMES_NOTE in apm("finetune", tiny_detector_flag, *ONE_STEP_FLAGS, *flags)
    assert CLASS_NAMES_NOTE in read_only_record(tmp_path / "out")["notes"][0]


@pytest.fixture(scope="module")
def unsplit_directory(tmp_path_factory):
    return write_yolo_images(tmp_path_factory.mktemp("unsplit"), range(IMAGE_COUNT))


@pytest.fixture(scope="module")
def train_once(tmp_path_factory, unsplit_directory, tiny_detector_flag):
    """A function from a command to the directory of its run on `unsplit_directory`."""
    root = tmp_path_factory.mktemp("trained")

    def get_run_directory(command):
        if not (root / command).exists():
            flags = tiny_detector_flag, f"--data=yolo:{unsplit_directory}", *ONE_STEP_FLAGS
            _, log = run_apm(*TRAINING_ARGUMENTS[command], *flags, f"--out={root / command}")
            assert "2 of the 10 images are held out" in log
        return root / command

    return get_run_directory


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("train", "--defenses=none,{}"),
        ("finetune", "--detector={}"),
        ("patch", "--attacks=patch:{}/patch.png"),
    ],
    ids=list(TRAINING_ARGUMENTS),
)
def test_evaluate_scores_exactly_the_held_out_fifth(
    command, flag, apm, train_once, unsplit_directory, tiny_detector_flag, tmp_path
):
    run_directory = train_once(command)
    flags = tiny_detector_flag, f"--data=yolo:{unsplit_directory}", "--attacks=clean"
    apm("evaluate", *flags, flag.format(run_directory), f"--out={tmp_path}")
    training_indices = read_training_indices(run_directory, unsplit_directory)
    assert sorted(training_indices + read_scored_indices(tmp_path)) == list(range(IMAGE_COUNT))
    for record in read_records(tmp_path).values():
        assert (record["images"], record["unscored"]) == (2, 8)


@pytest.mark.slow
def test_training_commands_hold_out_the_same_images(train_once, unsplit_directory):
    train, finetune, patch = (
        read_training_indices(train_once(name), unsplit_directory) for name in TRAINING_ARGUMENTS
    )
    assert train == finetune == patch


@pytest.mark.slow
def test_patch_scores_itself_on_the_held_out_fifth(train_once, unsplit_directory):
    run_directory = train_once("patch")
    training_indices = read_training_indices(run_directory, unsplit_directory)
    assert sorted(training_indices + read_scored_indices(run_directory)) == list(range(IMAGE_COUNT))
    records = read_records(run_directory).values()
    assert [(record["images"], record["unscored"]) for record in records] == [(2, 8)] * 4


@pytest.mark.slow
def test_patch_scores_training_images_under_train_label(
    apm, train_once, unsplit_directory, tmp_path
):
    run_directory = shutil.copytree(train_once("patch"), tmp_path / "run")
    flags = f"--flagfile={run_directory}/run.flags", "--defenses=none", "--strategy=single"
    apm("patch", *flags, "--test_split=train", f"--out={run_directory}")
    expected_indices = read_training_indices(run_directory, unsplit_directory)
    assert read_scored_indices(run_directory) == expected_indices
    assert {record["split"] for record in read_records(run_directory).values()} == {"train"}


def test_patch_refuses_test_split_of_copied_training_images(apm, tiny_detector_flag, tmp_path):
    for split in "train", "val":
        write_yolo_images(tmp_path / "data" / split, [0, 1], class_name=None)
    flags = tiny_detector_flag, f"--data=yolo:{tmp_path}/data", "--defenses=none"
    assert "is a training image" in apm("patch", *flags, f"--out={tmp_path}/out", status=2)
    assert not (tmp_path / "out").exists()


@pytest.fixture
def finetuned(train_once, unsplit_directory):
    """The `--detector` flag of a finetuned run, its training indices and its held-out indices."""
    training_indices = read_training_indices(train_once("finetune"), unsplit_directory)
    holdout_indices = sorted({*range(IMAGE_COUNT)} - {*training_indices})
    return f"--detector={train_once('finetune')}", training_indices, holdout_indices


@pytest.mark.slow
def test_evaluate_excludes_renamed_copies(apm, finetuned, unsplit_directory, tmp_path):
    detector_flag, _, holdout_indices = finetuned
    copies = shutil.copytree(unsplit_directory, tmp_path / "copies")
    for path in list(copies.glob("[0-9]*")):
        path.rename(path.with_stem(f"copy {IMAGE_COUNT - int(path.stem)}"))
    flags = detector_flag, f"--data=yolo:{copies}", "--attacks=clean"
    apm("evaluate", *flags, f"--out={tmp_path}/out")
    assert read_scored_indices(tmp_path / "out") == holdout_indices


@pytest.mark.slow
def test_evaluate_limit_counts_scored_images(apm, finetuned, tmp_path):
    detector_flag, training_indices, _ = finetuned
    data = write_yolo_images(tmp_path / "data", [*training_indices, 20, 21, 22])
    flags = detector_flag, f"--data=yolo:{data}", "--attacks=clean", "--limit=2"
    apm("evaluate", *flags, f"--out={tmp_path}/out")
    assert read_scored_indices(tmp_path / "out") == [20, 21]
    assert read_only_record(tmp_path / "out")["unscored"] == 8


@pytest.mark.slow
def test_evaluate_scores_training_images_under_train_label(
    apm, finetuned, unsplit_directory, tmp_path
):
    detector_flag, training_indices, _ = finetuned
    flags = detector_flag, f"--data=yolo:{unsplit_directory}", "--attacks=clean", "--split=train"
    apm("evaluate", *flags, f"--out={tmp_path}")
    record = read_only_record(tmp_path)
    assert read_scored_indices(tmp_path) == training_indices
    assert (record["split"], record["images"], record.get("unscored")) == ("train", 8, None)


@pytest.mark.slow
def test_detect_processes_training_images_without_scoring_them(
    apm, finetuned, unsplit_directory, tmp_path
):
    detector_flag, _, holdout_indices = finetuned
    apm("detect", detector_flag, f"--data=yolo:{unsplit_directory}", f"--out={tmp_path}")
    record, object_count = read_only_record(tmp_path), sum(i + 1 for i in holdout_indices)
    assert read_scored_indices(tmp_path) == list(range(IMAGE_COUNT))
    assert (record["images"], record["objects"], record["unscored"]) == (2, object_count, 8)


@pytest.mark.slow
def test_detect_reports_no_ap_if_every_image_is_a_training_image(apm, finetuned, tmp_path):
    detector_flag, training_indices, _ = finetuned
    data = write_yolo_images(tmp_path / "data", training_indices[:2])
    apm("detect", detector_flag, f"--data=yolo:{data}", f"--out={tmp_path}/out")
    record = read_only_record(tmp_path / "out")
    assert (record["ap50"], record["images"], record["unscored"]) == (None, 0, 2)


@pytest.mark.slow
def test_finetune_inherits_training_images_of_initial_detector(apm, finetuned, tmp_path):
    detector_flag, _, holdout_indices = finetuned
    data_flag = f"--data=yolo:{write_yolo_images(tmp_path / 'new', [10, 11])}"
    apm("finetune", detector_flag, data_flag, *ONE_STEP_FLAGS, f"--out={tmp_path}/second")
    data_flag = f"--data=yolo:{write_yolo_images(tmp_path / 'all', range(13))}"
    flags = f"--detector={tmp_path}/second", data_flag, "--attacks=clean"
    apm("evaluate", *flags, f"--out={tmp_path}/out")
    assert read_scored_indices(tmp_path / "out") == [*holdout_indices, 12]


@pytest.mark.slow
def test_finetune_inherits_note_on_run_without_hashes(apm, unsplit_directory, tmp_path):
    build_tiny_detector().save(tmp_path / "old/detector.npz")
    (tmp_path / "old/run.flags").write_text("# command: apm-tf finetune\n")
    data_flag = f"--data=yolo:{unsplit_directory}"
    apm(
        "finetune",
        f"--detector={tmp_path}/old",
        data_flag,
        *ONE_STEP_FLAGS,
        f"--out={tmp_path}/new",
    )
    apm("detect", f"--detector={tmp_path}/new", data_flag, f"--out={tmp_path}/out")
    (note,) = read_only_record(tmp_path / "out")["notes"]
    assert note.startswith(f"{tmp_path}/old does not record its training images")


@pytest.mark.parametrize("split", SCENE_COUNTS)
def test_demo_training_images_are_the_simulated_train_split(split):
    training_images = apm_tf.load_detector("demo").training_images
    assert set(training_images.find_members(read_simulated(split))) == {split == "train"}


def test_pretrained_training_images_are_its_training_data(data_directory):
    def list_image_ids(name):
        return {int(path.stem) for path in (data_directory / name).glob("*.jpg")}

    coco_ids = read_pretrained_coco_ids()
    assert coco_ids == list_image_ids("coco_person/images/train") | list_image_ids("coco/train2017")
    assert not coco_ids & list_image_ids("coco/val2017")


@pytest.fixture
def coco_named_flags(tiny_detector_flag, tmp_path):
    """Flags to score `pretrained` on one of its COCO ids, with 3 boxes, and another id, with 1."""
    coco_ids = read_pretrained_coco_ids()
    for image_id, box_count in (min(coco_ids), 3), (max(coco_ids) + 1, 1):
        path = write_random_image(tmp_path / f"data/{image_id:012d}.jpg")
        path.with_suffix(".txt").write_text("0 0.5 0.5 0.4 0.4\n" * box_count)
    flags = f"--data=yolo:{tmp_path}/data", "--attacks=clean", "--defenses=none,pretrained"
    return tiny_detector_flag, *flags, f"--out={tmp_path}/out"


def test_evaluate_excludes_coco_ids_of_pretrained(apm, coco_named_flags, tmp_path):
    apm("evaluate", *coco_named_flags)
    records = read_records(tmp_path / "out").values()
    assert [(r["images"], r["objects"], r["unscored"]) for r in records] == [(1, 1, 1)] * 2


def test_evaluate_refuses_data_of_only_training_images(apm, coco_named_flags, tmp_path):
    max(tmp_path.glob("data/*.jpg")).unlink()
    assert "Every image" in apm("evaluate", *coco_named_flags, status=2)


def test_evaluate_excludes_renamed_training_image_of_pretrained(
    apm, tiny_detector_flag, data_directory, tmp_path
):
    data = write_yolo_images(tmp_path / "data", [0])
    shutil.copyfile(min(data_directory.glob("coco/train2017/*.jpg")), data / "renamed.jpg")
    flags = tiny_detector_flag, f"--data=yolo:{data}", "--attacks=clean", "--defenses=pretrained"
    apm("evaluate", *flags, f"--out={tmp_path}/out")
    record = read_only_record(tmp_path / "out")
    assert (record["images"], record["unscored"]) == (1, 1)
