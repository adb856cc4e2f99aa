import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from atlasweave import InputError
from atlasweave.methods.registry import (
    METHOD_NAMES,
    Method,
    choose_method,
    choose_options,
    parse_changes,
    presets_of,
)


@dataclass(frozen=True)
class Options:
    trees: int = 3
    radius_mm: float = 1.5
    graph_cut: bool = True
    nearest: int | None = 5
    search: Literal["exact", "fast"] = "fast"
    depth: Literal[1, 2] | None = None
    folder: Path | None = None


PRESETS = {"default": Options(), "paper": Options(trees=10)}


def chosen(*assignments):
    return choose_options("m", PRESETS, "paper", parse_changes(assignments))


def test_text_becomes_each_fields_own_type():
    options = chosen(
        "radius-mm = 2", "graph_cut=False", "nearest=None", "search=exact", "depth=2", "folder=a=b"
    )
    assert options == Options(10, 2.0, False, None, "exact", 2, Path("a=b").absolute())


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("radius_mm=.5", 0.5),
        ("radius_mm=5.", 5.0),
        ("radius_mm=1e-3", 0.001),
        ("trees=+3", 3),
        ("trees=03", 3),
        ("trees=50_000", 50_000),
        ("graph_cut=No", False),
        ("graph_cut=yes", True),
        ("graph_cut=0", False),
        ("graph_cut=TRUE", True),
        ("folder=none", None),
        ("folder=no", Path("no").absolute()),
        ("folder=2020", Path("2020").absolute()),
        ("folder=~/points", Path.home() / "points"),
    ],
)
def test_the_usual_spellings_are_understood(assignment, value):
    found = getattr(chosen(assignment), assignment.partition("=")[0])
    assert found == value and type(found) is type(value)


def test_values_from_python_are_checked_too():
    changes = {"trees": np.int64(4), "radius_mm": 3, "nearest": None}
    assert choose_options("m", PRESETS, "default", changes) == Options(4, 3.0, nearest=None)
    changes = {"radius_mm": np.float32(2), "graph_cut": np.False_, "folder": Path("a")}
    expected = Options(radius_mm=2.0, graph_cut=False, folder=Path("a").absolute())
    assert choose_options("m", PRESETS, "default", changes) == expected
    with pytest.raises(InputError, match="a path or none, not '3'"):
        choose_options("m", PRESETS, "default", {"folder": 3})
    with pytest.raises(InputError, match="whole number"):
        choose_options("m", PRESETS, "default", {"trees": 2.5})


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("trees=many", "trees of m must be a whole number, not 'many'"),
        ("radius_mm=nan", "must be a number"),
        ("graph_cut=maybe", "true or false"),
        ("nearest=1.5", "a whole number or none"),
        ("search=slow", "one of exact, fast"),
        ("tree=1", "no option 'tree'. Choose from: trees, radius_mm"),
        ("trees", "field=value"),
    ],
)
def test_a_bad_setting_is_refused_with_the_choices(assignment, message):
    with pytest.raises(InputError, match=message):
        chosen(assignment)


def test_unknown_methods_and_presets_are_refused_with_the_choices():
    with pytest.raises(InputError, match="Choose from: auto, svf"):
        choose_method("magic")
    with pytest.raises(InputError, match="Choose from: default"):
        choose_method("auto", preset="magic")


@pytest.mark.parametrize("name", METHOD_NAMES)
def test_every_preset_can_be_spelled_out_and_sent_to_a_worker(name):
    for options in presets_of(name).values():
        method = choose_method(name, options={k: str(v) for k, v in vars(options).items()})
        assert pickle.loads(pickle.dumps(method)).options == options


def test_a_fingerprint_follows_the_files_that_options_name(tmp_path):
    method = Method("m", Options(folder=tmp_path))
    before = method.fingerprint
    (tmp_path / "points.csv").write_text("1,2,3")
    assert method.fingerprint != before
