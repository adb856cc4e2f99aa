"""Every command and method, on a small and a large set, with the default thread count.

Each cell has the CPU time through the command line and then through the API, as a multiple of what
`auto` takes for the set's first test scan through the command line. Each method first runs once
untimed, which stores its per-atlas work.
"""

import shutil
import tempfile
from pathlib import Path

from common import arguments, print_table, run, timed
from speed import library_for

import atlasweave
from atlasweave.methods.registry import METHOD_NAMES


def both_ways(verb, *paths, output=None, **options):
    """CPU seconds through the command line and through the API."""
    words = [word for name, value in options.items() for word in (f"--{name}", value)]
    api = timed(getattr(atlasweave, verb), *paths, *([output / "api"] if output else []), **options)
    return run(verb, *paths, *words, *(["-o", output / "cli"] if output else []))["cpu_s"], api[0]


def times(given, name, scratch):
    dataset, library = given.data / name, library_for(given, name)
    first, second = sorted((dataset / "imagesTs").glob("*.nii.gz"))[:2]
    truth = dataset / "labelsTs" / first.name
    for method in METHOD_NAMES:
        atlasweave.segment(library, first, method=method)
        yield method, both_ways("segment", library, first, output=scratch / method, method=method)
    yield "check", both_ways("check", dataset)
    yield "info", both_ways("info", library)
    yield "evaluate", both_ways("evaluate", scratch / "auto" / "cli" / first.name, truth)
    atlasweave.match(first, second, scratch / "warm")
    yield "match", both_ways("match", first, second, output=scratch / "match")
    if name == "hippocampus":  # these learn again, which costs a build each time
        own, added = shutil.copytree(library, scratch / "library"), first.name.split(".")[0]
        cli = run("add", own, first, truth)["cpu_s"], run("remove", own, added)["cpu_s"]
        yield "add", (cli[0], timed(atlasweave.add, own, first, truth)[0])
        yield "remove", (cli[1], timed(atlasweave.remove, own, added)[0])


if __name__ == "__main__":
    given, rows = arguments(__doc__, parts=["hippocampus", "abdomen"]), {}
    print(f"--help: {min(run('--help')['wall_s'] for _ in range(5)):.2f} s")
    for name in given.parts:
        with tempfile.TemporaryDirectory() as scratch:
            found = dict(times(given, name, Path(scratch)))
        unit = found["auto"][0]
        print(f"{name}: 1 is {unit:.1f} CPU s")
        for row, pair in found.items():
            rows.setdefault(f"`{row}`", {})[name] = " / ".join(f"{own / unit:.2f}" for own in pair)
    table = [[row, *(own.get(name, "") for name in given.parts)] for row, own in rows.items()]
    print_table("Command line / API", ["", *given.parts], table)
