"""The walk-through and the API page, run as written on phantoms."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from typer.main import get_command

from atlasweave import cli
from atlasweave.cli.commands import app

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    text = (DOCS / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.fixture
def user_folder(phantom_dataset, phantom_library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for kind, folder in (("images", "scans"), ("labels", "truth")):
        shutil.copytree(phantom_dataset / f"{kind}Tr", f"dataset/{kind}")
        Path(folder).mkdir()
        for number, name in ((4, "carl"), (5, "dora")):
            shutil.copy(
                phantom_dataset / f"{kind}Ts/phantom0{number}.nii.gz", f"{folder}/{name}.nii.gz"
            )
    shutil.copy(phantom_dataset / "dataset.json", "dataset")
    shutil.copytree("dataset", "first", ignore=shutil.ignore_patterns("phantom0[1-9]*"))
    shutil.copytree(phantom_library, "library")  # so `build` has only to resume
    return tmp_path


def test_the_walk_through(user_folder):
    for line in "".join(blocks("walkthrough.md", "sh")).splitlines():
        assert cli.run(shlex.split(line)[1:]) == 0, line
    for name in ("results/report.html", "scores/scores.csv", "comparison/crossval.html"):
        assert (user_folder / name).stat().st_size


def test_the_api_page(user_folder):
    names = {}
    exec("\n".join(blocks("api.md", "python")), names)
    assert names["scores"].mean_dice > 0.7


def test_the_reference_names_every_command_and_option():
    page = (DOCS / "commands.md").read_text(encoding="utf-8")
    for name, command in get_command(app).commands.items():
        assert f"`{name}" in page
        for option in command.params:
            if option.param_type_name == "option":
                assert any(flag in page for flag in option.opts), option.opts
