import os
from dataclasses import replace

import pytest

from advdet.errors import UserError
from advdet.runs.directory import lock_run_directory
from advdet.runs.manifest import RunManifest, read_manifest

MANIFEST = RunManifest("tool train", {"steps": "1"}, {"data": "0123456789abcdef"})
OTHER_MANIFEST = replace(MANIFEST, flags={"steps": "2"})


def run_in_directory(directory, manifest=MANIFEST, file_names=(), error=None, **options):
    """Hold the lock, create `file_names`, and raise `error` if there is one."""
    with lock_run_directory(directory, manifest, **options) as was_migrated:
        for name in file_names:
            (directory / name).touch()
        if error:
            raise error
        return was_migrated


def test_lock_creates_directory_with_manifest(tmp_path):
    assert not run_in_directory(tmp_path / "a/b")
    assert read_manifest(tmp_path / "a/b") == MANIFEST


def test_lock_writes_nothing_on_other_workers(tmp_path):
    run_in_directory(tmp_path / "run", is_chief=False)
    assert not os.listdir(tmp_path)


def test_lock_refuses_second_holder(tmp_path):
    with lock_run_directory(tmp_path, MANIFEST), pytest.raises(UserError, match="in use"):
        run_in_directory(tmp_path)


def test_lock_refuses_file(tmp_path):
    (tmp_path / "run").touch()
    with pytest.raises(UserError, match="is a file"):
        run_in_directory(tmp_path / "run")


@pytest.mark.parametrize("name", ["notes.txt", "results.json", "training_images.txt"])
def test_lock_refuses_directory_with_user_file(name, tmp_path):
    (tmp_path / name).write_text("user data")
    with pytest.raises(UserError, match=f"already holds other files, such as {name}"):
        run_in_directory(tmp_path)
    assert os.listdir(tmp_path) == [name]


def test_lock_refuses_copied_manifest_beside_user_file(tmp_path):
    (tmp_path / "run.flags").write_text(MANIFEST.to_text())
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match="already holds other files"):
        run_in_directory(tmp_path)


def test_lock_resumes_run_interrupted_before_any_result(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_in_directory(tmp_path, MANIFEST, ["training_images.txt"], KeyboardInterrupt)
    run_in_directory(tmp_path)


def test_user_error_before_any_result_frees_directory(tmp_path):
    with pytest.raises(UserError, match="invalid"):
        run_in_directory(tmp_path, MANIFEST, ["training_images.txt"], UserError("invalid"))
    run_in_directory(tmp_path, OTHER_MANIFEST)
    assert not (tmp_path / "training_images.txt").exists()


def test_user_error_after_checkpoint_keeps_run(tmp_path):
    with pytest.raises(UserError, match="invalid"):
        run_in_directory(tmp_path, MANIFEST, ["checkpoint.npz"], UserError("invalid"))
    with pytest.raises(UserError, match="--steps was 1, now 2"):
        run_in_directory(tmp_path, OTHER_MANIFEST)


def test_lock_migrates_format_1_once(tmp_path):
    (tmp_path / "run.flags").write_text(replace(MANIFEST, format="1").to_text())
    assert [run_in_directory(tmp_path), run_in_directory(tmp_path)] == [True, False]
    assert read_manifest(tmp_path) == replace(MANIFEST, is_migrated=True)


def test_lock_refuses_directory_name_that_is_not_utf8(tmp_path):
    with pytest.raises(UserError, match=r"--out=.*caf%E9 is not valid UTF-8"):
        run_in_directory(tmp_path / os.fsdecode(b"caf\xe9"))
