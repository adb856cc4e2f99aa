import json

import pytest

from atlasweave.formats.landmarks import read_landmarks, write_landmarks
from atlasweave.runtime.errors import InputError

POINTS = {"apex": [1.5, -20, 300.25], "base, left": [-4, 5, 6]}
FCSV = "# Markups fiducial file version = 4.6\n{}a,{},300.25,0,0,0,1,1,1,0,apex,,\n"
FCSV += 'b,{},6,0,0,0,1,1,1,0,"base, left",,\n'
MARKUPS = [
    {"label": "apex", "position": [-1.5, 20, 300.25]},
    {"label": "skipped", "position": "", "positionStatus": "undefined"},
    {"label": "base, left", "position": [4, -5, 6]},
]


def read(path, text=None):
    if text is not None:
        path.write_bytes(text.encode())
    return {name: point.tolist() for name, point in read_landmarks(path).items()}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'name,x,y,z\napex,1.5,-20,300.25\n"base, left",-4,5,6\n'),
        ("a.csv", 'label,l,p,s,defined\napex,-1.5,20,300.25,1\n"base, left",4,-5,6,1\n'),
        ("a.csv", 'name,x,y,z,space\napex,-1.5,20,300.25,lps\n"base, left",-4,5,6,RAS\n'),
        (
            "a.CSV",
            "\ufeffName;Z (mm);Y (mm);X (mm)\r\n"
            "apex;300,250;-20;1,5\r\n;;;\r\nbase, left;6;5;\u22124",
        ),
        ("a.fcsv", FCSV.format("", "1.5,-20", "-4,5")),
        ("a.fcsv", FCSV.format("# CoordinateSystem = 0\n", "1.5,-20", "-4,5")),
        ("a.fcsv", FCSV.format("# CoordinateSystem = LPS\r\n", "-1.5,20", "4,-5")),
        ("a.mrk.json", json.dumps({"markups": [{"controlPoints": MARKUPS}]})),
    ],
)
def test_every_spelling_gives_the_same_ras_points(tmp_path, name, text):
    assert read(tmp_path / name, text) == POINTS


@pytest.mark.parametrize("text", ["1,300.125", "1.300,125", "1\xa0300,125"])
def test_thousands_separators_are_not_guessed(tmp_path, text):
    with pytest.raises(InputError, match=r"line 2 has .* for z\. Write a plain number"):
        read(tmp_path / "a.csv", f'x,y,z\n0,0,"{text}"')


@pytest.mark.parametrize("row", [",Total,5,7,9", "TOTAL:,,5,7,9", "3,Grand total,,,", ",,Mean,3,4"])
def test_a_summary_row_is_not_a_point(tmp_path, row):
    text = f"n,name,x,y,z\n1,total hip,1,2,3\n2,summit,4,5,6\n{row}\n"
    assert read(tmp_path / "a.csv", text) == {"total hip": [1, 2, 3], "summit": [4, 5, 6]}


@pytest.mark.parametrize("name", ["a.csv", "a.fcsv", "a.mrk.json"])
def test_round_trip(tmp_path, name):
    points = POINTS | {"=é": [0.1, 1e-9, 0]}
    write_landmarks(tmp_path / name, points)
    assert read(tmp_path / name) == points


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "a,1,2,3\n", "no heading row"),
        ("a.csv", "name,x,y,z\n", "no landmarks"),
        ("a.csv", "name,x,y,z\na,1,2,3\na,4,5,6\n", "two landmarks named 'a'"),
        ("a.csv", "name,x,y,z\na,1,,3\n", "line 2 has '' for y"),
        ("a.csv", 'name,x,y,z\na,1,"1,234",3\n', "line 2 has '1,234' for y"),
        ("a.csv", "name,x,y,z\na,1,5,2,3\n", "line 2 has more cells"),
        ("a.csv", "name,x,x,y,z\na,1,5,2,3\n", "two columns"),
        ("a.fcsv", FCSV.format("# CoordinateSystem = 2\n", "1,2", "3,4"), "RAS or LPS"),
        ("a.fcsv", FCSV.format("", "nan,2", "3,4"), "no position"),
        ("a.json", '{"markups": \n[,]}', "line 2"),
        ("a.json", "{}", "not a list of landmarks"),
    ],
)
def test_doubtful_files_are_refused(tmp_path, name, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path / name, text)
