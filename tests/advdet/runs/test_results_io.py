import pytest

from advdet.errors import UserError
from advdet.runs.results_io import list_figure_files, read_results, write_results


def test_read_results_inverts_write_results(tmp_path):
    records = [{"attack": "clean", "ap50": 0.5, "ap": None, "images": 3, "data": "é"}]
    write_results(tmp_path, records)
    assert read_results(tmp_path) == records


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "invalid JSON at line 1"),
        ("[]", "a value has the wrong type"),
        ('{"format": 1}', "it lacks 'records'"),
        ('{"format": 1, "records": [{"attack": "clean"}]}', "it lacks 'ap50'"),
        ('{"format": 2, "records": []}', "has format 2; upgrade"),
    ],
)
def test_read_results_names_cause_of_invalid_file(text, cause, tmp_path):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_results(tmp_path)


def test_list_figure_files_returns_only_jpeg_files_in_directory(tmp_path):
    (directory := tmp_path / "run").mkdir()
    for name in "a.jpg", "b.txt", "../outside.jpg":
        (directory / name).touch()
    (directory / "link.jpg").symlink_to(tmp_path / "outside.jpg")
    record = {"figures": ["a.jpg", "b.txt", "../outside.jpg", "link.jpg", "missing.jpg"]}
    assert list_figure_files(directory, record) == [directory / "a.jpg"]
