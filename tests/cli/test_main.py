import subprocess
import sys
from pathlib import Path

import pytest

import sparsekit as sk
from sparsekit.cli import COMMANDS


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_the_module_runs_and_exits_with_the_status(tmp_path):
    done = python("-m", "sparsekit", "info", tmp_path / "absent.mtx")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == f"sparsekit: {tmp_path / 'absent.mtx'}: No such file or directory\n"


def test_text_files_do_not_wait_for_h5py(tmp_path):
    (tmp_path / "b.txt").write_text("1\n2\n")
    script = (
        "import sys, sparsekit.cli; sparsekit.cli.main(sys.argv[1:]); print('h5py' in sys.modules)"
    )
    done = python("-c", script, "info", tmp_path / "b.txt")
    assert (done.stderr, done.stdout.splitlines()[-1]) == ("", "False")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(run, command):
    assert command in run("--help").out
    assert run(f"{command} --help").out.startswith(f"usage: sparsekit {command}")


def test_a_wrong_option_is_one_line(run):
    run("").assert_refused("required: COMMAND")
    run("info A.mtx --max-memory 2GB").assert_refused("not a positive number of megabytes")


def test_an_error_is_json_when_json_is_asked_for(run):
    assert run("info absent.mtx --json").json == {"error": "absent.mtx: No such file or directory"}
    with pytest.raises(FileNotFoundError):
        run("info absent.mtx --traceback")


def test_ctrl_c_is_quiet(run, monkeypatch):
    def interrupt(arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("sparsekit.cli.info.run", interrupt)
    assert run("info A.mtx") == (130, "", "sparsekit: interrupted\n")


def test_the_version(run):
    assert run("--version") == (0, f"sparsekit {sk.__version__}\n", "")


@pytest.mark.parametrize(
    "line", ["solve A.mtx -o -", "solve A.mtx -b -", "solve -", "convert A.mtx -", "info -"]
)
def test_a_dash_is_not_taken_for_a_file(run, line):
    sk.save("A.mtx", sk.from_dense([[2.0]]))
    run(line).assert_refused("standard input and output")
    assert not Path("-").exists()
    assert run("solve A.mtx -o ./-").status == 0
