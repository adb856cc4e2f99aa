"""What the forest and match benchmarks share."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

_ANTS = """
import json, sys, time, ants
moving, fixed = map(ants.image_read, sys.argv[1:3])
start = time.process_time()
found = ants.registration(fixed, moving, sys.argv[3], outprefix=sys.argv[4])
print(json.dumps([time.process_time() - start, found["fwdtransforms"]]))
"""


def arguments(description, *, parts):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", nargs="?", type=Path, default=Path("../shared/data"))
    parser.add_argument("--cache", type=Path, default=Path("../atlasweave-benchmarks"))
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--ants-python", default=sys.executable, help="a Python that has ANTsPy")
    return parser.parse_args()


def cached(path, compute):
    """A JSON value, computed only if the file is not there yet."""
    if not path.exists():
        text = json.dumps(compute())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".partial").write_text(text, encoding="utf-8")
        path.with_suffix(".partial").replace(path)
    return json.loads(path.read_text(encoding="utf-8"))


def ants_run(python, source, target, kind, folder):
    """ANTsPy's default registration of a kind, on one thread: CPU seconds and transform files."""
    environment = os.environ | {
        "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": "1",
        "ANTS_RANDOM_SEED": "1",
    }
    command = [python, "-c", _ANTS, source, target, kind, folder / "ants-"]
    done = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(done.stdout.splitlines()[-1])


def print_table(title, header, rows):
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
