"""Every command and method, on a small and a large set, with the default thread count.

Each cell has the CPU time through the command line and then through the API, as a multiple of what
`auto` takes for the set's first test scan through the command line. Each method first runs once
untimed, which stores its per-atlas work.
"""

import shutil
import tempfile
from functools import partial
from pathlib import Path

from common import arguments, built_library, cached, print_table, run, timed

import atlasweave
from atlasweave.methods.registry import METHOD_NAMES


def both_ways(verb, *paths, output=None, **options):
    """CPU seconds through the command line and through the API."""
    words = [word for name, value in options.items() for word in (f"--{name}", value)]
    api = timed(getattr(atlasweave, verb), *paths, *([output / "api"] if output else []), **options)
    return run(verb, *paths, *words, *(["-o", output / "cli"] if output else []))["cpu_s"], api[0]


def measure(given, name):
    with tempfile.TemporaryDirectory() as scratch:
        return dict(times(given, name, Path(scratch)))


def times(given, name, scratch):
    dataset, library = given.data / name, built_library(given, name)[0]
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
        copy, added = shutil.copytree(library, scratch / "library"), first.name.split(".")[0]
        cli = run("add", copy, first, truth)["cpu_s"], run("remove", copy, added)["cpu_s"]
        yield "add", (cli[0], timed(atlasweave.add, copy, first, truth)[0])
        yield "remove", (cli[1], timed(atlasweave.remove, copy, added)[0])


if __name__ == "__main__":
    given, rows = arguments(__doc__, parts=["hippocampus", "abdomen"]), {}
    print(f"--help: {min(run('--help')['wall_s'] for _ in range(5)):.2f} s")
    for name in given.parts:
        found = cached(given.cache / "commands" / f"{name}.json", partial(measure, given, name))
        unit = found["auto"][0]
        print(f"{name}: 1 is {unit:.1f} CPU s")
        for row, pair in found.items():
            rows.setdefault(f"`{row}`", {})[name] = " / ".join(
                f"{seconds / unit:.2f}" for seconds in pair
            )
    table = [[row, *(by_set.get(name, "") for name in given.parts)] for row, by_set in rows.items()]
    print_table("Command line / API", ["", *given.parts], table)
