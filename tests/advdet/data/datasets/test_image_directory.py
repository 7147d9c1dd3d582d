import os

import pytest
from dataset_factories import get_entry_names, load_split, write_files


def test_read_image_directory_skips_other_files_and_keeps_names_distinct(tmp_path):
    names = "a.jpg", "a.png", "sub/é b.webp", "._a.jpg", ".cache/c.png"
    write_files(tmp_path, dict.fromkeys(names) | {"notes.txt": "x"})
    dataset = load_split(f"images:{tmp_path}")
    assert dataset.label_source == "none"
    assert dataset.png_names == ["a.png", "a-1.png", "sub/é b.png"]


def test_read_image_directory_skips_run_outputs(tmp_path):
    names = "a.jpg", "out/figures/b.png", "runs/detect/val/val_batch0_pred.jpg", "race/runs/c.jpg"
    write_files(tmp_path, dict.fromkeys(names) | {"out/run.flags": ""})
    assert get_entry_names(load_split(f"images:{tmp_path}")) == ["a.jpg", "race/runs/c.jpg"]


def test_read_image_directory_lists_each_file_once(tmp_path):
    write_files(tmp_path, dict.fromkeys(["set/z/a.jpg", "external/b.jpg", "beside.jpg"]))
    links = {"alias": "z", "self": ".", "up": "..", "copy.jpg": "z/a.jpg", "more": "../external"}
    for name, target in links.items():
        (tmp_path / "set" / name).symlink_to(target)
    assert get_entry_names(load_split(f"images:{tmp_path}/set")) == ["more/b.jpg", "z/a.jpg"]


def test_read_image_directory_escapes_names_that_are_not_utf_8(tmp_path):
    write_files(tmp_path, {os.fsdecode(b"caf\xe9.jpg"): None})
    dataset = load_split(f"images:{tmp_path}")
    assert (get_entry_names(dataset), dataset.png_names) == (["caf%E9.jpg"], ["caf%E9.png"])
    assert dataset.entries[0].load().image.size == (40, 30)


@pytest.mark.parametrize(
    ("directory", "expected_split"), [("photos", None), ("photos/Test", "test")]
)
def test_read_image_directory_infers_split_from_its_name(directory, expected_split, tmp_path):
    write_files(tmp_path, {"photos/Test/a.jpg": None})
    assert load_split(f"images:{tmp_path / directory}", ["train"]).split == expected_split
