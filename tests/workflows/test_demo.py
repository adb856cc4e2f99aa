import shlex

import pytest
from PIL import Image

import atlasweave
from atlasweave import cli
from atlasweave.runtime.errors import InputError
from atlasweave.workflows import demo


def test_the_demo_labels_its_phantoms_and_runs_again(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "_ATLASES", 3)
    monkeypatch.setattr(demo, "_SIZE", 40)
    evaluation = demo.run_demo(tmp_path)
    assert [summary.name for summary in evaluation.summaries] == [s.name for s in demo.STRUCTURES]
    assert evaluation.mean_dice > 0.7
    assert Image.open(tmp_path / "overlay.png").format == "PNG"
    assert demo.run_demo(tmp_path) == evaluation
    assert cli.run(["demo", "-o", str(tmp_path), "-q"]) == 0
    *_, verb, library, scans, _, output = shlex.split(capsys.readouterr().out.splitlines()[-1])
    getattr(atlasweave, verb)(library, scans, output, port=0, browser=False).close()


def test_the_demo_leaves_a_users_data_set_alone(tmp_path):
    (tmp_path / "dataset").mkdir()
    (tmp_path / "dataset/dataset.json").write_text("{}")
    with pytest.raises(InputError, match="left alone"):
        demo.run_demo(tmp_path)
    assert [path.name for path in (tmp_path / "dataset").iterdir()] == ["dataset.json"]
