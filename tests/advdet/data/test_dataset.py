import shutil
from dataclasses import replace

import pytest
from dataset_factories import YOLO_ROW, get_entry_names, load_split, write_files
from factories import write_random_image

from advdet.data.entry import Modality
from advdet.data.registry import TRAINING_SPLITS
from advdet.errors import UserError


@pytest.fixture
def source(tmp_path):
    write_files(tmp_path, {"a.bmp": None, "b.bmp": None, "c.bmp": None, "a.txt": YOLO_ROW})
    return f"yolo:{tmp_path}"


def test_split_validation_is_seeded_and_disjoint():
    dataset = load_split("simulated", TRAINING_SPLITS).take(50)
    training, validation = dataset.split_validation(seed=1)
    assert (len(training), len(validation)) == (45, 5)
    assert {*training.entries, *validation.entries} == set(dataset.entries)
    assert validation.entries == dataset.split_validation(1)[1].entries
    assert validation.entries != dataset.split_validation(2)[1].entries


def test_select_entries_keeps_order_and_split():
    dataset = load_split("simulated").select_entries([2, 0])
    assert (dataset.split, get_entry_names(dataset)) == ("test", ["test_000002", "test_000000"])


def test_compute_fingerprint_of_simulated_data_matches_format_1():
    assert load_split("simulated", ["val"]).compute_fingerprint() == "23a699ad6007c2dd"


def test_compute_fingerprint_structure_of_files_matches_format_1(source):
    assert load_split(source).compute_fingerprint().startswith("e1b3389f0d685655.")


def test_compute_fingerprint_detects_image_changed_at_equal_size(source, tmp_path):
    structure, content = load_split(source).compute_fingerprint().split(".")
    write_random_image(tmp_path / "b.bmp", seed=99)
    new_structure, new_content = load_split(source).compute_fingerprint().split(".")
    assert (new_structure, len(content)) == (structure, 8)
    assert new_content != content


@pytest.mark.parametrize(
    ("field", "modality", "is_covered"),
    [
        ("point_cloud_paths", Modality.IMAGE, False),
        ("point_cloud_paths", Modality.POINT_CLOUD, True),
        ("annotation_paths", Modality.IMAGE, True),
    ],
)
def test_compute_fingerprint_covers_files_of_modality(
    field, modality, is_covered, source, tmp_path
):
    dataset, path = load_split(source), tmp_path / "a.bin"
    dataset = replace(dataset, entries=(replace(dataset.entries[0], **{field: (path,)}),))
    path.write_bytes(b"abc")
    fingerprint = dataset.compute_fingerprint(modality)
    path.write_bytes(b"xyz")
    assert (dataset.compute_fingerprint(modality) != fingerprint) == is_covered


def test_compute_entry_fingerprints_matches_single_entry_datasets(source):
    dataset = load_split(source)
    expected = [dataset.select_entries([index]).compute_fingerprint() for index in range(3)]
    assert dataset.compute_entry_fingerprints() == expected


def test_compute_image_hashes_depends_only_on_content(source, tmp_path):
    shutil.copy(tmp_path / "a.bmp", tmp_path / "d.bmp")
    hashes = load_split(source).compute_image_hashes()
    assert (len(set(hashes)), hashes[0]) == (3, hashes[3])


def test_compute_image_hashes_distinguishes_simulated_scene_types():
    street, driving = load_split("simulated"), load_split("simulated:driving")
    assert len({*street.compute_image_hashes(), *driving.compute_image_hashes()}) == 400


def test_compute_image_hashes_reports_all_corrupt_images(source, tmp_path):
    for path in tmp_path / "a.bmp", tmp_path / "c.bmp":
        path.write_bytes(path.read_bytes()[:1000])
    dataset = load_split(source)  # loading decodes nothing
    with pytest.raises(UserError, match=r"2 images are unusable.*a\.bmp.*truncated.*c\.bmp"):
        dataset.compute_image_hashes()
