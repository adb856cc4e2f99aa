import io
import shutil
import subprocess
import sys

import nibabel
import numpy as np
import pytest

import atlasweave
from atlasweave import cli
from atlasweave.cli.commands import app
from atlasweave.cli.studies import _review_command
from atlasweave.runtime.bars import progress_display

VERBS = [command.callback.__name__ for command in app.registered_commands]


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = cli.run(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run


def test_help_loads_no_heavy_library():
    script = (
        "import sys; from atlasweave import cli; cli.run(['--help']); cli.run(['segment', '-h']);"
        "sys.exit(', '.join({'numpy', 'numba', 'scipy', 'rich'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and "crossval" in done.stdout


def test_the_api_has_the_same_verbs():
    assert all(callable(getattr(atlasweave, verb)) for verb in VERBS if verb != "methods")


def test_the_version_is_printed(run):
    assert run("--version") == (0, f"atlasweave {atlasweave.__version__}\n", "")


@pytest.mark.parametrize("verb", [verb for verb in VERBS if verb != "methods"])
def test_every_command_takes_the_common_options(run, verb):
    assert run(verb, "--threads", 1, "--seed", 1, "--scheduler", "none", "-q", "--help")[0] == 0


@pytest.mark.parametrize(
    "arguments",
    [
        "check {}",
        "build {} -o library",
        "info {}",
        "add {} a.nii b.nii",
        "remove {} name",
        "segment {} a.nii -o out",
        "match {} {} -o out",
        "evaluate {} {}",
        "crossval {}",
    ],
)
def test_a_wrong_path_is_one_unwrapped_line_and_nothing_is_made(
    run, arguments, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    path = "/".join(["no such folder"] * 12)
    words = f"{arguments} --seed 1 --threads 1".split()
    status, _, errors = run(*(word.format(path) for word in words))
    assert status == 1 and errors.count("\n") == 1 and errors.startswith("error: no such folder")
    assert not list(tmp_path.iterdir())


def test_check_lists_all_problems_and_sets_the_status(run, phantom_dataset, tmp_path):
    assert run("check", phantom_dataset)[:2] == (0, f"{phantom_dataset}: 0 errors, 0 warnings.\n")
    dataset = shutil.copytree(phantom_dataset, tmp_path / "dataset")
    (dataset / "labelsTr/phantom00.nii.gz").unlink()
    (dataset / "imagesTr/phantom01.nii.gz").write_text("not an image")
    status, output, errors = run("check", dataset)
    assert status == 1 and "2 errors" in output and errors.count("error: ") == 2


def test_info_prints_the_dice_to_expect(run, quick_library):
    status, output, _ = run("info", quick_library)
    row = next(line for line in output.splitlines() if "thin vessel" in line)
    assert status == 0 and row.split()[-4:] == ["4", "0.900", "0.900", "0.900"]


def test_failures_come_last_and_set_the_status(run, quick_library, scan_folder, tmp_path):
    (scan_folder / "\x9b[2Jbad.nii").touch()
    status, output, errors = run("segment", quick_library, scan_folder, "-o", tmp_path / "out")
    assert status == 1 and output.startswith("4 scans: 3 labelled, 1 failed.")
    assert errors.splitlines()[-1].startswith(f"error: {scan_folder / '?[2Jbad.nii'}")


def test_a_doubtful_scan_is_written_with_status_zero(run, phantom_library, tmp_path):
    noise = np.random.default_rng(0).normal(0, 300, (30, 30, 24)).astype(np.float32)
    nibabel.Nifti1Image(noise, np.diag([7.0, 7, 10, 1])).to_filename(tmp_path / "noise.nii")
    status, _, errors = run(
        "segment", phantom_library, tmp_path / "noise.nii", "-o", tmp_path / "o"
    )
    assert status == 0 and "noise is doubtful" in errors and (tmp_path / "o/noise.nii.gz").exists()


def test_a_terminal_gets_progress_bars(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress_display() as show:
        show("Segmenting [x]", 0, 7)
        show("Segmenting [x]", 3, 7)
    assert "Segmenting [x]" in terminal.getvalue() and "3/7" in terminal.getvalue()


def test_the_demo_names_the_program_as_it_can_be_run(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", [".venv/bin/atlasweave", "demo"])
    monkeypatch.setenv("PATH", str(tmp_path))
    assert _review_command(tmp_path).startswith(".venv/bin/atlasweave review ")
