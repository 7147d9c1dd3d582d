import subprocess
import sys
from dataclasses import fields

import pytest

import advdet
from advdet.cli.main import Program
from advdet.errors import UserError
from apm_tf import cli as apm_cli
from fusion_tf import cli as fusion_cli

APM = apm_cli.PROGRAM
ALL_COMMANDS = [(p, name) for p in (APM, fusion_cli.PROGRAM) for name in p.commands]


def run_with_workflow(workflow, *arguments):
    return Program("tool", APM.commands, lambda _: workflow).run([*arguments, "--out=unused"])


@pytest.mark.parametrize(("program", "command"), ALL_COMMANDS, ids=lambda x: getattr(x, "name", x))
def test_help_lists_every_field_of_the_config(program, command, capsys):
    assert program.run([command, "--help"]) == 0
    lines = capsys.readouterr().out.splitlines()
    listed = {line[4:].partition("=")[0] for line in lines if line.startswith("  --")}
    assert listed == {field.name for field in fields(program.commands[command])} | {"flagfile"}


@pytest.mark.parametrize("package", ["apm_tf", "fusion_tf"])
def test_help_imports_no_tensorflow(package):
    command = [sys.executable, "-X", "importtime", "-m", package, "evaluate", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "advdet.cli.main" in imports
    assert "tensorflow" not in imports


def test_version_flag_prints_the_version(capsys):
    assert APM.run(["--version"]) == 0
    assert capsys.readouterr().out == f"apm-tf {advdet.__version__}\n"


def test_later_flag_overrides_a_flagfile(tmp_path):
    (tmp_path / "a.flags").write_text("--limit=3\n--seed=4\n")
    arguments = ["--limit=9", "--flagfile", f"{tmp_path}/a.flags", "--seed", "5", "--out=a"]
    config = APM.parse_command(["evaluate", *arguments])
    assert (config.limit, config.seed) == (3, 5)


def test_report_joins_positional_runs_to_listed_ones():
    assert APM.parse_command(["report", "c", "--runs=a,b", "--out=d"]).runs == ("a", "b", "c")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["evalute"], "not a command"),
        (["evaluate"], "--out is required"),
        (["evaluate", "limit=3", "--out=a"], "not a flag"),
        (["evaluate", "--steps=3", "--out=a"], "steps"),
        (["evaluate", "--flagfile"], "requires a path"),
        (["evaluate", "--flagfile=bundled:none", "--out=a"], "expected one of"),
    ],
)
def test_invalid_command_line_exits_with_status_2(arguments, cause, apm):
    assert cause in apm(*arguments, status=2)


def test_recursive_flagfile_is_refused(apm, tmp_path):
    (path := tmp_path / "a.flags").write_text(f"--flagfile={path}")
    assert "nested" in apm("evaluate", f"--flagfile={path}", status=2)


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (UserError("two\n lines"), 2, "tool: two lines\n"),
        (OSError(28, "No space left on device", "a"), 2, "tool: No space left on device: a\n"),
        (KeyboardInterrupt(), 130, "tool: interrupted; the same command resumes.\n"),
    ],
)
def test_workflow_error_becomes_one_line_and_a_status(error, status, message, capsys):
    def raise_error(_):
        raise error

    assert run_with_workflow(raise_error, "detect") == status
    assert capsys.readouterr().err == message


@pytest.mark.parametrize(("verdicts", "status"), [([True, True], 0), ([True, False], 3)])
def test_any_failed_row_sets_the_gate_status(verdicts, status):
    records = [{"gate": {"passed": verdict}} for verdict in verdicts]
    assert run_with_workflow(lambda _: records, "evaluate", "--min_recall=0") == status
