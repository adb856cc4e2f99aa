import runpy
from pathlib import Path

run_all = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/run.py"))["run_all"]


def test_a_second_run_repeats_only_what_failed(tmp_path):
    flaky, sound = tmp_path / "flaky.py", tmp_path / "sound.py"
    flaky.write_text("print('half a table'); raise SystemExit(1)")
    sound.write_text("import sys; print('\\N{PLUS-MINUS SIGN}', *sys.argv[1:3])")
    tables = tmp_path / "work/tables.md"
    assert run_all([flaky, sound], Path("data"), tables.parent) == ["flaky"]
    assert "half a table" not in tables.read_text("utf-8")

    flaky.write_text("print('a whole table')")
    sound.write_text("raise SystemExit(1)")
    assert run_all([flaky, sound], Path("data"), tables.parent) == []
    expected = "## flaky.py\n\na whole table\n\n## sound.py\n\n± data --cache\n"
    assert tables.read_text("utf-8").endswith(expected)
