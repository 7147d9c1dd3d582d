import pytest
from factories import build_tiny_detector


@pytest.fixture(scope="session")
def tiny_detector_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny_detector")
    build_tiny_detector().save(directory / "detector.npz")
    return directory


@pytest.fixture(scope="session")
def tiny_detector_flag(tiny_detector_directory):
    return f"--detector={tiny_detector_directory}"
