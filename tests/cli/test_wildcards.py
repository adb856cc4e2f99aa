from pathlib import Path

import pytest

from atlasweave import cli
from atlasweave.cli.commands import app
from atlasweave.cli.wildcards import expand_wildcards


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("segment lib *.nii -o out", "segment lib a1.nii a[1].nii b.nii -o out"),
        ("segment lib --overwrite ?.nii", "segment lib --overwrite b.nii"),
        ("segment lib a[1].* a[1].nii", "segment lib a[1].nii a[1].nii"),
        ("segment lib c*.nii", "segment lib c*.nii"),
        ("segment lib *.mha", "segment lib ./-c.mha"),
        ("segment lib b.nii -o b* --series *", "segment lib b.nii -o b* --series *"),
        ("remove li? b*", "remove lib b*"),
        ("nothing *", "nothing *"),
    ],
)
def test_only_arguments_that_are_paths_are_expanded(given, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "b.nii", "a1.nii", "a[1].nii", "._b.nii", "-c.mha", "lib":
        Path(name).touch()
    words = expand_wildcards(app, given.split())
    assert " ".join(words).replace("\\", "/") == expected


def test_a_pattern_labels_the_scans_that_it_matches(quick_library, phantom_dataset, tmp_path):
    pattern, output = phantom_dataset / "images?s" / "*.nii.gz", tmp_path / "out"
    assert cli.run(["segment", str(quick_library), str(pattern), "-o", str(output), "-q"]) == 0
    assert len(list(output.glob("phantom*.nii.gz"))) == 3
