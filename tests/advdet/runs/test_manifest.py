from dataclasses import replace
from pathlib import Path

import pytest

from advdet.errors import UserError
from advdet.runs.manifest import RunManifest, read_manifest

MANIFEST = RunManifest(
    "tool train",
    {"data": "yolo:a=b: c", "resize": "letterbox"},
    {"data": "0123456789abcdef.01234567", "resize_mode": "letterbox"},
)
FORMAT_1_MANIFEST = RunManifest(
    "tool train", {"data": "yolo:a=b: c"}, {"data": "0123456789abcdef"}, "1", is_migrated=True
)


@pytest.mark.parametrize("is_migrated", [False, True])
def test_read_manifest_inverts_to_text(is_migrated, tmp_path):
    manifest = replace(MANIFEST, is_migrated=is_migrated)
    (tmp_path / "run.flags").write_text(manifest.to_text())
    assert read_manifest(tmp_path) == manifest


@pytest.mark.parametrize("format_line", ["", "# format: 1\n"])
def test_read_manifest_reads_format_1(format_line, tmp_path):
    text = "# command: tool train\n# data: 0123456789abcdef\n--data=yolo:a=b: c\n"
    (tmp_path / "run.flags").write_text(format_line + text)
    assert read_manifest(tmp_path) == FORMAT_1_MANIFEST


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"command": "tool evaluate", "flags": {}}, "command was tool evaluate, now tool train"),
        (
            {"flags": {**MANIFEST.flags, "limit": "3"}, "fingerprints": {}},
            "--limit was 3, now unset",
        ),
        (
            {"fingerprints": {**MANIFEST.fingerprints, "data": "0123456789abcdef.76543210"}},
            "the content of its data has changed",
        ),
        ({"format": "99"}, "has format 99; upgrade"),
    ],
)
def test_check_resumes_names_first_difference(changes, cause):
    with pytest.raises(UserError, match=cause):
        MANIFEST.check_resumes(replace(MANIFEST, **changes), Path("run"))


def test_check_resumes_compares_only_what_format_1_stored():
    MANIFEST.check_resumes(FORMAT_1_MANIFEST, Path("run"))
    stored = replace(FORMAT_1_MANIFEST, fingerprints={"data": "fedcba9876543210"})
    with pytest.raises(UserError, match=r"data has changed, or version 0\.5\.0"):
        MANIFEST.check_resumes(stored, Path("run"))
