from factories import write_random_image

from advdet.data.registry import load_dataset
from advdet.runs.training_images import TrainingImages


def load_images(directory, seeds_by_name):
    for name, seed in seeds_by_name.items():
        write_random_image(directory / name, seed=seed)
    return load_dataset(f"images:{directory}", ["test"], ["car"])


def test_find_members_matches_content_not_name(tmp_path):
    images = TrainingImages.from_dataset(load_images(tmp_path / "old", {"a.png": 0}))
    dataset = load_images(tmp_path / "new", {"a.png": 1, "b.png": 0})
    assert images.find_members(dataset) == [False, True]


def test_find_members_matches_coco_file_names(tmp_path):
    names = ["000000000042.jpg", "000000000043.jpg", "42.jpg", "COCO_val2014_000000000042.jpg"]
    dataset = load_images(tmp_path, dict.fromkeys(names, 0))
    assert TrainingImages(frozenset({"coco:42"})).find_members(dataset) == [
        True,
        False,
        False,
        True,
    ]


def test_from_run_inverts_write(tmp_path):
    images = TrainingImages(frozenset({"0123456789abcdef", "coco:42"}), ("runs/old model",))
    images.write(tmp_path)
    assert TrainingImages.from_run(tmp_path) == images


def test_from_run_names_run_without_hashes(tmp_path):
    assert TrainingImages.from_run(tmp_path) == TrainingImages()
    (tmp_path / "run.flags").touch()
    assert TrainingImages.from_run(tmp_path).unrecorded_runs == (str(tmp_path),)


def test_merge_unites_keys_and_runs():
    parts = TrainingImages(frozenset("ab"), ("x",)), TrainingImages(frozenset("bc"), ("y", "x"))
    assert TrainingImages.merge(parts) == TrainingImages(frozenset("abc"), ("x", "y"))
