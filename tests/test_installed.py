"""The wheel, built from a copy of the checkout, and run in another directory."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = ("advdet", "apm_tf", "fusion_tf")

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    source, site = (tmp_path_factory.mktemp(name) for name in ("source", "site"))
    ignore_generated = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")

    def list_ignored(directory, names):
        """advdet/runs is a package, and the top-level runs/ is output."""
        return ignore_generated(directory, names) | ({"runs"} if directory == str(ROOT) else set())

    shutil.copytree(str(ROOT), source, symlinks=True, ignore=list_ignored, dirs_exist_ok=True)
    install = "-m pip install --quiet --no-deps --no-build-isolation --no-index --no-compile"
    subprocess.run([sys.executable, *install.split(), f"--target={site}", source], check=True)
    shutil.rmtree(source)
    return site


@pytest.fixture
def run_installed(site_directory, tmp_path):
    def run_program(program, *arguments, **variables):
        process = subprocess.run(
            [site_directory / "bin" / program, *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(site_directory)} | variables,
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr
        return process

    return run_program


def list_files(directory, pattern="*.*"):
    paths = (path.relative_to(directory) for path in directory.rglob(pattern))
    return {path for path in paths if "__pycache__" not in path.parts}


@pytest.mark.parametrize("package", PACKAGES)
def test_wheel_has_every_file_of_the_package(site_directory, package):
    assert list_files(ROOT / package) <= list_files(site_directory / package)


def test_wheel_has_every_config(site_directory):
    assert list_files(site_directory / "advdet/configs") == list_files(ROOT / "configs", "*.flags")


@pytest.mark.parametrize(
    "path", ["advdet/assets/demo_training_images.txt", "apm_tf/pretrained/training_images.txt"]
)
def test_wheel_lists_the_bundled_models_training_images(site_directory, path):
    assert (site_directory / path).read_text() == (ROOT / path).read_text() != ""


def test_wheel_has_no_other_top_level_package(site_directory):
    assert {path.parent.name for path in site_directory.glob("*/__init__.py")} == set(PACKAGES)


@pytest.mark.parametrize("program", ["apm-tf", "fusion-tf"])
def test_help_does_not_import_tensorflow(run_installed, program):
    process = run_installed(program, "evaluate", "--help", PYTHONPROFILEIMPORTTIME="1")
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "--attacks" in process.stdout
    assert "advdet.cli.main" in modules
    assert not modules & {"tensorflow", "keras"}


def test_apm_tf_detects_with_the_bundled_models(run_installed, tmp_path):
    flags = "--flagfile=bundled:default --defense=pretrained --limit=1 --out=out"
    process = run_installed("apm-tf", "detect", *flags.split())
    assert all(" done in " in line for line in process.stderr.splitlines())
    assert json.loads((tmp_path / "out/detections.json").read_text())


def test_fusion_tf_renders_with_a_bundled_config(run_installed, tmp_path):
    flags = "--flagfile=bundled:fusion/test --limit=1 --out=out"
    process = run_installed("fusion-tf", "render", *flags.split())
    assert all(" done in " in line for line in process.stderr.splitlines())
    assert list((tmp_path / "out").glob("*.npz"))
