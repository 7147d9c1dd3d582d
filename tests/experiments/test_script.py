"""`run_experiments.sh`, in a copy of the checkout whose installer only records its arguments."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from experiments.registry import LISTING

ROOT = Path(__file__).parents[2]
# `-S` hides every installed package. `-m venv` copies this script into the new environment.
MOCK_PYTHON = f"""#!/bin/bash
case "$1 ${{2:-}}" in
  "-m venv") mkdir -p "$4/bin" && cp "$0" "$4/bin/python" && cp "$0" "$4/bin/pip$VERSION" ;;
  "-m pip") echo "${{@: -1}}" >>"$PIP_LOG" ;;
  "-m pytest") echo "$@" ;;
  *) exec {shlex.quote(sys.executable)} -S "$@" ;;
esac
"""


@pytest.fixture
def run_script(tmp_path):
    checkout, bin_directory = tmp_path / "checkout", tmp_path / "bin"
    checkout.mkdir()
    bin_directory.mkdir()
    for name in "run_experiments.sh", ".python-version", "setup.py", "constraints.txt":
        shutil.copy(ROOT / name, checkout)
    for name in "experiments", "advdet", "apm_tf", "fusion_tf":
        (checkout / name).symlink_to(ROOT / name)
    for name, text in ("python", MOCK_PYTHON), ("nvidia-smi", "#!/bin/bash\n"):
        (bin_directory / name).write_text(text)
        (bin_directory / name).chmod(0o755)
    environment = {
        "PATH": f"{bin_directory}:/usr/bin:/bin",
        "PYTHON": str(bin_directory / "python"),
        "VERSION": (ROOT / ".python-version").read_text().strip(),
        "PIP_LOG": str(tmp_path / "pip.log"),
    }

    def run(*arguments, **variables):
        return subprocess.run(
            [checkout / "run_experiments.sh", *arguments],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env=environment | variables,
        )

    return run


def list_installed_extras(tmp_path):
    path = tmp_path / "pip.log"
    lines = path.read_text().splitlines() if path.exists() else []
    return [line.rpartition("[")[2].rstrip("]") for line in lines]


@pytest.mark.parametrize("arguments", [["list"], ["--help"], ["fusion", "-h"]])
def test_script_lists_the_experiments_before_installation(run_script, tmp_path, arguments):
    assert run_script(*arguments).stdout == f"{LISTING}\n"
    assert list_installed_extras(tmp_path) == []


def test_script_prints_quoted_commands_before_installation(run_script, tmp_path):
    lines = run_script("--out", "a b;c", "--dry_run", "--steps=3").stdout.splitlines()
    program, *arguments = shlex.split(lines[0])
    assert program.endswith("/.venv/bin/apm-tf")
    expected = ["train", "--flagfile=bundled:default", "--split=train", "--steps=3"]
    assert arguments == [*expected, "--out=a b;c/apm"]
    assert len(lines) == 3
    assert list_installed_extras(tmp_path) == []


def test_script_makes_a_relative_data_directory_absolute(run_script, tmp_path):
    output = run_script("fusion-kitti", "--dry_run", ADVDET_DATA="data").stdout
    assert f"--data=kitti:{tmp_path}/data/kitti" in shlex.split(output)


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["pedestrian"], {}, "'pedestrian' is not an experiment"),
        (["coco"], {}, "coco requires ADVDET_DATA"),
        (["fusion", "--jobs=0"], {}, "--jobs must be an integer of at least 1, received '0'"),
        (["--stepz=3"], {}, "has the flag --stepz"),
        (["setup"], {"PYTHON": "false"}, "is required; set PYTHON"),
    ],
)
def test_script_refuses_a_mistake_before_installation(
    run_script, tmp_path, arguments, variables, message
):
    process = run_script(*arguments, **variables)
    assert (process.returncode, len(process.stderr.splitlines())) == (2, 1)
    assert message in process.stderr
    assert list_installed_extras(tmp_path) == []


def test_script_installs_pytorch_once_and_only_for_the_tests(run_script, tmp_path):
    for arguments in ["setup"], ["setup"], ["setup", "--test"], ["setup"], ["test"]:
        assert run_script(*arguments).returncode == 0
    assert list_installed_extras(tmp_path) == ["test,hub", "test,hub,torch,recipes"]


def test_script_installs_again_when_the_constraints_change(run_script, tmp_path):
    run_script("test")
    (tmp_path / "checkout/constraints.txt").write_text("numpy\n")
    run_script("test")
    assert list_installed_extras(tmp_path) == ["test,hub,torch,recipes"] * 2


def test_script_passes_further_arguments_to_pytest(run_script):
    assert run_script("test", "-k", "masknet").stdout.split()[-2:] == ["-k", "masknet"]
