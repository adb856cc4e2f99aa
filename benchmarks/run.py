"""Run every benchmark, and gather their tables in WORK/tables.md.

A stopped run resumes: finished benchmarks are skipped, and others keep their finished steps in
WORK. After changing the product, take a new WORK folder.
"""

import argparse
import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

_HELPERS = {"ants", "cluster", "common", "forest_common", "patch_common", "run"}
"""Every other script of this folder is a benchmark, which takes `DATA --cache WORK`."""


def run_all(scripts, data, work):
    """Returns the names of the benchmarks that failed. A failure does not stop the others."""
    folder, failed = work / "tables", []
    folder.mkdir(parents=True, exist_ok=True)
    for script in scripts:
        table, partial = (folder / f"{script.stem}{ending}" for ending in (".md", ".partial"))
        print(f"{script.stem}: {'already done' if table.exists() else 'running'}", flush=True)
        if table.exists():
            continue
        with partial.open("wb") as output:
            command = [sys.executable, "-X", "utf8", script, data, "--cache", work]
            status = subprocess.run(command, stdout=output).returncode
        if status:
            failed.append(script.stem)
            continue
        partial.replace(table)
        gather(work)
    gather(work)
    return failed


def gather(work):
    sections = [
        f"# Benchmarks\n\natlasweave {version('atlasweave')}, Python {platform.python_version()}, "
        f"{platform.platform()}, {os.process_cpu_count()} cores."
    ]
    for table in sorted((work / "tables").glob("*.md")):
        sections.append(f"## {table.stem}.py\n\n{table.read_text(encoding='utf-8').strip()}")
    (work / "tables.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")


if __name__ == "__main__":
    found = sorted(Path(__file__).parent.glob("*.py"))
    scripts = {path.stem: path for path in found if path.stem not in _HELPERS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA", help="a folder of the data sets")
    parser.add_argument("work", type=Path, metavar="WORK", help="a folder for all that is made")
    parser.add_argument("--only", nargs="+", choices=scripts, default=list(scripts))
    given = parser.parse_args()
    if not given.data.is_dir():
        parser.error(f"{given.data} is not a folder.")
    failed = run_all([scripts[name] for name in given.only], given.data, given.work)
    print(f"See {given.work / 'tables.md'}")
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}. Run again to try only these.")
